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


def running_edges(sizes: Int[Array, " G"]) -> Int[Array, " G+1"]:
    """0, then the running sums. Not `cumsum`: XLA's GPU compiler takes seconds over a chain of those and gathers."""
    before = jnp.arange(len(sizes)) < jnp.arange(len(sizes) + 1)[:, None]
    return jnp.where(before, sizes, 0).sum(1, dtype=jnp.int32)


def row_tiles(edges: Int[Array, " G+1"], rows: int, tile: int, align: int = 1) -> RowTiles:
    """Tiles for groups that end at or before `rows`. Each lies within `tile` rows from a multiple of `align`."""
    starts = edges[:-1]
    ends = edges[1:]
    bases = starts - starts % align
    tile_edges = running_edges(jnp.where(ends > starts, -((bases - ends) // tile), 0))
    groups = min(len(starts), rows)
    index = jnp.arange((rows + groups * (align - 1)) // tile + groups, dtype=jnp.int32)
    group = (index[:, None] >= tile_edges[1:-1]).sum(1, dtype=jnp.int32)
    base = bases[group] + (index - tile_edges[group]) * tile
    return RowTiles(tile_edges[-1], group, jnp.maximum(base, starts[group]), jnp.minimum(base + tile, ends[group]))
