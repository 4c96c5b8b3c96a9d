"""The two grouped products on Hopper, as lists of tiles for the pipeline in hopper_matmul.py.

Copies into shared memory begin at multiples of 8 rows, so a group's first block may hold a few rows of the group
before, and its last one rows of the groups after. `multiply` does not store those; `rhs_gradient` zeroes them.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas.arrays import pad_to
from kernels_pallas.grouped_matmul.tiles import row_tiles
from kernels_pallas.hopper import require_bf16, zero_rows_outside
from kernels_pallas.hopper_matmul import HALF, PAIR_AXIS, TILE_ROWS, Product, Rows, run, step_depth

_ALIGN = 8
_DEPTH = step_depth(jnp.bfloat16)


@partial(jax.jit, static_argnames="transpose_rhs")
def multiply(
    lhs: Float[Array, "M K"], rhs: Float[Array, "G _ _"], edges: Int[Array, " G+1"], *, transpose_rhs: bool
) -> Float[Array, "M N"]:
    """Multiplies each group of rows by its matrix, and returns bf16.

    The operands are bf16. With `transpose_rhs` they may be FP8, which the tensor cores cannot transpose.
    """
    if not (transpose_rhs and lhs.dtype == jnp.float8_e4m3fn):
        require_bf16(lhs)
    depth = step_depth(lhs.dtype)
    rows = len(lhs)
    columns = rhs.shape[1 if transpose_rhs else 2]
    lhs = _pad_rows(lhs)
    rhs = pad_to(rhs, 1, 128, 128)
    out_shape = len(lhs), rhs.shape[1 if transpose_rhs else 2]
    width = _tile_width(out_shape[1])
    paired = out_shape[1] % (2 * width) == 0
    # The rows past the last group are one more group, which has no matrix and so comes out zero.
    tiles = row_tiles(jnp.append(edges, rows), rows, TILE_ROWS, _ALIGN)
    [out] = run(
        partial(_Multiply, width, paired, transpose_rhs),
        *(tiles.used[None], tiles.group, tiles.start, tiles.stop, lhs, rhs),
        name="grouped_matmul",
        out_shape=out_shape,
        blocks=((TILE_ROWS, depth), (width, depth) if transpose_rhs else (depth, width)),
        width=width,
        paired=paired,
    )
    return out[:rows, :columns]


@jax.jit
def rhs_gradient(
    lhs: Float[Array, "M K"], grad: Float[Array, "M N"], edges: Int[Array, " G+1"]
) -> Float[Array, "G K N"]:
    """Computes `lhs.T @ grad` over each group's rows, which is the gradient of that group's matrix."""
    inner = lhs.shape[1]
    columns = grad.shape[1]
    lhs = _pad_rows(lhs)
    grad = _pad_rows(grad)
    width = _tile_width(grad.shape[1])
    paired = lhs.shape[1] % (2 * TILE_ROWS) == 0
    # A tile takes as long as its group is large: the largest go first, so that the cores finish together.
    order = jnp.argsort(-jnp.diff(edges)).astype(jnp.int32)
    [out] = run(
        partial(_RhsGradient, width, paired),
        *(order, edges, lhs, grad),
        name="grouped_matmul_rhs_gradient",
        out_shape=(len(order) * lhs.shape[1], grad.shape[1]),
        blocks=((_DEPTH, TILE_ROWS), (_DEPTH, width)),
        width=width,
        paired=paired,
    )
    return out.reshape(len(order), lhs.shape[1], -1)[:, :inner, :columns]


def _pad_rows(x: Array) -> Array:
    return pad_to(x, TILE_ROWS if len(x) < TILE_ROWS else _ALIGN, 128)


def _tile_width(columns: int) -> int:
    return 128 if columns % 256 else 256


class _Tile(NamedTuple):
    group: Array
    start: Array  # the live rows of lhs
    stop: Array
    row: Array  # the tile's corner in the output
    column: Array
    steps: Array


@dataclass(frozen=True)
class _Multiply(Product):
    """A tile is up to 128 rows of one group. Partners take neighbouring columns and share the rows of lhs."""

    width: int
    paired: bool
    transpose_rhs: bool
    used: Any
    groups: Any
    starts: Any
    stops: Any
    lhs: Any
    rhs: Any

    @property
    def _jobs_across(self) -> int:
        return self.rhs.shape[1 if self.transpose_rhs else 2] // (self.width * (1 + self.paired))

    def jobs(self) -> Array:
        return self.used[0] * self._jobs_across

    def tile(self, job: Array, partner: Array | int) -> _Tile:
        down = lax.div(job, self._jobs_across)
        across = lax.rem(job, self._jobs_across)
        group = self.groups[down]
        start = self.starts[down]
        stop = self.stops[down]
        column = (across * (1 + self.paired) + partner) * self.width
        steps = jnp.where(group < self.rhs.shape[0], self.lhs.shape[1] // step_depth(self.lhs.dtype), 0)
        return _Tile(group, start, stop, start & -_ALIGN, column, steps)

    def load(self, tile: _Tile, step: Array, a: Any, b: Any, loaded: Any) -> None:
        inner = pl.ds(step * a.shape[1], a.shape[1])
        columns = pl.ds(tile.column, self.width)
        shared = PAIR_AXIS if self.paired else None
        plgpu.copy_gmem_to_smem(self.lhs.at[pl.ds(tile.row, TILE_ROWS), inner], a, loaded, collective_axes=shared)
        block = (columns, inner) if self.transpose_rhs else (inner, columns)
        plgpu.copy_gmem_to_smem(self.rhs.at[tile.group, *block], b, loaded)

    def operands(self, tile: _Tile, step: Array, half: Array, a: Any, b: Any, rendezvous: Any) -> tuple[Any, Any]:
        return a.at[pl.ds(half * HALF, HALF)], b.transpose((1, 0)) if self.transpose_rhs else b

    def destination(self, tile: _Tile, half: Array) -> Rows:
        row = tile.row + half * HALF
        skip = jnp.maximum(tile.start - row, 0)
        return Rows(row, tile.column, skip, jnp.minimum(tile.stop - row, HALF) - skip)


@dataclass(frozen=True)
class _RhsGradient(Product):
    """A tile is part of one group's matrix. Partners take neighbouring rows of it and share the columns of grad."""

    width: int
    paired: bool
    order: Any
    edges: Any
    lhs: Any
    grad: Any

    @property
    def _jobs_in_group(self) -> tuple[int, int]:
        return self.lhs.shape[1] // (TILE_ROWS * (1 + self.paired)), self.grad.shape[1] // self.width

    def jobs(self) -> Array:
        down, across = self._jobs_in_group
        return jnp.int32(self.order.shape[0] * down * across)

    def tile(self, job: Array, partner: Array | int) -> _Tile:
        down, across = self._jobs_in_group
        group = self.order[lax.div(job, down * across)]
        start = self.edges[group]
        stop = self.edges[group + 1]
        row = (lax.rem(lax.div(job, across), down) * (1 + self.paired) + partner) * TILE_ROWS
        steps = jnp.where(stop > start, lax.div(stop - (start & -_ALIGN) + _DEPTH - 1, _DEPTH), 0)
        return _Tile(group, start, stop, row, lax.rem(job, across) * self.width, steps)

    def load(self, tile: _Tile, step: Array, a: Any, b: Any, loaded: Any) -> None:
        rows = pl.ds((tile.start & -_ALIGN) + step * _DEPTH, _DEPTH)
        shared = PAIR_AXIS if self.paired else None
        plgpu.copy_gmem_to_smem(self.lhs.at[rows, pl.ds(tile.row, TILE_ROWS)], a, loaded)
        plgpu.copy_gmem_to_smem(self.grad.at[rows, pl.ds(tile.column, self.width)], b, loaded, collective_axes=shared)

    def operands(self, tile: _Tile, step: Array, half: Array, a: Any, b: Any, rendezvous: Any) -> tuple[Any, Any]:
        first = (tile.start & -_ALIGN) + step * _DEPTH
        own = a.at[:, pl.ds(half * HALF, HALF)]

        @pl.when((first < tile.start) | (first + _DEPTH > tile.stop))
        def _() -> None:
            zero_rows_outside(own, tile.start - first, tile.stop - first)
            plgpu.commit_smem()

            # Rows past the last group may hold NaN, which a zero on the other side would not stop.
            @pl.when(first + _DEPTH > self.edges[self.order.shape[0]])
            def _() -> None:
                zero_rows_outside(b.at[:, pl.ds(half * (self.width // 2), self.width // 2)], 0, tile.stop - first)
                plgpu.commit_smem()
                plgpu.barrier_arrive(rendezvous)
                plgpu.barrier_wait(rendezvous)

        return own.transpose((1, 0)), b

    def destination(self, tile: _Tile, half: Array) -> Rows:
        row = tile.group * self.lhs.shape[1] + tile.row + half * HALF
        return Rows(row, tile.column, jnp.int32(0), jnp.int32(HALF))
