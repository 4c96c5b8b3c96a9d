"""Online softmax on Hopper: one block of threads for each tile of queries, streaming the keys that the tile sees.

Shared memory holds one block of keys and one of values, each refilled while the other is in use. That lets two or
three blocks of threads share a core, so that one's softmax, start and finish overlap the others' loads and products.

A wgmma has at least 64 rows but may have only 8 columns. So where a key head has few queries, as in decoding,
everything is transposed and the queries are the columns. Where it has many, they are the rows.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas.arrays import round_up
from kernels_pallas.hopper import (
    Ref,
    column_numbers,
    core_count,
    hopper_kernel,
    operand_tiles,
    require_bf16,
    row_numbers,
    span,
    wait_for_inputs,
    zero_rows_outside,
)
from kernels_pallas.paged_attention.tiles import HIDDEN, NO_SCORE, Tile, list_queries, unlist_queries

_BLOCK = 64  # keys in one step
_ROWS = 64  # queries in a tile, where they are the rows
_MAX_COLUMNS = 32  # queries that fit in registers, where they are the columns
_CHUNK = 64  # channels of the values in one product
_MIN_SPLIT = 256  # keys of capacity that are worth a block of threads
_MATRIX = plgpu.Layout.WGMMA


class _Sizes(NamedTuple):
    length: int  # tokens in a row
    heads: int
    group: int
    tiles: int  # of one key head's queries
    splits: int  # of one tile's keys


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
    require_bf16(q)
    batch, length, heads, group, size = q.shape
    page_size = keys.shape[2]
    few = length * group <= _MAX_COLUMNS
    tile_size = round_up(length * group, 8) if few else _ROWS
    queries = list_queries(q, tile_size).reshape(-1, tile_size, size)
    # With too few tiles to fill the card, the keys of each are split between several blocks of threads.
    sharing_a_core = 3 if tile_size == 8 else 2
    splits = max(1, min(sharing_a_core * core_count() // len(queries), table.shape[1] * page_size // _MIN_SPLIT))
    items = len(queries) * splits
    sizes = _Sizes(length, heads, group, len(queries) // (batch * heads), splits)
    out_tile = (size, tile_size) if few else (tile_size, size)
    outs, log_sums = hopper_kernel(
        partial(_few_queries if few else _many_queries, sizes=sizes, scale=size**-0.5 * math.log2(math.e)),
        kernel_name="paged_attention_decode" if few else "paged_attention_prefill",
        out_type=(
            jax.ShapeDtypeStruct((items, *out_tile), jnp.float32 if splits > 1 else q.dtype),
            jax.ShapeDtypeStruct((items, tile_size), jnp.float32),
        ),
        scratch_types=(
            operand_tiles(tile_size, size),
            operand_tiles(_BLOCK, size),
            operand_tiles(_BLOCK, size),
            operand_tiles(tile_size, _BLOCK),
            *[plgpu.Barrier()] * 3,
        ),
        grid=(items,),
        grid_names=("item",),
    )(table, starts, counts, queries, keys.reshape(-1, page_size, size), values.reshape(-1, page_size, size))
    if splits > 1:
        log_sums = log_sums.reshape(-1, splits, *((1, tile_size) if few else (tile_size, 1)))
        outs = _merge_splits(outs.reshape(-1, splits, *out_tile), log_sums).astype(q.dtype)
    listed = outs.swapaxes(1, 2) if few else outs
    return unlist_queries(listed.reshape(batch, heads, -1, size), q.shape)


def _merge_splits(outs: Float[Array, "tiles splits _ _"], log_sums: Array) -> Float[Array, "tiles _ _"]:
    """Weighs each split by the softmax of `log_sums`, written so that it takes one reduction and not two."""
    shares = 1 / jnp.exp(log_sums[:, None] - log_sums[:, :, None]).sum(2)  # an overflow rightly gives a share of 0
    return (outs * shares).sum(1)


class _Item:
    """The work of one block of threads: a tile of queries, and the keys from `start` to `stop`."""

    def __init__(self, refs: tuple[Ref, ...], sizes: _Sizes) -> None:
        wait_for_inputs()
        self._table, starts, counts, self._queries, self._keys, self._values, self.outs, self.log_sums = refs[:8]
        self.q, self.k, self.v, self.p, self._q_loaded, self.k_loaded, self.v_loaded = refs[8:]
        self._heads = sizes.heads
        self._page_size = self._keys.shape[1]
        self._capacity = self._table.shape[1] * self._page_size
        # Backwards, because a row's last tiles take longest.
        self.index = self._queries.shape[0] * sizes.splits - 1 - lax.axis_index("item")
        self._tile_index = lax.div(self.index, sizes.splits)
        self._head = lax.rem(lax.div(self._tile_index, sizes.tiles), sizes.heads)
        self._row = lax.div(self._tile_index, sizes.tiles * sizes.heads)
        count = jnp.minimum(counts[self._row], sizes.length)
        number = lax.rem(self._tile_index, sizes.tiles)
        self._tile = Tile.of(starts[self._row], count, number, self.q.shape[0], sizes.group)
        seen = self._tile.keys_seen(self._capacity)
        share = lax.div(seen + sizes.splits * _BLOCK - 1, sizes.splits * _BLOCK) * _BLOCK
        self.start = lax.rem(self.index, sizes.splits) * share
        self.stop = jnp.minimum(self.start + share, seen)
        self.steps = lax.div(jnp.maximum(self.stop - self.start, 0) + _BLOCK - 1, _BLOCK)

    def begin(self) -> None:
        """Starts the first copies, and waits for the queries."""
        plgpu.copy_gmem_to_smem(self._queries.at[self._tile_index], self.q, self._q_loaded)
        page = self.look_up(self.start)
        self.fetch_keys(page, self.start)
        self.fetch_values(page, self.start)
        plgpu.barrier_wait(self._q_loaded)

    def look_up(self, position: Array) -> Array:
        """Where in the pool this head's part of the position's page is. The position may lie past the table."""
        entry = lax.div(jnp.minimum(position, self._capacity - 1), self._page_size)
        return self._table[self._row, entry] * self._heads + self._head

    def fetch_keys(self, page: Array, first: Array) -> None:
        self._fetch(self._keys, page, first, self.k, self.k_loaded)

    def fetch_values(self, page: Array, first: Array) -> None:
        self._fetch(self._values, page, first, self.v, self.v_loaded)

    def _fetch(self, pool: Ref, page: Array, first: Array, block: Ref, loaded: Ref) -> None:
        # Pallas puts a barrier before the copy, so every warp has finished its product with the block's old content.
        places = pl.ds(lax.rem(first, self._page_size), _BLOCK)
        pl.when(first < self.stop)(lambda: plgpu.copy_gmem_to_smem(pool.at[page, places], block, loaded))

    def wait_for_values(self, first: Array) -> None:
        """Afterwards the tensor cores may read the values, and the weights that were just written to `p`."""
        plgpu.barrier_wait(self.v_loaded)
        pl.when(first + _BLOCK > self.stop)(lambda: zero_rows_outside(self.v, 0, self.stop - first))  # 0 × NaN is NaN
        plgpu.commit_smem()

    def mask(self, scores: Array, first: Array, *, keys: Array, queries: Array) -> Array:
        """Hides the scores that do not count. `keys` and `queries` number them within the block and the tile."""
        tile = self._tile
        visible = (queries - tile.first_to_see(first) >= keys * tile.group) & (queries < tile.live)
        return jnp.where(visible, scores, HIDDEN)


def _few_queries(*refs: Ref, sizes: _Sizes, scale: float) -> None:
    item = _Item(refs, sizes)
    columns, width = item.q.shape
    item.begin()

    def step(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        sums, peak, totals = carry
        first = item.start + i * _BLOCK
        next_page = item.look_up(first + _BLOCK)
        plgpu.barrier_wait(item.k_loaded)
        scores = _product(item.k, item.q.transpose((1, 0))) * scale
        item.fetch_keys(next_page, first + _BLOCK)
        scores = item.mask(scores, first, keys=row_numbers(scores.shape), queries=column_numbers(scores.shape))
        new_peak = jnp.maximum(peak, scores.max(0))
        weights = jnp.exp2(scores - _down(new_peak, _BLOCK))
        rescale = jnp.exp2(peak - new_peak)
        item.p.transpose((1, 0))[...] = plgpu.layout_cast(weights.astype(item.p.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        item.wait_for_values(first)
        sums = sums * _down(rescale, width) + _product(item.v.transpose((1, 0)), item.p.transpose((1, 0)))
        item.fetch_values(next_page, first + _BLOCK)
        return sums, new_peak, totals * _down(rescale, _BLOCK) + weights

    empty = _full((width, columns), 0), _full((columns,), NO_SCORE, _MATRIX.reduce(0)), _full((_BLOCK, columns), 0)
    sums, peak, totals = lax.fori_loop(0, item.steps, step, empty)
    total = jnp.maximum(totals.sum(0), 1.0)  # the peak's own weight is 1, so this only changes a query that saw nothing
    item.outs[item.index] = (sums * _down(1 / total, width)).astype(item.outs.dtype)
    item.log_sums[item.index] = peak * math.log(2) + jnp.log(total)


def _many_queries(*refs: Ref, sizes: _Sizes, scale: float) -> None:
    item = _Item(refs, sizes)
    # The sums take half of the registers, so a product is added to them a chunk at a time.
    chunks = [span(index, _CHUNK) for index in range(item.q.shape[1] // _CHUNK)]
    item.begin()

    def step(i: Array, carry: tuple[list[Array], Array, Array]) -> tuple[list[Array], Array, Array]:
        sums, peak, total = carry
        first = item.start + i * _BLOCK
        next_page = item.look_up(first + _BLOCK)
        # A zero that the compilers cannot see through. They would keep the address of every tile in a register.
        zero = lax.optimization_barrier(i) >> 30
        q, k, v, p = (buffer.at[span(zero, buffer.shape[0])] for buffer in (item.q, item.k, item.v, item.p))
        plgpu.barrier_wait(item.k_loaded)
        scores = _product(q, k.transpose((1, 0))) * scale
        item.fetch_keys(next_page, first + _BLOCK)
        scores = item.mask(scores, first, keys=column_numbers(scores.shape), queries=row_numbers(scores.shape))
        new_peak = jnp.maximum(peak, scores.max(1))
        weights = jnp.exp2(scores - _across(new_peak, _BLOCK))
        rescale = jnp.exp2(peak - new_peak)
        total = total * rescale + weights.sum(1)
        item.p[...] = weights.astype(item.p.dtype)
        item.wait_for_values(first)
        # Without the barrier, LLVM puts every sum off until after the last product.
        sums = [
            lax.optimization_barrier(part * _across(rescale, _CHUNK) + _product(p, v.at[:, chunk]))
            for part, chunk in zip(sums, chunks, strict=True)
        ]
        item.fetch_values(next_page, first + _BLOCK)
        return sums, new_peak, total

    sums = [_full((_ROWS, _CHUNK), 0) for _ in chunks]
    empty = sums, _full((_ROWS,), NO_SCORE, _MATRIX.reduce(1)), _full((_ROWS,), 0, _MATRIX.reduce(1))
    sums, peak, total = lax.fori_loop(0, item.steps, step, empty)
    total = jnp.maximum(total, 1.0)
    for part, chunk in zip(sums, chunks, strict=True):
        item.outs[item.index, :, chunk] = (part * _across(1 / total, _CHUNK)).astype(item.outs.dtype)
    item.log_sums[item.index] = peak * math.log(2) + jnp.log(total)


def _product(a: Ref, b: Ref) -> Array:
    def multiply(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1])))


def _full(shape: tuple[int, ...], value: float, layout: Any = _MATRIX) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def _down(row: Float[Array, " columns"], rows: int) -> Float[Array, "rows columns"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(row, (rows, row.shape[0]), (1,)), _MATRIX)


def _across(column: Float[Array, " rows"], columns: int) -> Float[Array, "rows columns"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(column, (column.shape[0], columns), (0,)), _MATRIX)
