# Qwen3.5-4B on Geometry3K's diagrams, training adapters on one H100 or H200. The vision tower is frozen.
# This recipe has run only with random weights. The values are usual ones, not tuned ones.
output_dir: runs/qwen35_4b_geometry_lora
steps: 130
seed: 42

model:
  path: Qwen/Qwen3.5-4B

images:
  enabled: true  # so that `maxqwen plan`, which reads no data, counts the tower
  max_tokens: 512

data:
  train: hiyouga/geometry3k  # Its columns are images, problem and answer. The run evaluates on its test split.
  thinking: false
  max_prompt_tokens: 1024

lora:
  rank: 16

rl:
  prompts_per_step: 16
  group_size: 8

optimizer:
  learning_rate: 2e-5
  warmup_fraction: 0.05

trainer:
  row_length: 4096

rollout:
  max_new_tokens: 2048

eval:
  every: 50

checkpoint:
  every: 50
