"""Cuts groups of rows into tiles, none of which crosses from one group into the next."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int


class RowTiles(NamedTuple):
    """Tile i holds rows start[i] to stop[i] of group[i]. Entries from `count` on are empty."""

    count: Int[Array, ""]
    group: Int[Array, " tiles"]
    start: Int[Array, " tiles"]
    stop: Int[Array, " tiles"]


def row_tiles(sizes: Int[Array, " G"], rows: int, tile: int) -> RowTiles:
    """Tiles of at most `tile` rows, for groups that hold at most `rows` in all."""
    tiles = -(-sizes // tile)
    tile_ends, row_ends = jnp.cumsum(tiles), jnp.cumsum(sizes)
    index = jnp.arange(rows // tile + min(len(sizes), rows), dtype=jnp.int32)
    group = jnp.searchsorted(tile_ends[:-1], index, side="right", method="compare_all").astype(jnp.int32)
    start = (row_ends - sizes - (tile_ends - tiles) * tile)[group] + index * tile
    return RowTiles(tile_ends[-1], group, start, jnp.clip(row_ends[group], start, start + tile))
