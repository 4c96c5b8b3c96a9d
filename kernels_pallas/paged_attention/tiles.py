"""How both kernels see the queries: those of one key head are a list, token after token, which is cut into tiles."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from kernels_pallas.arrays import pad_to

NO_SCORE = -1e30  # the peak of a query that has seen no key yet
HIDDEN = 2 * NO_SCORE  # a masked score: its weight is zero even beside that peak


def list_queries(q: Float[Array, "B T H G D"], tile_size: int) -> Float[Array, "B H queries D"]:
    """Puts query g of token t at place t × G + g, and pads the list to whole tiles."""
    batch, _, heads, _, size = q.shape
    return pad_to(q.swapaxes(1, 2).reshape(batch, heads, -1, size), 1, 1, tile_size, 1)


def unlist_queries(listed: Float[Array, "B H queries D"], shape: tuple[int, ...]) -> Float[Array, "B T H G D"]:
    """The inverse of `list_queries`, for a `q` of this shape."""
    batch, length, heads, group, size = shape
    return listed[:, :, : length * group].reshape(batch, heads, length, group, size).swapaxes(1, 2)


class Tile(NamedTuple):
    """Consecutive queries of one row's list, as scalars inside a kernel."""

    start: Array  # the position of the row's first token
    first: Array  # the tile's place in the list
    live: Array  # how many of the tile's queries are live; they come first
    group: int

    @classmethod
    def of(cls, start: Array, count: Array, index: Array, size: int, group: int) -> "Tile":
        """Tile number `index` of a row with `count` live tokens."""
        first = index * size
        return cls(start, first, jnp.minimum(jnp.maximum(count * group - first, 0), size), group)

    def keys_seen(self, capacity: int) -> Array:
        """How many keys the tile's last live query sees. It never exceeds `capacity`, so no lookup leaves the table."""
        end = self.start + lax.div(self.first + self.live + self.group - 1, self.group)
        return jnp.where(self.live > 0, jnp.minimum(jnp.maximum(end, 0), capacity), 0)

    def first_to_see(self, position: Array) -> Array:
        """The first of the tile's queries that sees this position; negative if earlier tiles see it too."""
        return (position - self.start) * self.group - self.first
