"""Keeps the MTP layer in step with the policy, so that its drafts go on being accepted."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from maxqwen.data.batch import Batch
from maxqwen.layers.weight import map_weights
from maxqwen.model import Model
from maxqwen.train.mtp import mtp_logprobs, shift_left


def draft_loss(
    model: Model, hidden: Float[Array, "B T H"], batch: Batch, temperature: float
) -> tuple[Array, dict[str, Array]]:
    """The layer's cross-entropy on the sampled tokens, whatever their reward, and its sums for the metrics.

    Only that layer gets a gradient. The value is always 0, so that the logged loss remains the policy's.
    """

    def frozen(name: str, weight: nnx.Param) -> Array:
        return weight[...] if name.startswith("mtp.") else jax.lax.stop_gradient(weight[...])

    logprobs, wanted = mtp_logprobs(map_weights(frozen, model), jax.lax.stop_gradient(hidden), batch, temperature)
    loss = -(shift_left(batch.loss_weights) * logprobs).sum()
    return loss - jax.lax.stop_gradient(loss), {"mtp_loss": -logprobs.sum(), "mtp_trained": wanted.sum()}
