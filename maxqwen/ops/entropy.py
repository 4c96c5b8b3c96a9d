"""The entropy of the next token's distribution, with its gradient. `token_logprobs` gives it for free, without one."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from maxqwen.distributed.mesh import BATCH, batch_shards, constrain
from maxqwen.ops import einsum
from maxqwen.ops.logprobs import TILE_TOKENS


def token_entropy(hidden: Float[Array, "B T H"], head: Float[Array, "V H"], temperature: float) -> Float[Array, "B T"]:
    """Goes through the rows a few positions at a time, and recomputes their logits in the backward pass."""
    rows, length, _ = hidden.shape
    rows_per_device = max(1, rows // batch_shards(jax.sharding.get_abstract_mesh()))
    head = head.astype(hidden.dtype)

    @jax.checkpoint
    def at_position(states: Float[Array, "B H"]) -> Float[Array, " B"]:
        logits = constrain(einsum("bh,vh->bv", states, head, jnp.float32), BATCH, "tensor") / temperature
        logits -= jax.lax.stop_gradient(logits.max(-1, keepdims=True))
        return jax.nn.logsumexp(logits, -1) - (jax.nn.softmax(logits) * logits).sum(-1)

    positions = min(length, max(1, TILE_TOKENS // rows_per_device))
    return jax.lax.map(at_position, hidden.swapaxes(0, 1), batch_size=positions).T
