"""Masked softmax over the whole cache."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.arrays import full_precision


@jax.jit
def attend(
    q: Float[Array, "B H G D"],
    keys: Float[Array, "B H S D"],
    values: Float[Array, "B H S D"],
    lengths: Int[Array, " B"],
) -> Float[Array, "B H G D"]:
    """Attends from the G queries of each key head to the first `lengths` of its keys."""
    wide = jnp.promote_types(q.dtype, jnp.float32)
    live = jnp.arange(keys.shape[2]) < lengths[:, None, None]
    scores = jnp.einsum("bhgd,bhsd->bhgs", q, keys, precision=full_precision(q), preferred_element_type=wide)
    weights = jax.nn.softmax(scores * q.shape[-1] ** -0.5, where=live[:, :, None]).astype(q.dtype)
    values = jnp.where(live[..., None], values, 0)  # a weight of zero would not stop a NaN
    out = jnp.einsum("bhgs,bhsd->bhgd", weights, values, precision=full_precision(q), preferred_element_type=wide)
    return out.astype(q.dtype)
