# Qwen3.5-4B on competition maths with M2PO, for eight H200s. The values are AstraFlow's, except where a comment says
# "Ours". It has been planned and never run.
output_dir: runs/qwen35_4b_math_m2po
steps: 80
seed: 42

model:
  path: Qwen/Qwen3.5-4B

data:
  train: agentica-org/DeepScaleR-Preview-Dataset
  eval:  # Ours: AstraFlow also scores AIME25, AMC and Minerva. Add their files here.
    math500: HuggingFaceH4/MATH-500
    aime24: HuggingFaceH4/aime_2024:train
  instruction: Give the final answer in \boxed{}.
  thinking: false
  max_prompt_tokens: 1024
  long_prompts: skip

reward:
  format: 0  # Ours: a boxed answer has no tags to reward.

rl:
  objective: m2po
  prompts_per_step: 256  # Ours
  group_size: 8
  max_staleness: 8
  # Ours: AstraFlow's 0.01 sets a clip range. This masks, as the paper does, with the paper's limit.
  second_moment: 0.04

optimizer:
  learning_rate: 5e-6

rollout:
  max_new_tokens: 4000
  slots: 512
  device_fraction: 0.5

eval:
  every: 20
  samples: 4

checkpoint:
  every: 20
