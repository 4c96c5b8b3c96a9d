# Real weights on real data, at a size that a CPU can take. docs/results.md says what to expect.
output_dir: runs/smollm2_gsm8k
steps: 64

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  instruction: Answer in one or two sentences. End with the number in tags, like <answer>7</answer>.
  max_prompt_tokens: 192
  long_prompts: skip

rl:
  prompts_per_step: 4
  group_size: 8

optimizer:
  learning_rate: 1e-5

rollout:
  max_new_tokens: 128
  stop: ["</answer>"]

trainer:
  share_prompts: false
  row_length: 512
  rows_per_device: 1
  remat: elementwise

eval:
  every: 0
  limit: 256

checkpoint:
  every: 4
