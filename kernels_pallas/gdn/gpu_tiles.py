"""What the Hopper kernels of the delta rule share: tile sizes, register layouts, and asynchronous products."""

from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from kernels_pallas.hopper import Ref
from kernels_pallas.private_jax import mosaic_gpu_primitives

primitives = mosaic_gpu_primitives()

CHUNK = 64  # Tokens a step: the height of one warpgroup's matrix product.
HEAD = 128

MATRIX = plgpu.Layout.WGMMA
ROWS = MATRIX.reduce(1)
COLUMNS = MATRIX.reduce(0)


class Factor(IntEnum):
    """Rows of the FP32 table that holds, for one chunk and value head, a number for each token."""

    READ_Q = 0  # KEEP * Q_SCALE
    READ_K = 1  # KEEP * K_SCALE
    WRITE = 2  # TAIL * BETA
    KEEP = 3  # What is left at this token of the chunk's incoming state: 0 after a segment boundary.
    PADDED = 4  # 1 throughout a chunk that holds any padding.
    K_SCALE = 5  # Turns a raw key into the rule's key; 0 marks padding.
    Q_SCALE = 6
    TAIL = 7  # K_SCALE times what is left of this token's write at the chunk's end.
    BETA = 8
    START = 9  # Where in the chunk this token's segment starts.
    LOG2_DECAY = 10  # Summed from START to this token.


def start_products(*operands: tuple[Ref, Ref]) -> list[Array]:
    """Starts each `a @ b`. All are zeroed first, because ptxas awaits a running product before it zeroes another."""
    zeros = [plgpu.layout_cast(jnp.zeros((a.shape[0], b.shape[1]), jnp.float32), MATRIX) for a, b in operands]
    zeros = [accumulator(x) for x in zeros]
    return [start_product(a, b, onto) for (a, b), onto in zip(operands, zeros, strict=True)]


def start_product(a: Ref, b: Ref, onto: Array) -> Array:
    """Starts `onto + a @ b` in FP32. Only `finish`, or another product's `onto`, may take what it returns.

    Pallas's public accumulators are references, whose lives must nest; these are the primitives beneath them.
    """
    a, (a_leaves, a_tree) = (a.ref, jax.tree.flatten(a.transforms)) if hasattr(a, "transforms") else (a, ([], None))
    b_leaves, b_tree = jax.tree.flatten(b.transforms)
    return primitives.wgmma_p.bind(
        onto,
        a,
        b.ref,
        *a_leaves,
        *b_leaves,
        acc_transforms_tree=None,
        a_transforms_tree=a_tree,
        b_transforms_tree=b_tree,
    )


def accumulator(value: Array) -> Array:
    """Makes `value` fit to be a product's `onto`."""
    return primitives.wgmma_accumulator_store_p.bind(value, value)


def finish(product: Array, later: int = 0) -> Array:
    """The product's value. Products end in order, so the `later` ones started after it may run on."""
    return pin(primitives.wgmma_accumulator_deref_p.bind(product, wait_n=later))


def pin(values: Any) -> Any:
    """Has `values` computed here and as written. LLVM would move work across waits, and unpair 16-bit conversions."""
    return lax.optimization_barrier(values)


def varying_zero(count: Array) -> Array:
    """An index that the compilers cannot see to be constant. They would keep every tile's address in a register."""
    return pin(count) >> 30


def load_rows(vector: Ref) -> Array:
    """Loads a vector into registers so that entry i lies where a matrix's row i does."""
    return plgpu.load(vector, layout=ROWS, optimized=False)


def per_row(vector: Array, width: int = CHUNK) -> Array:
    """The matrix whose entry [i, j] is `vector[i]`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (CHUNK, width), (0,)), MATRIX)


def per_column(vector: Ref) -> Array:
    """The matrix whose entry [i, j] is `vector[j]`."""
    values = plgpu.load(vector, layout=COLUMNS, optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (CHUNK, CHUNK), (1,)), MATRIX)


def _positions() -> tuple[Array, Array, Array]:
    """Each element's row, and its column in two parts: the place in its group of eight, and where the group starts.

    The last is a compile-time constant. A mask that keeps it alone on one side costs one comparison an element.
    """
    row = per_row(pin(plgpu.broadcasted_iota(jnp.int32, (CHUNK,), 0, layout=ROWS)))
    place = plgpu.broadcasted_iota(jnp.int32, (CHUNK, 8), 1, layout=MATRIX)
    groups = [plgpu.layout_cast(jnp.full((CHUNK, 8), start, jnp.int32), MATRIX) for start in range(0, CHUNK, 8)]
    return row, lax.concatenate([place] * len(groups), 1), lax.concatenate(groups, 1)


def diagonal() -> Array:
    """The mask of a chunk's diagonal."""
    row, place, group = _positions()
    return row ^ place == group


def between_blocks(level: int) -> Array:
    """[i, j]: i and j lie in different halves of one block of 2^(level + 1) tokens. May be false where i < j."""
    row, place, group = _positions()
    mask = ((row ^ place) >> level) ^ 1 == group >> level
    return mask & (group & (1 << level) == 0)  # A constant, which spares half of the comparisons.


def earlier(start: Array | None = None, *, or_same: bool = False) -> Array:
    """[i, j]: token j comes before token i, and not before `start[i]`."""
    row, place, group = _positions()
    mask = group < row - place + int(or_same)
    return mask if start is None else mask & (group >= per_row(start.astype(jnp.int32)) - place)


def select(condition: Array, value: Array) -> Array:
    """`value` where `condition` holds, and zero elsewhere."""
    return lax.select(condition, value, jnp.zeros_like(value))


def pair_decay(log2_decay: Ref) -> Array:
    """[i, j]: what is left at token i of token j's write. Where i cannot see j: anything up to 16."""
    return lax.exp2(lax.min(per_row(load_rows(log2_decay)) - per_column(log2_decay), 4.0))


def split(x: Array) -> tuple[Array, Array]:
    """Splits `x` into two bf16 terms that keep 16 bits. Sums over a repeated key's writes cancel, so 8 are too few."""
    high = pin(x.astype(jnp.bfloat16))
    return high, (x - high.astype(jnp.float32)).astype(jnp.bfloat16)


def clear_padding(live: Ref, *token_tiles: Ref) -> None:
    """Zeroes the rows where `live` is 0. A factor of zero would not do: padding may hold NaN."""
    for tile in token_tiles:
        tile[...] = select(per_row(load_rows(live), tile.shape[1]) != 0, tile[...])
    plgpu.commit_smem()


def arrive_and_wait(barrier: Ref) -> None:
    """Arrives at a barrier, and waits until all others have."""
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)
