"""A loop over the live row tiles. `lax.ragged_dot` would multiply every row by every group on CPU and GPU."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.arrays import full_precision
from kernels_pallas.grouped_matmul.tiles import RowTiles, row_tiles


@partial(jax.jit, static_argnames="transpose_rhs")
def multiply(
    lhs: Float[Array, "M K"], rhs: Float[Array, "G _ _"], edges: Int[Array, " G+1"], *, transpose_rhs: bool
) -> Float[Array, "M N"]:
    """Multiplies each group of rows by its matrix. Rows past the last group come out zero."""
    tile = _tile_size(len(lhs), len(edges) - 1)
    tiles = row_tiles(edges, len(lhs), tile)

    def step(i: Array, out: Array) -> Array:
        first, live = _window(tiles, i, len(lhs), tile)
        rows = lax.dynamic_slice_in_dim(lhs, first, tile)
        product = _dot("mk,nk->mn" if transpose_rhs else "mk,kn->mn", rows, rhs[tiles.group[i]]).astype(out.dtype)
        kept = lax.dynamic_slice_in_dim(out, first, tile)
        return lax.dynamic_update_slice_in_dim(out, jnp.where(live, product, kept), first, 0)

    return lax.fori_loop(0, tiles.used, step, jnp.zeros((len(lhs), rhs.shape[1 if transpose_rhs else 2]), lhs.dtype))


@jax.jit
def rhs_gradient(
    lhs: Float[Array, "M K"], grad: Float[Array, "M N"], edges: Int[Array, " G+1"]
) -> Float[Array, "G K N"]:
    """Computes `lhs.T @ grad` over each group's rows, which is the gradient of that group's matrix."""
    tile = _tile_size(len(lhs), len(edges) - 1)
    tiles = row_tiles(edges, len(lhs), tile)

    def step(i: Array, out: Array) -> Array:
        first, live = _window(tiles, i, len(lhs), tile)
        left, right = (jnp.where(live, lax.dynamic_slice_in_dim(x, first, tile), 0) for x in (lhs, grad))
        group = tiles.group[i]
        return lax.dynamic_update_index_in_dim(out, out[group] + _dot("mk,mn->kn", left, right), group, 0)

    zeros = jnp.zeros((len(edges) - 1, lhs.shape[1], grad.shape[1]), jnp.promote_types(lhs.dtype, jnp.float32))
    return lax.fori_loop(0, tiles.used, step, zeros).astype(lhs.dtype)


def _tile_size(rows: int, groups: int) -> int:
    """About half of an even group: its last tile wastes little, and its matrix is fetched only a few times."""
    return min(rows, 512, 16 * (rows // (32 * groups) + 1))


def _window(tiles: RowTiles, i: Array, rows: int, tile: int) -> tuple[Int[Array, ""], Bool[Array, "tile 1"]]:
    """Where a full-sized slice that covers tile i begins, and which of the slice's rows are the tile's."""
    first = jnp.minimum(tiles.start[i], rows - tile)
    row = first + jnp.arange(tile)[:, None]
    return first, (row >= tiles.start[i]) & (row < tiles.stop[i])


def _dot(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(
        spec, a, b, precision=full_precision(a), preferred_element_type=jnp.promote_types(a.dtype, jnp.float32)
    )
