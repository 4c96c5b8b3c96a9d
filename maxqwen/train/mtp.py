"""What the multi-token prediction layer says about a batch. SFT and RL each make a loss of it."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from maxqwen.data.batch import Batch
from maxqwen.model import Model
from maxqwen.ops.logprobs import token_logprobs


def mtp_logprobs(
    model: Model, hidden: Float[Array, "B T H"], batch: Batch, temperature: float = 1.0
) -> tuple[Float[Array, "B T"], Bool[Array, "B T"]]:
    """The layer's log-prob of the token after each target, and where that token is scored. Elsewhere it is 0."""
    segments = batch.layout.segment_ids
    wanted = shift_left(batch.scored) & (shift_left(segments) == segments)
    states = model.mtp_states(hidden, batch)
    kernels = model.execution.kernels
    logprobs, _ = token_logprobs(states, model.head, shift_left(batch.targets), wanted, temperature, backend=kernels)
    return logprobs, wanted


def shift_left(x: Array) -> Array:
    """Shifts whole rows, so the edges of their shards on the mesh make no difference."""
    return jnp.pad(x[:, 1:], ((0, 0), (0, 1)))
