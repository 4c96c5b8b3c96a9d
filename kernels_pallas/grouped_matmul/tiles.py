"""Cuts groups of rows into tiles, none of which crosses from one group into the next."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int


class RowTiles(NamedTuple):
    """Tile i holds rows start[i] to stop[i] of group[i]. Only the first `used` entries mean anything."""

    used: Int[Array, ""]
    group: Int[Array, " tiles"]
    start: Int[Array, " tiles"]
    stop: Int[Array, " tiles"]


def row_tiles(sizes: Int[Array, " G"], rows: int, tile: int, align: int = 1) -> RowTiles:
    """Tiles for groups that hold at most `rows` in all. Each lies within `tile` rows from a multiple of `align`."""
    ends = jnp.cumsum(sizes)
    starts = ends - sizes
    bases = starts - starts % align
    tiles = jnp.where(sizes > 0, -((bases - ends) // tile), 0)
    tile_ends = jnp.cumsum(tiles)
    groups = min(len(sizes), rows)
    index = jnp.arange((rows + groups * (align - 1)) // tile + groups, dtype=jnp.int32)
    group = (index[:, None] >= tile_ends[:-1]).sum(1, dtype=jnp.int32)
    base = (bases - (tile_ends - tiles) * tile)[group] + index * tile
    return RowTiles(tile_ends[-1], group, jnp.maximum(base, starts[group]), jnp.minimum(base + tile, ends[group]))
