"""A persistent, warp-specialised matrix product on Hopper, for any list of output tiles.

Each core stays resident and takes one tile after another. One warpgroup only copies operands into a ring of shared
memory, running ahead from one tile into the next; two others multiply, 64 of the tile's 128 rows each.
"""

from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from kernels_pallas.hopper import SWIZZLE, core_count, hopper_kernel, operand_tiles

TILE_ROWS = 128
HALF = TILE_ROWS // 2  # the rows of one multiplying warpgroup
PAIR_AXIS = "pair"
_STAGES = 4
_CHUNK = 64  # columns in one store
_STORE_BUFFERS = 2  # for each warpgroup; the ring leaves room for no more


class Rows(NamedTuple):
    """Where half a tile goes: of the 64 rows from `row`, `live` ones after the first `skip`, from `column` on."""

    row: Array
    column: Array
    skip: Array
    live: Array


class Product(Protocol):
    """One product's part in the kernel. Its constructor takes the kernel's input refs, then those of `more_outputs`."""

    def jobs(self) -> Array:
        """How many tiles there are; with paired cores, how many pairs."""

    def tile(self, job: Array, partner: Array | int) -> Any:
        """Describes one tile. Its `steps` is the same for both partners; a tile of no steps is filled with zeros."""

    def load(self, tile: Any, step: Array, a: Any, b: Any, loaded: Any) -> None:
        """Starts the two copies of one step."""

    def operands(self, tile: Any, step: Array, half: Array, a: Any, b: Any, rendezvous: Any) -> tuple[Any, Any]:
        """The [64, depth] and [depth, width] refs that one warpgroup multiplies."""

    def destination(self, tile: Any, half: Array) -> Rows:
        """Where in the output one warpgroup's half of the tile goes."""

    def finish(self, tile: Any, half: Array, chunks: list[Array]) -> list[Array]:
        """What to store in bf16, from one warpgroup's FP32 products, 64 columns to a chunk."""
        return [chunk.astype(jnp.bfloat16) for chunk in chunks]


class _Ring(NamedTuple):
    a: Any
    b: Any
    loaded: Any
    consumed: Any


def step_depth(dtype: DTypeLike) -> int:
    """How much of the contraction one step takes: the 128 bytes of a swizzled row."""
    return 128 // jnp.dtype(dtype).itemsize


def run(
    product: Any,
    *inputs: Array,
    name: str,
    out_shape: tuple[int, int],
    blocks: tuple[tuple[int, int], tuple[int, int]],
    width: int,
    paired: bool,
    more_outputs: tuple[jax.ShapeDtypeStruct, ...] = (),
) -> tuple[Array, ...]:
    """Runs the kernel for a `Product` class, and returns `more_outputs` and then the product.

    Paired cores work on neighbouring tiles and fetch their common operand once.
    """
    workers = core_count() // 2 if paired else core_count()
    barrier = partial(plgpu.ClusterBarrier, collective_axes=(PAIR_AXIS,)) if paired else plgpu.Barrier

    def body(*refs: Any) -> None:
        *own_refs, out, a, b, loaded, consumed, staging, rendezvous = refs
        work = product(*own_refs)
        ring = _Ring(a, b, loaded, consumed)
        worker = lax.axis_index("worker")
        warpgroup = lax.axis_index("warpgroup")
        partner = lax.axis_index(PAIR_AXIS) if paired else 0

        def job(turn: Array) -> Array:
            # Back and forth, which evens the load when the jobs get steadily smaller.
            return turn * workers + jnp.where(turn & 1 == 0, worker, workers - 1 - worker)

        def tile(turn: Array) -> Any:
            return work.tile(job(turn), partner)

        jobs = work.jobs()
        turns = lax.div(jobs, workers)
        turns += (job(turns) < jobs).astype(jnp.int32)
        pl.when(warpgroup == 2)(partial(_copy, work, tile, turns, ring))
        store = partial(_store, out, staging.at[warpgroup])
        pl.when(warpgroup < 2)(partial(_multiply, work, tile, turns, ring, warpgroup, width, store, rendezvous))

    return hopper_kernel(
        body,
        kernel_name=name,
        out_type=(*more_outputs, jax.ShapeDtypeStruct(out_shape, jnp.bfloat16)),
        scratch_types=(
            *(operand_tiles(_STAGES, *block, dtype=inputs[-1].dtype) for block in blocks),
            plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
            barrier(num_arrivals=2, num_barriers=_STAGES),
            # Not tiled, so that a store can begin at any row.
            plgpu.SMEM((2, _STORE_BUFFERS, HALF, _CHUNK), jnp.bfloat16, transforms=(SWIZZLE,)),
            plgpu.Barrier(num_arrivals=2),
        ),
        grid=(workers,),
        grid_names=("worker",),
        cluster=(2,) if paired else (),
        cluster_names=(PAIR_AXIS,) if paired else (),
        num_threads=3,
        thread_name="warpgroup",
    )(*inputs)


