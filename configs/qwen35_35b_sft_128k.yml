# Qwen3.5-35B-A3B on rows of 128K tokens, for a TPU v5p-32 (16 chips). The length, mesh and MTP layer are those of
# Megatron-Bridge's recipe. The other values are usual ones, and not tuned.
output_dir: runs/qwen35_35b_sft_128k
steps: 300

model:
  path: Qwen/Qwen3.5-35B-A3B

data:
  train: openai/gsm8k  # so that it runs as it is; set your own transcripts
  eval: null

sft:
  sequence_length: 131072
  rows_per_step: 2
  mtp_weight: 0.1

mesh:
  fsdp: -1
  expert: 2
  context: 8  # the experts lie over context × expert: 16 on each chip

trainer:
  rows_per_device: 1
  remat: full  # Keeping the matmuls would fit by the estimate, which is low for such rows.

optimizer:
  learning_rate: 5e-6
  schedule: cosine
  warmup_fraction: 0.05
  weight_decay: 0.1
