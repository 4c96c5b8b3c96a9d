"""jax's megablox kernels, with padding, tile sizes, and zeros for the rows that they leave unwritten."""

from contextlib import AbstractContextManager
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm
from jaxtyping import Array, Float, Int

from kernels_pallas.arrays import full_precision, pad_to, round_up
from kernels_pallas.target import current_target

_LANES = 128
ROW_TILE: int | None = None  # replaces the choice below, to compare others


@partial(jax.jit, static_argnames="transpose_rhs")
def multiply(
    lhs: Float[Array, "M K"], rhs: Float[Array, "G _ _"], edges: Int[Array, " G+1"], *, transpose_rhs: bool
) -> Float[Array, "M N"]:
    """Multiplies each group of rows by its matrix. Rows past the last group come out zero."""
    rows = len(lhs)
    columns = rhs.shape[1 if transpose_rhs else 2]
    # A tile that spans the contraction keeps its part of a group's matrix in VMEM for all of that group's rows.
    inner = _tile(lhs.shape[1], 4096 // lhs.itemsize)
    tiling = _row_tile(lhs, len(edges) - 1), inner, _tile(columns, min(1024, 2**21 // (inner * lhs.itemsize)))
    lhs = pad_to(lhs, tiling[0], _LANES)
    rhs = pad_to(rhs, 1, _LANES, _LANES)
    with _precision(lhs):
        out = gmm(lhs, rhs, jnp.diff(edges), lhs.dtype, tiling, transpose_rhs=transpose_rhs, interpret=_on_cpu())
    return jnp.where(jnp.arange(rows)[:, None] < edges[-1], out[:rows, :columns], 0)


@jax.jit
def rhs_gradient(
    lhs: Float[Array, "M K"], grad: Float[Array, "M N"], edges: Int[Array, " G+1"]
) -> Float[Array, "G K N"]:
    """Computes `lhs.T @ grad` over each group's rows, which is the gradient of that group's matrix."""
    inner = lhs.shape[1]
    columns = grad.shape[1]
    tiling = _row_tile(lhs, len(edges) - 1), _tile(inner, 2048 // lhs.itemsize), _tile(columns, 512)
    lhs, grad = (pad_to(x, tiling[0], _LANES) for x in (lhs, grad))
    with _precision(lhs):
        return tgmm(lhs.T, grad, jnp.diff(edges), lhs.dtype, tiling, interpret=_on_cpu())[:, :inner, :columns]


def _row_tile(lhs: Array, groups: int) -> int:
    """A tile is multiplied once for every group that it touches, so small groups get small tiles."""
    # By the compiler's bundle counts, in docs/performance.md.
    tile = ROW_TILE or (512 if "v6" in current_target().device_kind else 256)
    while tile > _LANES and len(lhs) < 2 * tile * groups:
        tile //= 2
    return min(round_up(len(lhs), 16), tile)


def _tile(size: int, limit: int) -> int:
    """The largest whole number of lanes within the limit that divides the padded size."""
    return max(tile for tile in range(_LANES, limit + 1, _LANES) if round_up(size, _LANES) % tile == 0)


def _precision(x: Array) -> AbstractContextManager[None]:
    return jax.default_matmul_precision(full_precision(x).name.lower())


def _on_cpu() -> bool:
    return current_target().platform == "cpu"