def _copy(work: Product, tile_of: Any, turns: Array, ring: _Ring) -> None:
    plgpu.set_max_registers(40, action="decrease")

    def copy_tile(turn: Array, slot: Array) -> Array:
        tile = tile_of(turn)

        def copy_step(step: Array, slot: Array) -> Array:
            plgpu.barrier_wait(ring.consumed.at[slot])
            work.load(tile, step, ring.a.at[slot], ring.b.at[slot], ring.loaded.at[slot])
            return _next(slot)

        return lax.fori_loop(0, tile.steps, copy_step, slot)

    lax.fori_loop(0, turns, copy_tile, jnp.int32(0))
    # A core must outlive its partner's last signals to it.
    for slot in range(_STAGES):
        plgpu.barrier_wait(ring.consumed.at[slot])


def _multiply(
    work: Product, tile_of: Any, turns: Array, ring: _Ring, half: Array, width: int, store: Any, rendezvous: Any
) -> None:
    plgpu.set_max_registers(232, action="increase")
    for slot in range(_STAGES):
        plgpu.barrier_arrive(ring.consumed.at[slot])
    # A tile's last chunks wait in registers, and are stored between the next tile's first steps.
    chunks = range(width // _CHUNK)
    prompt = chunks[:-_STORE_BUFFERS]
    deferred = chunks[-_STORE_BUFFERS:]

    def multiply_tile(turn: Array, carry: tuple[Array, list[Array], Rows]) -> tuple[Array, list[Array], Rows]:
        slot, held, held_rows = carry
        tile = tile_of(turn)
        rows = work.destination(tile, half)
        steps = jnp.where(rows.live > 0, tile.steps, 0)

        def accumulate(accumulator: Any, slot: Array = slot) -> tuple[Array, Array]:
            def multiply_step(step: Array, slot: Array) -> Array:
                plgpu.barrier_wait(ring.loaded.at[slot])
                plgpu.wgmma(accumulator, *work.operands(tile, step, half, ring.a.at[slot], ring.b.at[slot], rendezvous))
                # The other warpgroup keeps the tensor cores busy; waiting frees the slot even if the next load is late.
                plgpu.wgmma_wait(0)
                plgpu.barrier_arrive(ring.consumed.at[slot])
                return _next(slot)

            for step, (chunk, values) in enumerate(zip(deferred, held, strict=True)):
                slot = lax.fori_loop(step, jnp.minimum(steps, step + 1), multiply_step, slot)
                store(chunk, values, held_rows)
            return lax.fori_loop(len(held), steps, multiply_step, slot), accumulator[...]

        def skip_step(_: Array, slot: Array) -> Array:
            plgpu.barrier_wait(ring.loaded.at[slot])
            plgpu.barrier_arrive(ring.consumed.at[slot])
            return _next(slot)

        slot, result = pl.run_scoped(accumulate, plgpu.ACC((HALF, width)))
        parts = work.finish(tile, half, [result[:, chunk * _CHUNK : (chunk + 1) * _CHUNK] for chunk in chunks])
        for chunk in prompt:
            store(chunk, parts[chunk], rows)
        return lax.fori_loop(steps, tile.steps, skip_step, slot), [parts[chunk] for chunk in deferred], rows

    zero = jnp.int32(0)
    held = [plgpu.layout_cast(jnp.zeros((HALF, _CHUNK), jnp.bfloat16), plgpu.Layout.WGMMA) for _ in deferred]
    _, held, rows = lax.fori_loop(0, turns, multiply_tile, (zero, held, Rows(zero, zero, zero, zero)))
    for chunk, values in zip(deferred, held, strict=True):
        store(chunk, values, rows)
    plgpu.wait_smem_to_gmem(0)


def _store(out: Any, staging: Any, chunk: int, values: Array, rows: Rows) -> None:
    buffer = staging.at[chunk % _STORE_BUFFERS]

    def copy(first: Array | int, count: int) -> None:
        target = out.at[pl.ds(rows.row + first, count), pl.ds(rows.column + chunk * _CHUNK, _CHUNK)]
        plgpu.copy_smem_to_gmem(buffer.at[pl.ds(first, count)], target, commit_group=False)

    def copy_some() -> None:
        # A copy's size is fixed when it is compiled, so there is one for each bit of the count.
        for count in (32, 16, 8, 4, 2, 1):
            pl.when(rows.live & count != 0)(partial(copy, rows.skip + (rows.live & -2 * count), count))

    @pl.when(rows.live > 0)
    def _() -> None:
        plgpu.wait_smem_to_gmem(_STORE_BUFFERS - 1, wait_read_only=True)
        buffer[...] = values
        plgpu.commit_smem()
        lax.cond(rows.live == HALF, partial(copy, 0, HALF), copy_some)
        plgpu.commit_smem_to_gmem_group()


def _next(slot: Array) -> Array:
    return jnp.where(slot == _STAGES - 1, 0, slot + 1)
