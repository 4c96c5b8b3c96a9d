"""Causal attention of each sequence's new tokens over its keys and values, which lie in pages of a shared pool."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.backends import default_backend, resolve
from kernels_pallas.paged_attention import xla


def paged_attention(
    q: Float[Array, "B T Hq D"],
    keys: Float[Array, "pages Hkv S D"],
    values: Float[Array, "pages Hkv S D"],
    table: Int[Array, "B N"],
    starts: Int[Array, " B"],
    counts: Int[Array, " B"],
    *,
    backend: str = "auto",
) -> Float[Array, "B T Hq D"]:
    """Query t of row b stands at position `starts[b] + t`, and attends at scale D^-1/2 to the positions up to its own.

    Position p of row b lies at place p % S of page `table[b, p // S]`, and the queries' own keys are already there.
    Only a row's first `counts[b]` queries are live, and the others give zeros. Places that no live query sees may hold
    NaN, but every entry of `table` must name a page. Query head j reads key head j // (Hq / Hkv).
    """
    resolve(backend, default_backend(q.dtype))
    batch, length, _, size = q.shape
    grouped = q.reshape(batch, length, keys.shape[1], -1, size)
    return xla.attend(grouped, keys, values, table, starts, jnp.asarray(counts)).reshape(q.shape)
