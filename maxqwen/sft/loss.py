"""Cross-entropy, as sums: the learner divides once, by the whole step's trained tokens."""

import jax.numpy as jnp
from jaxtyping import Array

from maxqwen.data.batch import Batch
from maxqwen.model import Model
from maxqwen.ops.logprobs import token_logprobs


def cross_entropy(model: Model, batch: Batch, mtp_weight: float = 0) -> tuple[Array, tuple[dict[str, Array], None]]:
    trained = batch.loss_weights > 0
    kernels, remat = model.execution.kernels, model.execution.remat
    hidden, routing = model.hidden_states(batch)
    loss = -token_logprobs(hidden, model.head, batch.targets, trained, 1.0, remat, kernels)[0].sum()
    sums = {"trained": trained.sum()} | ({"load": routing.load} if routing else {})
    if mtp_weight:
        segments = batch.layout.segment_ids
        wanted = _next(trained) & (_next(segments) == segments)
        states = model.mtp_states(hidden, batch)
        logprobs, _ = token_logprobs(states, model.head, _next(batch.targets), wanted, 1.0, backend=kernels)
        sums |= {"mtp_loss": -logprobs.sum(), "mtp_trained": wanted.sum()}
        loss += mtp_weight * sums["mtp_loss"]
    return loss, (sums, None)


def _next(x: Array) -> Array:
    """Shifts whole rows, so the edges of their shards on the mesh make no difference."""
    return jnp.pad(x[:, 1:], ((0, 0), (0, 1)))
