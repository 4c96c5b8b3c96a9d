"""Causal attention, with or without a cache, split over rows, heads and tokens."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.attention import causal_attention
from maxqwen.distributed.mesh import BATCH, TOKENS, axis_size, per_shard
from maxqwen.ops import einsum
from maxqwen.ops.context import attend_across_shards

_HEADS = P(*TOKENS, "tensor")
_CACHED = P(BATCH, "tensor")
_ROWS = P(BATCH)
_QUERY_BLOCK = 256


def attend(
    q: Float[Array, "B T Hq D"],
    k: Float[Array, "B T Hkv D"],
    v: Float[Array, "B T Hkv D"],
    segment_ids: Int[Array, "B T"],
    max_segments: int | None,
    backend: str,
) -> Float[Array, "B T Hq D"]:
    """Each token attends to itself and to the earlier tokens of its segment."""

    def local(q: Array, k: Array, v: Array, segment_ids: Array) -> Array:
        whole = partial(causal_attention, segment_ids=segment_ids, max_segments=max_segments, backend=backend)
        return attend_across_shards(whole, q, k, v) if axis_size("context") > 1 else whole(q, k, v)

    return per_shard(local, (_HEADS, _HEADS, _HEADS, _ROWS), _HEADS)(q, k, v, segment_ids)


def append_and_attend(
    q: Float[Array, "B T Hq D"],
    k: Float[Array, "B T Hkv D"],
    v: Float[Array, "B T Hkv D"],
    segment_ids: Int[Array, "B T"],
    keys: Float[Array, "B Hkv S D"],
    values: Float[Array, "B Hkv S D"],
    lengths: Int[Array, " B"],
    max_segments: int | None,
    backend: str,
) -> tuple[Array, Array, Array, Array]:
    """Appends `k` and `v` to the cached `keys` and `values`, and returns the attention with all three updated arrays.

    Each row continues one sequence, of which `lengths` tokens are cached, and is padded on the right.
    A cache of no capacity holds nothing to attend to, and is replaced by `k` and `v`.
    """

    def local(
        q: Array, k: Array, v: Array, segment_ids: Array, keys: Array, values: Array, start: Array
    ) -> tuple[Array, Array, Array, Array]:
        live = segment_ids != 0
        if not keys.size:
            output = causal_attention(q, k, v, segment_ids=segment_ids, max_segments=max_segments, backend=backend)
            return output, k.swapaxes(1, 2), v.swapaxes(1, 2), live.sum(1, dtype=jnp.int32)
        places = _next_places(keys, start, live)
        keys = keys.at[places].set(k, mode="drop")
        values = values.at[places].set(v, mode="drop")
        end = start + live.sum(1, dtype=jnp.int32)
        return _attend_to_cache(q, keys, values, start), keys, values, end

    cached = (_CACHED, _CACHED, _ROWS)
    sharded = per_shard(local, (_HEADS, _HEADS, _HEADS, _ROWS, *cached), (_HEADS, *cached))
    return sharded(q, k, v, segment_ids, keys, values, lengths)


def _next_places(keys: Array, start: Int[Array, " B"], live: Bool[Array, "B T"]) -> tuple[Array, Array, Array]:
    """The index at which each new token goes into the cache. That of padding is out of bounds."""
    rows, heads, capacity, _ = keys.shape
    columns = jnp.where(live, start[:, None] + jnp.arange(live.shape[1]), capacity)
    # Indexing all three leading axes keeps the scatter in the cache's own layout, and so in place.
    return jnp.arange(rows)[:, None, None], jnp.arange(heads), columns[..., None]


def _attend_to_cache(q: Float[Array, "B T Hq D"], keys: Array, values: Array, start: Int[Array, " B"]) -> Array:
    rows, length, heads, size = q.shape
    if length > _QUERY_BLOCK:  # A block at a time, so that the scores of all queries never exist together.
        blocks = jnp.pad(q, ((0, 0), (0, -length % _QUERY_BLOCK), (0, 0), (0, 0)))
        blocks = blocks.reshape(rows, -1, _QUERY_BLOCK, heads, size).swapaxes(0, 1)
        starts = start + _QUERY_BLOCK * jnp.arange(len(blocks))[:, None]
        output = jax.lax.map(
            jax.checkpoint(lambda block: _attend_to_cache(block[0], keys, values, block[1])), (blocks, starts)
        )
        return output.swapaxes(0, 1).reshape(rows, -1, heads, size)[:, :length]
    columns = jnp.arange(keys.shape[2])
    visible = columns <= (start[:, None] + jnp.arange(length))[..., None]
    grouped = q.reshape(rows, length, keys.shape[1], -1, size)
    scores = einsum("bthgd,bhsd->bhgts", grouped, keys, jnp.float32) * size**-0.5
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
    return einsum("bhgts,bhsd->bthgd", weights.astype(q.dtype), values).reshape(q.shape)
