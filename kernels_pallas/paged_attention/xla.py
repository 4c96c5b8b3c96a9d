"""Online softmax in a loop over pages, which ends with the longest live sequence."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.arrays import full_precision

_NO_SCORE = -1e30


@jax.jit
def attend(
    q: Float[Array, "B T H G D"],
    keys: Float[Array, "pages H S D"],
    values: Float[Array, "pages H S D"],
    table: Int[Array, "B N"],
    starts: Int[Array, " B"],
    counts: Int[Array, " B"],
) -> Float[Array, "B T H G D"]:
    """Attends from the G queries of each key head and token to the keys up to that token's."""
    batch, length, heads, group, size = q.shape
    page_size = keys.shape[2]
    wide = jnp.promote_types(q.dtype, jnp.float32)
    product = partial(jnp.einsum, precision=full_precision(q), preferred_element_type=wide)
    offsets = jnp.arange(length)
    ends = jnp.where(offsets < counts[:, None], starts[:, None] + offsets + 1, 0)
    row_ends = ends.max(1)

    def read_page(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        sums, peak, total = carry
        positions = index * page_size + jnp.arange(page_size)
        visible = (positions < ends[..., None])[:, None, :, None]
        scores = product("bthgd,bhsd->bhtgs", q, keys[table[:, index]]) * size**-0.5
        scores = jnp.where(visible, scores, _NO_SCORE)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights = jnp.where(visible, jnp.exp(scores - new_peak), 0)
        rescale = jnp.exp(peak - new_peak)
        # A weight of zero would not stop a NaN.
        page = jnp.where((positions < row_ends[:, None])[:, None, :, None], values[table[:, index]], 0)
        sums = sums * rescale + product("bhtgs,bhsd->bhtgd", weights.astype(q.dtype), page)
        return sums, new_peak, total * rescale + weights.sum(-1, keepdims=True)

    zeros = jnp.zeros((batch, heads, length, group, 1), wide)
    first = jnp.zeros((batch, heads, length, group, size), wide), zeros + _NO_SCORE, zeros
    sums, _, total = jax.lax.fori_loop(0, -(-row_ends.max() // page_size), read_page, first)
    # The peak's own weight is 1, so the maximum only changes a query that sees nothing.
    return (sums / jnp.maximum(total, 1)).swapaxes(1, 2).astype(q.dtype)
