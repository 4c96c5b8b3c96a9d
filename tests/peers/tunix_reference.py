"""Tunix's advantages, losses and gradients. Runs in Tunix's environment: `python tunix_reference.py FOLDER`.

FOLDER/jobs.json lists the jobs, and FOLDER/OBJECTIVE.npz holds their inputs; the results go to FOLDER/results.json.
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.rl import function_registry
from tunix.rl.grpo.dapo_learner import DAPOConfig, reward_shaping
from tunix.rl.grpo.drgrpo_learner import DrGRPOConfig
from tunix.rl.grpo.grpo_learner import GRPOConfig, TrainExample


class GivenLogprobs(nnx.Module):
    """A vocabulary of two, in which token 0 has these log-probs."""

    def __init__(self, logprobs):
        self.logprobs = nnx.Param(logprobs)

    def __call__(self, tokens, **_):
        logits = jnp.stack([self.logprobs[...], jnp.log1p(-jnp.exp(self.logprobs[...]))], -1)
        return jnp.pad(logits, ((0, 0), (0, 1), (0, 0))), None


def configure(name, beta):
    """Tunix's own defaults, but for the estimator of the KL, and GSPO's clip range, which is its paper's."""
    if name == "dapo":
        return DAPOConfig()
    if name == "gspo":
        config = GRPOConfig(loss_algo="gspo-token", epsilon=3e-4, beta=beta, kl_loss_mode="low_var_kl")
        config.epsilon_high = 4e-4
        return config
    return {"grpo": GRPOConfig, "dr_grpo": DrGRPOConfig}[name](beta=beta, kl_loss_mode="low_var_kl")


def loss_and_gradient(config, case):
    config.temperature = 1.0
    estimator = function_registry.get_advantage_estimator(config.advantage_estimator)
    advantages = estimator(case["rewards"].ravel(), case["rewards"].shape[1])
    tokens = np.zeros(case["mask"].shape, np.int32)
    reference = case["reference"] if config.beta else None
    example = TrainExample(tokens[:, :1], tokens[:, :1] == 0, tokens, case["mask"], advantages, reference, case["old"])

    def loss(logprobs):
        return function_registry.get_policy_loss_fn(config.policy_loss_fn)(
            GivenLogprobs(logprobs), example, config, -1, 1
        )

    (value, logged), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(case["logprobs"])
    results = {"loss": value, "gradient": gradient, "advantages": advantages}
    results |= {"policy/clip_fraction": logged["pg_clipfrac"]} | ({"policy/kl": logged["kl"]} if config.beta else {})
    return {key: np.asarray(value).tolist() for key, value in results.items()}


def main(folder):
    jobs, results = json.loads((folder / "jobs.json").read_text()), {}
    for name, beta in jobs["losses"]:
        results[f"{name}-{beta}"] = loss_and_gradient(configure(name, beta), dict(np.load(folder / f"{name}.npz")))
    limit, stretch = jobs["penalty"]
    buffer = {"max_response_length": limit, "overlong_buffer_length": stretch, "overlong_buffer_penalty": 1.0}
    results["penalties"] = reward_shaping([], ["a" * length for length in range(limit + 1)], None, buffer)
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
