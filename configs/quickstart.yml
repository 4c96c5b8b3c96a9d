# GRPO on a laptop. The model is a toy: a 1.3M-parameter Qwen3.5 (hybrid, MoE) that examples/make_quickstart.py
# taught two-step word problems, mistakes included. It shows the loop at work, and knows nothing else.
output_dir: runs/quickstart
steps: 50

model:
  path: ${recipes}/quickstart/model

data:
  train: ${recipes}/quickstart/train.jsonl
  eval: ${recipes}/quickstart/test.jsonl
  instruction: ""
  max_prompt_tokens: 32

optimizer:
  learning_rate: 5e-5

rl:
  prompts_per_step: 8
  group_size: 8
  kl_beta: 0.01

rollout:
  max_new_tokens: 40
  stop: ["</answer>"]

trainer:
  row_length: 256
  rows_per_device: 4
  remat: elementwise

eval:
  every: 10

checkpoint:
  every: 10
