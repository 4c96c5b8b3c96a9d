# For a real model, use base_config: qwen35_0.8b_gsm8k. `maxqwen rl THIS_FILE --dry-run` shows every setting.
base_config: quickstart
output_dir: ${here}/runs/rl
steps: 30

environment:
  name: ${here}/environment.py:Task
  max_turns: 1

data:
  train: ${here}/train.jsonl
  eval: ${here}/test.jsonl
