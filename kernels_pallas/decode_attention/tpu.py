"""Online softmax on TPU: the grid walks each sequence's blocks of keys, and fetches only the live ones."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from kernels_pallas.arrays import full_precision, pad_to
from kernels_pallas.target import current_target

# Of keys, and of values, in one step: long enough to hide the step's fixed cost, short enough to waste little.
_BLOCK_BYTES = 256 * 1024
_NO_SCORE = -1e30


@jax.jit
def attend(
    q: Float[Array, "B H G D"],
    keys: Float[Array, "B H S D"],
    values: Float[Array, "B H S D"],
    lengths: Int[Array, " B"],
) -> Float[Array, "B H G D"]:
    """Attends from the G queries of each key head to the first `lengths` of its keys."""
    batch, heads, group, size = q.shape
    block = min(keys.shape[2], max(1, _BLOCK_BYTES // (128 * heads * size * keys.itemsize)) * 128)
    q = pad_to(q, 1, 1, 8, 1)
    rows = q.shape[2]

    def cache_block(b: Array, i: Array, lengths: Any) -> tuple[Array, int, Array, int]:
        # A finished sequence points at the next one's first block, which is then fetched once, and early.
        live = (i == 0) | (i * block < lengths[b])
        return jnp.where(live, b, jnp.minimum(b + 1, batch - 1)), 0, jnp.where(live, i, 0), 0

    queries = pl.BlockSpec((None, heads, rows, size), lambda b, *_: (b, 0, 0, 0))
    cache = pl.BlockSpec((None, heads, block, size), cache_block)
    out = pl.pallas_call(
        partial(_kernel, scale=size**-0.5),
        name="decode_attention",
        out_shape=jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(batch, jnp.maximum(pl.cdiv(lengths.max(), block), 1)),
            in_specs=[queries, cache, cache],
            out_specs=queries,
            scratch_shapes=[pltpu.VMEM((heads, rows, width), jnp.float32) for width in (size, 1, 1)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=current_target().platform == "cpu",
    )(lengths, q, keys, values)
    return out[:, :, :group]


def _kernel(*refs: Any, scale: float) -> None:
    lengths, q, keys, values, out, sums, peak, total = refs
    block = keys.shape[1]
    step = pl.program_id(1)
    left = lengths[pl.program_id(0)] - step * block
    product = partial(jnp.einsum, precision=full_precision(q), preferred_element_type=jnp.float32)

    @pl.when(step == 0)
    def _() -> None:
        sums[...] = jnp.zeros_like(sums)
        total[...] = jnp.zeros_like(total)
        peak[...] = jnp.full_like(peak, _NO_SCORE)

    def accumulate(*, masked: bool) -> None:
        scores = product("hgd,hsd->hgs", q[...], keys[...]) * scale
        v = values[...]
        if masked:
            scores = jnp.where(lax.broadcasted_iota(jnp.int32, scores.shape, 2) < left, scores, _NO_SCORE)
            v = jnp.where(lax.broadcasted_iota(jnp.int32, v.shape, 1) < left, v, 0)  # a zero weight would not stop NaN
        new_peak = jnp.maximum(peak[...], scores.max(2, keepdims=True))
        weights = jnp.exp(scores - new_peak)
        rescale = jnp.exp(peak[...] - new_peak)
        sums[...] = sums[...] * rescale + product("hgs,hsd->hgd", weights.astype(v.dtype), v)
        total[...] = total[...] * rescale + weights.sum(2, keepdims=True)
        peak[...] = new_peak

    pl.when(left >= block)(partial(accumulate, masked=False))
    pl.when((left > 0) & (left < block))(partial(accumulate, masked=True))

    @pl.when(step == pl.num_programs(1) - 1)
    def _() -> None:
        # The peak's own weight is 1, so the maximum only changes an empty sequence.
        out[...] = (sums[...] / jnp.maximum(total[...], 1.0)).astype(out.dtype)
