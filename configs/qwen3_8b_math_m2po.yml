# The 4B's maths recipe for the dense Qwen3-8B. It has been planned and never run.
base_config: qwen35_4b_math_m2po
output_dir: runs/qwen3_8b_math_m2po

model:
  path: Qwen/Qwen3-8B

rollout:
  slots: 256  # Every layer has keys and values, so a long sequence takes far more memory than in Qwen3.5.
