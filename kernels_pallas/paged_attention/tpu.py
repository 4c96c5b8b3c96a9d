"""Online softmax on TPU: the grid walks the tiles of queries, and each loops over just the pages that it sees.

The kernel copies the pages itself, into two buffers in turn. A tile's last step starts the next tile's first copies.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from kernels_pallas.arrays import full_precision, round_up
from kernels_pallas.paged_attention.tiles import HIDDEN, NO_SCORE, Tile, list_queries, unlist_queries
from kernels_pallas.target import current_target

# Of keys, and of values, in one step: long enough to hide the step's fixed cost, short enough to waste little.
_BLOCK_BYTES = 256 * 1024
_TILE_QUERIES = 512  # over all key heads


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
    block = max(1, _BLOCK_BYTES // (heads * page_size * size * keys.itemsize)) * page_size
    tile_size = min(round_up(length * group, 8), round_up(_TILE_QUERIES // heads, 128))
    queries = list_queries(q, tile_size)
    tiles = queries.shape[2] // tile_size
    # A chip may have two cores. Each takes every other tile, and fetches ahead only for itself.
    cores = 1 if batch * tiles % 2 else 2

    def own_tile(core: Array, turn: Array, *_: Any) -> tuple[Array, int, Array, int]:
        item = turn * cores + core
        return lax.div(item, tiles), 0, lax.rem(item, tiles), 0

    tile = pl.BlockSpec((None, heads, tile_size, size), own_tile)
    pool = pl.BlockSpec(memory_space=pl.ANY)
    out = pl.pallas_call(
        partial(_kernel, group=group, tiles=tiles, cores=cores),
        name="paged_attention",
        out_shape=jax.ShapeDtypeStruct(queries.shape, q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(cores, batch * tiles // cores),
            in_specs=[tile, pool, pool],
            out_specs=tile,
            scratch_shapes=[
                *[pltpu.VMEM((2, heads, block, size), keys.dtype)] * 2,
                pltpu.SemaphoreType.DMA((2, 2)),
                pltpu.SMEM((1,), jnp.int32),
                *(pltpu.VMEM((heads, tile_size, width), jnp.float32) for width in (size, 1, 1)),
            ],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=current_target().platform == "cpu",
    )(table.reshape(-1), starts, jnp.minimum(counts, length), queries, keys, values)  # scalar memory pads a matrix
    return unlist_queries(out, q.shape)


def _kernel(*refs: Any, group: int, tiles: int, cores: int) -> None:
    table, starts, counts, q, keys, values, out, k, v, copied, next_slot, sums, peak, total = refs
    batch = starts.shape[0]
    width = table.shape[0] // batch
    page_size = keys.shape[2]
    block = k.shape[2]
    turn = pl.program_id(1)
    item = turn * cores + pl.program_id(0)

    def describe(item: Array) -> tuple[Tile, Array, Array]:
        """The item's tile, its row, and how many keys it sees. Past the last item, that is none."""
        row = jnp.minimum(lax.div(item, tiles), batch - 1)
        count = jnp.where(item < batch * tiles, counts[row], 0)
        tile = Tile.of(starts[row], count, lax.rem(item, tiles), q.shape[1], group)
        return tile, row, tile.keys_seen(width * page_size)

    def copy_pages(action: str, row: Array, seen: Array, step: Array | int, slot: Array | int) -> None:
        """Starts, or waits for, the copies of one step's live pages."""

        def copy_page(number: int, entry: Array | int) -> None:
            page = table[row * width + entry]
            places = pl.ds(number * page_size, page_size)
            for kind, (pool, buffers) in enumerate(((keys, k), (values, v))):
                copy = pltpu.make_async_copy(pool.at[page], buffers.at[slot, :, places], copied.at[kind, slot])
                copy.start() if action == "start" else copy.wait()

        for number in range(block // page_size):
            entry = step * (block // page_size) + number
            pl.when(entry * page_size < seen)(partial(copy_page, number, entry))

    tile, row, seen = describe(item)
    next_row, next_seen = describe(item + cores)[1:]
    steps = lax.div(seen + block - 1, block)

    @pl.when(turn == 0)
    def _() -> None:
        next_slot[0] = 0
        copy_pages("start", row, seen, 0, 0)

    def take_step(step: Array, slot: Array) -> Array:
        pl.when(step + 1 < steps)(partial(copy_pages, "start", row, seen, step + 1, 1 - slot))
        pl.when(step + 1 == steps)(partial(copy_pages, "start", next_row, next_seen, 0, 1 - slot))
        copy_pages("wait", row, seen, step, slot)
        first = step * block
        accumulate = partial(_accumulate, q, k.at[slot], v.at[slot], sums, peak, total, tile, first, seen)
        all_visible = (tile.first_to_see(first + block - 1) <= 0) & (first + block <= seen)
        lax.cond(all_visible, partial(accumulate, masked=False), partial(accumulate, masked=True))
        return 1 - slot

    sums[...] = jnp.zeros_like(sums)
    total[...] = jnp.zeros_like(total)
    peak[...] = jnp.full_like(peak, NO_SCORE)
    slot = next_slot[0]
    pl.when(steps == 0)(partial(copy_pages, "start", next_row, next_seen, 0, slot))
    next_slot[0] = lax.fori_loop(0, steps, take_step, slot)
    live = lax.broadcasted_iota(jnp.int32, sums.shape, 1) < tile.live
    # The peak's own weight is 1, so the maximum only changes a query that sees nothing.
    out[...] = jnp.where(live, sums[...] / jnp.maximum(total[...], 1.0), 0).astype(out.dtype)


def _accumulate(
    q: Any, k: Any, v: Any, sums: Any, peak: Any, total: Any, tile: Tile, first: Array, seen: Array, *, masked: bool
) -> None:
    """Adds the block of keys that begins at position `first` to the running softmax."""
    product = partial(jnp.einsum, precision=full_precision(q), preferred_element_type=jnp.float32)
    scores = product("hqd,hsd->hqs", q[...], k[...]) * q.shape[2] ** -0.5
    values = v[...]
    if masked:
        queries = lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        positions = first + lax.broadcasted_iota(jnp.int32, scores.shape, 2)
        scores = jnp.where(queries >= tile.first_to_see(positions), scores, HIDDEN)
        # A weight of zero would not stop a NaN.
        values = jnp.where(lax.broadcasted_iota(jnp.int32, values.shape, 1) < seen - first, values, 0)
    new_peak = jnp.maximum(peak[...], scores.max(2, keepdims=True))
    weights = jnp.exp(scores - new_peak)
    rescale = jnp.exp(peak[...] - new_peak)
    sums[...] = sums[...] * rescale + product("hqs,hsd->hqd", weights.astype(values.dtype), values)
    total[...] = total[...] * rescale + weights.sum(2, keepdims=True)
    peak[...] = new_peak
