"""Reading and writing an engine's pools on a mesh.

A pool's first axis is split as a batch's rows are, and a row only names places in its own shard's part, counted from 0.
So nothing here moves data between devices.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.gdn.deferred import DeferredState, Progress, defer, write_back
from kernels_pallas.gdn.pooled import close_states, open_states
from kernels_pallas.paged_attention import default_backend, paged_attention
from maxqwen.distributed.mesh import BATCH, TOKENS, per_shard
from maxqwen.ops.gdn import DEFERRED_SPECS

ROWS = P(BATCH)
BY_HEAD = P(BATCH, "tensor")
_HEADS = P(*TOKENS, "tensor")


def take(pool: Array, places: Int[Array, " B"], spec: P) -> Array:
    """The pool's entries at these places. A place past its end gives zeros."""
    return per_shard(lambda pool, at: pool.at[at].get(mode="fill", fill_value=0), (spec, ROWS), spec)(pool, places)


def store(pool: Array, places: Int[Array, " B"], entries: Array, spec: P) -> Array:
    """The pool with these entries written at their places. A place past its end is skipped."""
    write = per_shard(lambda pool, at, entries: pool.at[at].set(entries, mode="drop"), (spec, ROWS, spec), spec)
    return write(pool, places, entries)


def open_for_decoding(pool: Float[Array, "states Hv K V"], places: Array, dtype: DTypeLike, backend: str) -> Any:
    """The GDN states at these places, in the form in which the backend's decode step is fastest."""
    return per_shard(partial(open_states, dtype=dtype, backend=backend), (BY_HEAD, ROWS), BY_HEAD)(pool, places)


def close_after_decoding(state: Any, pool: Array, places: Array) -> Float[Array, "states Hv K V"]:
    """Ends what `open_for_decoding` began, and returns the pool with each row's exact state in it."""
    return per_shard(close_states, (BY_HEAD, BY_HEAD, ROWS), BY_HEAD)(state, pool, places)


def open_deferred(pool: Array, tail: Float[Array, "B history C"], tokens: int) -> DeferredState:
    """`defer` on the mesh."""
    return per_shard(partial(defer, tokens=tokens), tuple(DEFERRED_SPECS[:2]), DEFERRED_SPECS)(pool, tail)


def close_deferred(state: DeferredState, progress: Progress, tokens: int) -> tuple[Array, Array]:
    """`write_back` on the mesh."""
    close = per_shard(partial(write_back, tokens=tokens), (DEFERRED_SPECS, ROWS), tuple(DEFERRED_SPECS[:2]))
    return close(state, progress)


def write_and_attend(
    q: Float[Array, "B T Hq D"],
    k: Float[Array, "B T Hkv D"],
    v: Float[Array, "B T Hkv D"],
    keys: Float[Array, "pages Hkv S D"],
    values: Float[Array, "pages Hkv S D"],
    table: Int[Array, "B N"],
    starts: Int[Array, " B"],
    counts: Int[Array, " B"],
    backend: str,
) -> tuple[Array, Array, Array]:
    """Writes each row's first `counts` keys and values to its pages from `starts` on. Returns the attention and both.

    A position below 0 is not written.
    """

    def local(
        q: Array, k: Array, v: Array, keys: Array, values: Array, table: Array, starts: Array, counts: Array
    ) -> tuple[Array, Array, Array]:
        pages, heads, page_size, size = keys.shape
        offsets = jnp.arange(q.shape[1])
        positions = starts[:, None] + offsets
        page = jnp.take_along_axis(table, positions // page_size, axis=1, mode="clip")
        page = jnp.where((offsets < counts[:, None]) & (positions >= 0), page, pages)
        # Indexing all three leading axes keeps the scatter in the pool's own layout, and so in place.
        places = page[..., None], jnp.arange(heads), positions[..., None] % page_size
        keys = keys.at[places].set(k, mode="drop")
        values = values.at[places].set(v, mode="drop")
        name = default_backend(q.dtype, size, page_size, wanted=backend)
        return paged_attention(q, keys, values, table, starts, counts, backend=name), keys, values

    inputs = (_HEADS, _HEADS, _HEADS, BY_HEAD, BY_HEAD, ROWS, ROWS, ROWS)
    return per_shard(local, inputs, (_HEADS, BY_HEAD, BY_HEAD))(q, k, v, keys, values, table, starts, counts)
