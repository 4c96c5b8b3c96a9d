# Teaches the bundled model to call the tool. To go on with RL, set model.path to runs/sft/export.
base_config: quickstart_sft
output_dir: ${here}/runs/sft
steps: 400

data:
  train: ${here}/solutions_train.jsonl
  eval:
    test: ${here}/solutions_test.jsonl

sft:
  sequence_length: 384

optimizer:
  learning_rate: 2e-3

eval:
  every: 100

checkpoint:
  every: 100
