# The 128K recipe for 16 Blackwell GPUs. It lowers for CUDA, but has never run.
base_config: qwen35_35b_sft_128k
output_dir: runs/qwen35_35b_sft_128k_mxfp8

model:
  quantization: mxfp8

trainer:
  remat: null  # These cards have twice the memory.
