"""The settings of each `rl.objective`, and its loss for each token. The learner sums the losses and divides once."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from maxqwen.config.schema import RLConfig
from maxqwen.train.loss import Tokens

# Log-ratios are capped here so that exp stays finite.
_MAX_LOG_RATIO = 20.0


class Objective(NamedTuple):
    """A row of the table in docs/objectives.md: the settings by which one of GRPO's kin differs from the others."""

    clipped: Literal["token ratio", "sequence ratio", "weight"]
    clip: tuple[float, float]  # the default distances below and above a ratio of 1
    mean: Literal["sequence", "token", "limit"]
    divides_by_deviation: bool = True
    resamples: bool = False
    penalises_length: bool = False


OBJECTIVES = {
    "grpo": Objective("token ratio", (0.2, 0.2), "sequence"),
    "dr_grpo": Objective("token ratio", (0.2, 0.2), "limit", divides_by_deviation=False),
    "dapo": Objective("token ratio", (0.2, 0.28), "token", resamples=True, penalises_length=True),
    "gspo": Objective("sequence ratio", (3e-4, 4e-4), "sequence"),
    "cispo": Objective("weight", (1.0, 4.0), "token"),
    "m2po": Objective("token ratio", (1.0, np.inf), "token"),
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
    log_ratios = _log_ratio(tokens.logprobs, tokens.old_logprobs)
    ratio = jnp.exp(tokens.sequence_mean(log_ratios) if objective.clipped == "sequence ratio" else log_ratios)
    bounded = jnp.clip(ratio, 1 - low, 1 + high)
    if objective.clipped == "weight":
        gains = jax.lax.stop_gradient(bounded) * tokens.advantages * tokens.logprobs
        clipped = bounded != ratio
    else:
        gains = jnp.minimum(ratio * tokens.advantages, bounded * tokens.advantages)
        clipped = gains < ratio * tokens.advantages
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


def _log_ratio(numerator: Array, denominator: Array) -> Array:
    return jnp.minimum(numerator - denominator, _MAX_LOG_RATIO)
