# Supervised training on worked replies. To go on with RL, set model.path to runs/sft/export.
base_config: quickstart_sft
output_dir: ${here}/runs/sft

data:
  train: ${here}/solutions_train.jsonl
  eval:
    test: ${here}/solutions_test.jsonl
