"""SFT's loss: cross-entropy or the user's own, and beside it that of the multi-token prediction layer."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from maxqwen.data.batch import Batch
from maxqwen.model import Model
from maxqwen.ops.logprobs import token_logprobs
from maxqwen.train.loss import TokenLoss, Tokens, summed_loss
from maxqwen.train.scorer import score


def cross_entropy(tokens: Tokens) -> Float[Array, "B T"]:
    """The default loss."""
    return -tokens.logprobs


def supervised_batch_loss(
    model: Model, batch: Batch, mtp_weight: float = 0, loss: TokenLoss = cross_entropy
) -> tuple[Array, tuple[dict[str, Array], None]]:
    """The batch's summed loss, and its sums for the metrics."""
    scores = score(model, batch)
    total, sums = summed_loss(loss, scores, batch)
    if mtp_weight:
        segments = batch.layout.segment_ids
        wanted = _next(batch.scored) & (_next(segments) == segments)
        states = model.mtp_states(scores.hidden, batch)
        kernels = model.execution.kernels
        logprobs, _ = token_logprobs(states, model.head, _next(batch.targets), wanted, 1.0, backend=kernels)
        sums |= {"mtp_loss": -logprobs.sum(), "mtp_trained": wanted.sum()}
        total += mtp_weight * sums["mtp_loss"]
    return total, (sums, None)


def _next(x: Array) -> Array:
    """Shifts whole rows, so the edges of their shards on the mesh make no difference."""
    return jnp.pad(x[:, 1:], ((0, 0), (0, 1)))
