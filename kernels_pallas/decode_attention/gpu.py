"""Online softmax on Hopper: one block of threads for each key head of each sequence, streaming its live keys.

A wgmma has at least 64 rows but may have only 8 columns, so everything is transposed: the few query heads that
share a key head are the columns. Shared memory holds one block of keys and one of values, each refilled while the
other is in use. That lets three sequences share a core, so that one's start and finish overlap the others' loads.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas.arrays import pad_to
from kernels_pallas.hopper import core_count, hopper_kernel, operand_tiles, require_bf16, row_numbers, zero_rows_outside

_BLOCK = 64  # keys in one step
_MIN_SPLIT = 256  # keys of capacity that are worth a block of threads
_SHARING_A_CORE = 3
_NO_SCORE = -1e30


@jax.jit
def attend(
    q: Float[Array, "B H G D"],
    keys: Float[Array, "B H S D"],
    values: Float[Array, "B H S D"],
    lengths: Int[Array, " B"],
) -> Float[Array, "B H G D"]:
    """Attends from the G queries of each key head to the first `lengths` of its keys."""
    require_bf16(q)
    batch, heads, group, size = q.shape
    # With too few sequences to fill the card, each is split between several blocks of threads.
    splits = max(1, min(_SHARING_A_CORE * core_count() // (batch * heads), keys.shape[2] // _MIN_SPLIT))
    q = pad_to(q, 1, 1, 8, 64)
    columns, width = q.shape[2:]
    multiple = _BLOCK if keys.shape[2] < _BLOCK else 8
    keys, values = (pad_to(x, 1, 1, multiple, 64).reshape(batch * heads, -1, width) for x in (keys, values))
    outs, log_sums = hopper_kernel(
        partial(_kernel, heads=heads, scale=size**-0.5 * math.log2(math.e)),
        kernel_name="decode_attention",
        out_type=(
            jax.ShapeDtypeStruct((batch * heads * splits, width, columns), jnp.float32 if splits > 1 else q.dtype),
            jax.ShapeDtypeStruct((batch * heads * splits, columns), jnp.float32),
        ),
        scratch_types=(
            operand_tiles(columns, width),
            operand_tiles(_BLOCK, width),
            operand_tiles(_BLOCK, width),
            operand_tiles(columns, _BLOCK),
            *[plgpu.Barrier()] * 3,
        ),
        grid=(batch * heads * splits,),
        grid_names=("item",),
    )(lengths, q.reshape(-1, columns, width), keys, values)
    outs = outs.reshape(batch, heads, splits, width, columns)
    if splits > 1:
        outs *= jax.nn.softmax(log_sums.reshape(batch, heads, splits, 1, columns), axis=2)
    return outs.sum(2)[:, :, :size, :group].swapaxes(2, 3).astype(q.dtype)


def _kernel(*refs: Any, heads: int, scale: float) -> None:
    lengths, queries, keys, values, outs, log_sums, q, k, v, p, q_loaded, k_loaded, v_loaded = refs
    columns, width = q.shape
    splits = outs.shape[0] // queries.shape[0]
    item = lax.axis_index("item")
    head = lax.div(item, splits)
    split = lax.rem(item, splits)
    length = lengths[lax.div(head, heads)]
    share = lax.div(length + splits * _BLOCK - 1, splits * _BLOCK) * _BLOCK
    start = split * share
    stop = jnp.minimum(start + share, length)

    def fetch(cache: Any, block: Any, loaded: Any, first: Array) -> None:
        pl.when(first < stop)(lambda: plgpu.copy_gmem_to_smem(cache.at[head, pl.ds(first, _BLOCK)], block, loaded))

    plgpu.copy_gmem_to_smem(queries.at[head], q, q_loaded)
    fetch(keys, k, k_loaded, start)
    fetch(values, v, v_loaded, start)
    plgpu.barrier_wait(q_loaded)

    def step(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        sums, peak, totals = carry
        first = start + i * _BLOCK
        plgpu.barrier_wait(k_loaded)
        scores = _product(k, q.transpose((1, 0))) * scale
        fetch(keys, k, k_loaded, first + _BLOCK)
        scores = jnp.where(row_numbers(scores.shape) < stop - first, scores, _NO_SCORE)
        new_peak = jnp.maximum(peak, scores.max(0))
        weights = jnp.exp2(scores - _down(new_peak, _BLOCK))
        rescale = jnp.exp2(peak - new_peak)
        p.transpose((1, 0))[...] = plgpu.layout_cast(weights.astype(p.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.barrier_wait(v_loaded)
        pl.when(first + _BLOCK > stop)(lambda: zero_rows_outside(v, 0, stop - first))  # 0 × NaN is NaN
        plgpu.commit_smem()
        sums = sums * _down(rescale, width) + _product(v.transpose((1, 0)), p.transpose((1, 0)))
        fetch(values, v, v_loaded, first + _BLOCK)
        return sums, new_peak, totals * _down(rescale, _BLOCK) + weights

    sums, totals = (
        plgpu.layout_cast(jnp.zeros((n, columns), jnp.float32), plgpu.Layout.WGMMA) for n in (width, _BLOCK)
    )
    peak = plgpu.layout_cast(jnp.full(columns, _NO_SCORE, jnp.float32), plgpu.Layout.WGMMA.reduce(0))
    sums, peak, totals = lax.fori_loop(0, lax.div(stop - start + _BLOCK - 1, _BLOCK), step, (sums, peak, totals))
    total = jnp.maximum(totals.sum(0), 1.0)  # the peak's own weight is 1, so this only changes an empty split
    outs[item] = (sums * _down(1 / total, width)).astype(outs.dtype)
    log_sums[item] = peak * math.log(2) + jnp.log(total)


def _product(a: Any, b: Any) -> Array:
    def multiply(accumulator: Any) -> Array:
        plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1])))


def _down(row: Float[Array, " columns"], rows: int) -> Float[Array, "rows columns"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(row, (rows, row.shape[0]), (1,)), plgpu.Layout.WGMMA)
