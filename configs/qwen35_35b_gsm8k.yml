# Qwen3.5-35B-A3B on GSM8K, for a TPU v5p-64 (32 chips). The values are those of the recipe behind MaxText's
# pull request 4770, except where a comment says "Departure".
output_dir: runs/qwen35_35b_gsm8k
steps: 934  # one epoch
seed: 42

model:
  path: Qwen/Qwen3.5-35B-A3B
  # Departure: master weights and optimiser are FP32, as always here. In bf16, most updates of 3e-6 round away.

data:
  train: openai/gsm8k  # data.eval follows it: the run evaluates on this source's test split
  thinking: true
  max_prompt_tokens: 256

reward:
  correct: 1.0
  format: 0.1

rl:
  objective: grpo  # clips the ratio to 1 ± 0.2
  prompts_per_step: 8
  group_size: 4
  # Departure: 0.08 there weighs log π - log π_ref, whose gradient ignores the reference, so it was never tuned as
  # a pull towards the first model. The k3 estimator does pull; 0.04 is the GRPO paper's weight for it.
  kl_beta: 0.04
  # Departure: tokens are weighted by trainer over sampler probability, to correct for bf16 rounding.
  importance_cap: 2.0
  # Departure: trainer and KL reference use the sampler's experts. Left alone, rounding makes them pick others.
  routing_replay: true

optimizer:
  learning_rate: 3e-6
  schedule: cosine
  warmup_fraction: 0.1
  beta1: 0.9
  beta2: 0.99
  weight_decay: 0.1
  max_grad_norm: 0.1

mesh:
  fsdp: -1
  expert: 4

rollout:
  max_new_tokens: 768
  temperature: 1.0
  top_k: 20
  top_p: 0.95
  stop: ["</answer>"]  # Departure: not inside reasoning, where the model may quote the instruction.
  device_fraction: 0.5
  mesh:
    data: -1
    tensor: 4

eval:
  every: 100

checkpoint:
  every: 250
  keep: 4
