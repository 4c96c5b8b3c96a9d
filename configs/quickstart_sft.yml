# SFT on a laptop. The toy model of the `quickstart` recipe adds what it should subtract; correct worked solutions
# mend that habit. To go on with RL: maxqwen rl quickstart model.path=runs/quickstart_sft/export
output_dir: runs/quickstart_sft
steps: 40

model:
  path: ${recipes}/quickstart/model

data:
  train: ${recipes}/quickstart/solutions_train.jsonl
  eval:
    test: ${recipes}/quickstart/solutions_test.jsonl

sft:
  sequence_length: 288
  rows_per_step: 4

optimizer:
  learning_rate: 3e-4
  schedule: cosine
  warmup_fraction: 0.1

trainer:
  remat: elementwise

eval:
  every: 10

checkpoint:
  every: 20
