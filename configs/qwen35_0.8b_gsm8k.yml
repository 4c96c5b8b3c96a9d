# Qwen3.5-0.8B on GSM8K, on one accelerator. The values are usual ones for a model of this size, not tuned ones.
output_dir: runs/qwen35_0.8b_gsm8k
steps: 233  # one epoch
seed: 42

model:
  path: Qwen/Qwen3.5-0.8B

data:
  train: openai/gsm8k  # data.eval follows it: the run evaluates on this source's test split
  thinking: false  # this model's default: it works the problem in its reply
  max_prompt_tokens: 256

rl:
  prompts_per_step: 32
  group_size: 8

optimizer:
  learning_rate: 2e-6
  warmup_fraction: 0.05

trainer:
  row_length: 2048

rollout:
  max_new_tokens: 512

eval:
  every: 50

checkpoint:
  every: 50
