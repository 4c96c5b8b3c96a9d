# For a real model, use base_config: qwen35_0.8b_gsm8k, and remove the two limits on tokens below.
# The bundled model makes no calls until sft.yml has taught it to. Then set model.path to runs/sft/export.
base_config: quickstart
output_dir: ${here}/runs/rl
steps: 30

environment:
  name: ${here}/environment.py:Task
  max_turns: 3

data:
  train: ${here}/train.jsonl
  eval: ${here}/test.jsonl
  max_prompt_tokens: 192  # of the last turn, with all the turns before it

rollout:
  max_new_tokens: 128

trainer:
  row_length: 320
