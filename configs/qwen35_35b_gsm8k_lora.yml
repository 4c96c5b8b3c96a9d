# The 35B recipe with adapters, for one H200. Trainer and sampler read one bf16 copy of the weights.
base_config: qwen35_35b_gsm8k
output_dir: runs/qwen35_35b_gsm8k_lora

lora:
  rank: 8

optimizer:
  learning_rate: 3e-5  # ten times the full model's, which is usual and not tuned

mesh:
  expert: 1

rollout:
  device_fraction: 0
  mesh:
    tensor: 1
