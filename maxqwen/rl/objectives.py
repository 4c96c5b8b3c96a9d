"""Advantages and the loss of each token. The learner sums the losses and divides once."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from maxqwen.batch import Batch
from maxqwen.config.schema import RLConfig

# Log-ratios are capped here so that exp stays finite.
_MAX_LOG_RATIO = 20.0


def group_advantages(rewards: np.ndarray) -> np.ndarray:
    """(R - mean) / (sample std + 1e-6) along the last axis."""
    # Measured from the group's first reward, equal rewards are exactly 0 and leave no rounding error to magnify.
    rewards = np.asarray(rewards, np.float64)
    rewards = rewards - rewards[..., :1]
    return (rewards - rewards.mean(-1, keepdims=True)) / (rewards.std(-1, ddof=1, keepdims=True) + 1e-6)


def grpo_loss(
    logprobs: Float[Array, "B T"],
    old_logprobs: Float[Array, "B T"],
    reference_logprobs: Float[Array, "B T"] | None,
    batch: Batch,
    config: RLConfig,
) -> tuple[Array, dict[str, Array]]:
    """The weighted sum of the tokens' losses, and sums over trained tokens to log.

    `old_logprobs` are the trainer's before this step's first update. The ratio to them is clipped; their ratio
    to the sampler's, which differ by rounding, is a truncated importance weight.
    """
    trained = batch.loss_weights > 0

    def log_ratio(numerator: Array, denominator: Array) -> Array:
        # Masking comes first: a NaN that reached exp would poison the gradient even at weight 0.
        return jnp.minimum(jnp.where(trained, numerator - denominator, 0), _MAX_LOG_RATIO)

    ratio = jnp.exp(log_ratio(logprobs, old_logprobs))
    plain = ratio * batch.advantages
    clipped = jnp.clip(ratio, 1 - config.clip, 1 + config.clip) * batch.advantages
    importance = jnp.minimum(jnp.exp(log_ratio(old_logprobs, batch.sampler_logprobs)), config.importance_cap)
    losses = -jax.lax.stop_gradient(importance) * jnp.minimum(plain, clipped)
    logged = {"policy/clip_fraction": clipped < plain, "policy/importance_weight": importance}
    if reference_logprobs is not None:
        distance = log_ratio(reference_logprobs, logprobs)
        logged["policy/kl"] = jnp.expm1(distance) - distance
        losses += config.kl_beta * logged["policy/kl"]
    sums = {name: jnp.where(trained, values, 0).sum() for name, values in logged.items()}
    return jnp.where(trained, losses * batch.loss_weights, 0).sum(), sums
