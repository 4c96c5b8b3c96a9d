"""Advantages and the loss of each token, for each `rl.objective`. The learner sums the losses and divides once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from maxqwen.config.schema import RLConfig
from maxqwen.data.batch import Batch

# Log-ratios are capped here so that exp stays finite.
_MAX_LOG_RATIO = 20.0


class _Tokens(NamedTuple):
    logprobs: Float[Array, "B T"]
    log_ratios: Float[Array, "B T"]  # to the behaviour policy; both are 0 where nothing is trained
    batch: Batch
    low: float
    high: float


# What each token gains, and whether it was clipped.
_Gain = tuple[Float[Array, "B T"], Bool[Array, "B T"]]


def _ppo(tokens: _Tokens) -> _Gain:
    ratio, advantages = jnp.exp(tokens.log_ratios), tokens.batch.advantages
    plain, clipped = ratio * advantages, jnp.clip(ratio, 1 - tokens.low, 1 + tokens.high) * advantages
    return jnp.minimum(plain, clipped), clipped < plain


def _ppo_by_sequence(tokens: _Tokens) -> _Gain:
    layout, trained = tokens.batch.layout, tokens.batch.loss_weights > 0
    members = layout.segment_ids[..., None] == jnp.arange(1, (layout.max_segments or trained.shape[1]) + 1)

    def sequence_sum(values: Array) -> Array:
        return jnp.where(members, jnp.where(members, values[..., None], 0).sum(1, keepdims=True), 0).sum(-1)

    return _ppo(tokens._replace(log_ratios=sequence_sum(tokens.log_ratios) / jnp.maximum(sequence_sum(trained), 1)))


def _clipped_weight(tokens: _Tokens) -> _Gain:
    ratio = jax.lax.stop_gradient(jnp.exp(tokens.log_ratios))
    weight = jnp.clip(ratio, 1 - tokens.low, 1 + tokens.high)
    return weight * tokens.batch.advantages * tokens.logprobs, weight != ratio


@dataclass(frozen=True)
class Objective:
    gain: Callable[[_Tokens], _Gain]
    clip: tuple[float, float]  # the default distances below and above a ratio of 1
    mean: Literal["sequence", "token", "limit"]
    divides_by_deviation: bool = True
    resamples: bool = False
    penalises_length: bool = False
    masks_second_moment: bool = False

    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        """R - mean along the last axis, and for most objectives divided by the sample deviation + 1e-6."""
        # Measured from the group's first reward, equal rewards are exactly 0 and leave no rounding error to magnify.
        rewards = np.asarray(rewards, np.float64)
        rewards = rewards - rewards[..., :1]
        centred = rewards - rewards.mean(-1, keepdims=True)
        return centred / (rewards.std(-1, ddof=1, keepdims=True) + 1e-6) if self.divides_by_deviation else centred

    def weights(self, lengths: np.ndarray, limit: int) -> tuple[np.ndarray, int]:
        """For episodes that train on these many tokens: the weight of each one's tokens, and the sum's divisor."""
        trained = lengths > 0
        count = {"sequence": trained.sum(), "token": lengths.sum(), "limit": trained.sum() * limit}[self.mean]
        return trained / (np.maximum(lengths, 1) if self.mean == "sequence" else 1), max(1, int(count))


OBJECTIVES = {
    "grpo": Objective(_ppo, (0.2, 0.2), "sequence"),
    "dr_grpo": Objective(_ppo, (0.2, 0.2), "limit", divides_by_deviation=False),
    "dapo": Objective(_ppo, (0.2, 0.28), "token", resamples=True, penalises_length=True),
    "gspo": Objective(_ppo_by_sequence, (3e-4, 4e-4), "sequence"),
    "cispo": Objective(_clipped_weight, (1.0, 4.0), "token"),
    "m2po": Objective(_ppo, (1.0, np.inf), "token", masks_second_moment=True),
}


def length_penalty(length: int, limit: int, stretch: int | None) -> float:
    """DAPO's: 0 until the last `stretch` tokens before the limit, then falling evenly to -1."""
    stretch = max(1, limit // 5) if stretch is None else stretch
    return min(0.0, (limit - stretch - length) / stretch) if stretch else 0.0


def second_moment_mask(log_ratios: np.ndarray, advantages: np.ndarray, limit: float) -> np.ndarray:
    """M2PO's choice of tokens to leave out, over a whole step. Untrained tokens must come with an advantage of 0."""
    # Only the tokens that PPO could clip count: those whose probability has moved the way that the advantage pushes.
    moments = np.where(log_ratios * advantages > 0, np.square(log_ratios, dtype=np.float64), 0)
    rising = np.sort(moments[moments > 0])
    too_large = rising[rising.cumsum() > limit * np.arange(1, len(rising) + 1)]
    return moments >= too_large.min(initial=np.inf)


def policy_loss(
    logprobs: Float[Array, "B T"],
    old_logprobs: Float[Array, "B T"],
    reference_logprobs: Float[Array, "B T"] | None,
    batch: Batch,
    config: RLConfig,
) -> tuple[Array, dict[str, Array]]:
    """The weighted sum of the tokens' losses, and sums over trained tokens to log.

    `old_logprobs` are the behaviour policy's, and the ratio to them is clipped. If they are the trainer's own, they
    differ from the sampler's by rounding, and that ratio is a truncated importance weight.
    """
    objective, trained = OBJECTIVES[config.objective], batch.loss_weights > 0

    def log_ratio(numerator: Array, denominator: Array) -> Array:
        # Masking comes first: a NaN that reached exp would poison the gradient even at weight 0.
        return jnp.minimum(jnp.where(trained, numerator - denominator, 0), _MAX_LOG_RATIO)

    low, high = config.clip or objective.clip[0], config.clip_high or config.clip or objective.clip[1]
    tokens = _Tokens(jnp.where(trained, logprobs, 0), log_ratio(logprobs, old_logprobs), batch, low, high)
    gains, clipped = objective.gain(tokens)
    importance = jnp.minimum(jnp.exp(log_ratio(old_logprobs, batch.sampler_logprobs)), config.importance_cap)
    losses = -jax.lax.stop_gradient(importance) * gains
    logged = {"policy/clip_fraction": clipped, "policy/importance_weight": importance}
    if reference_logprobs is not None:
        distance = log_ratio(reference_logprobs, logprobs)
        logged["policy/kl"] = jnp.expm1(distance) - distance
        losses += config.kl_beta * logged["policy/kl"]
    sums = {name: jnp.where(trained, values, 0).sum() for name, values in logged.items()}
    return jnp.where(trained, losses * batch.loss_weights, 0).sum(), sums
