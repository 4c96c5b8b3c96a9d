"""Advantages and the loss of each token, for each `rl.objective`. The learner sums the losses and divides once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from maxqwen.config.schema import RLConfig
from maxqwen.train.loss import Tokens

# Log-ratios are capped here so that exp stays finite.
_MAX_LOG_RATIO = 20.0


# What each token gains, and whether it was clipped.
type _Gain = tuple[Float[Array, "B T"], Bool[Array, "B T"]]


def _log_ratio(numerator: Array, denominator: Array) -> Array:
    return jnp.minimum(numerator - denominator, _MAX_LOG_RATIO)


def _clipped_surrogate(log_ratios: Array, advantages: Array, low: float, high: float) -> _Gain:
    ratio = jnp.exp(log_ratios)
    plain = ratio * advantages
    clipped = jnp.clip(ratio, 1 - low, 1 + high) * advantages
    return jnp.minimum(plain, clipped), clipped < plain


def _ppo(tokens: Tokens, low: float, high: float) -> _Gain:
    return _clipped_surrogate(_log_ratio(tokens.logprobs, tokens.old_logprobs), tokens.advantages, low, high)


def _ppo_by_sequence(tokens: Tokens, low: float, high: float) -> _Gain:
    log_ratios = tokens.sequence_mean(_log_ratio(tokens.logprobs, tokens.old_logprobs))
    return _clipped_surrogate(log_ratios, tokens.advantages, low, high)


def _clipped_weight(tokens: Tokens, low: float, high: float) -> _Gain:
    ratio = jax.lax.stop_gradient(jnp.exp(_log_ratio(tokens.logprobs, tokens.old_logprobs)))
    weight = jnp.clip(ratio, 1 - low, 1 + high)
    return weight * tokens.advantages * tokens.logprobs, weight != ratio


@dataclass(frozen=True)
class Objective:
    """How one of GRPO's kin differs from the others."""

    gain: Callable[[Tokens, float, float], _Gain]
    clip: tuple[float, float]  # the default distances below and above a ratio of 1
    mean: Literal["sequence", "token", "limit"]
    divides_by_deviation: bool = True
    resamples: bool = False
    penalises_length: bool = False

    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        """R - mean along the last axis, and for most objectives divided by the sample deviation + 1e-6."""
        # Measured from the group's first reward, equal rewards are exactly 0 and leave no rounding error to magnify.
        rewards = np.asarray(rewards, np.float64)
        rewards = rewards - rewards[..., :1]
        centred = rewards - rewards.mean(-1, keepdims=True)
        return centred / (rewards.std(-1, ddof=1, keepdims=True) + 1e-6) if self.divides_by_deviation else centred

    def weights(self, lengths: np.ndarray, limit: int) -> tuple[np.ndarray, int]:
        """The weight of each episode's tokens, from how many it trains on, and what the summed loss is divided by."""
        trained = lengths > 0
        count = {"sequence": trained.sum(), "token": lengths.sum(), "limit": trained.sum() * limit}[self.mean]
        return trained / (np.maximum(lengths, 1) if self.mean == "sequence" else 1), max(1, int(count))


OBJECTIVES = {
    "grpo": Objective(_ppo, (0.2, 0.2), "sequence"),
    "dr_grpo": Objective(_ppo, (0.2, 0.2), "limit", divides_by_deviation=False),
    "dapo": Objective(_ppo, (0.2, 0.28), "token", resamples=True, penalises_length=True),
    "gspo": Objective(_ppo_by_sequence, (3e-4, 4e-4), "sequence"),
    "cispo": Objective(_clipped_weight, (1.0, 4.0), "token"),
    "m2po": Objective(_ppo, (1.0, np.inf), "token"),
}


def length_penalty(length: int, limit: int, stretch: int | None) -> float:
    """DAPO's penalty: 0 until the last `stretch` tokens before the limit, then falling evenly to -1."""
    stretch = max(1, limit // 5) if stretch is None else stretch
    return min(0.0, (limit - stretch - length) / stretch) if stretch else 0.0


def second_moment_mask(log_ratios: np.ndarray, advantages: np.ndarray, limit: float) -> np.ndarray:
    """M2PO's choice of tokens to leave out, over a whole step. Untrained tokens must come with an advantage of 0."""
    # Only the tokens that PPO could clip count: those whose probability has moved the way that the advantage pushes.
    moments = np.where(log_ratios * advantages > 0, np.square(log_ratios, dtype=np.float64), 0)
    rising = np.sort(moments[moments > 0])
    too_large = rising[rising.cumsum() > limit * np.arange(1, len(rising) + 1)]
    return moments >= too_large.min(initial=np.inf)


def objective_loss(config: RLConfig, tokens: Tokens) -> Float[Array, "B T"]:
    """The loss of each token under `rl.objective`. It sees nothing that a user's loss does not.

    The ratio to `old_logprobs` is clipped. If those are the trainer's own, they differ from the sampler's by rounding,
    and that second ratio is a truncated importance weight.
    """
    objective = OBJECTIVES[config.objective]
    low = config.clip or objective.clip[0]
    high = config.clip_high or config.clip or objective.clip[1]
    gains, clipped = objective.gain(tokens, low, high)
    importance = jnp.minimum(jnp.exp(_log_ratio(tokens.old_logprobs, tokens.sampler_logprobs)), config.importance_cap)
    tokens.log("policy/clip_fraction", clipped)
    tokens.log("policy/importance_weight", importance)
    losses = -jax.lax.stop_gradient(importance) * gains
    if config.kl_beta:
        distance = _log_ratio(tokens.reference_logprobs, tokens.logprobs)
        kl = jnp.expm1(distance) - distance
        tokens.log("policy/kl", kl)
        losses += config.kl_beta * kl
    return losses
