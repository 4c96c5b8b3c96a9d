"""Causal attention, with or without a cache, split over rows, heads and tokens."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.attention import causal_attention
from kernels_pallas.decode_attention import decode_attention
from maxqwen.data.batch import Layout
from maxqwen.distributed.mesh import BATCH, TOKENS, axis_size, per_shard
from maxqwen.layers.cache import ATTENTION_SPECS, AttentionCache
from maxqwen.ops import einsum
from maxqwen.ops.context import attend_across_shards

_HEADS = P(*TOKENS, "tensor")
_QUERY_BLOCK = 256


def attend(
    q: Float[Array, "B T Hq D"],
    k: Float[Array, "B T Hkv D"],
    v: Float[Array, "B T Hkv D"],
    layout: Layout,
    cache: AttentionCache | None,
    backend: str,
) -> tuple[Float[Array, "B T Hq D"], AttentionCache | None]:
    """With a cache, each row continues one sequence and is padded on the right.

    A cache of no capacity holds nothing to attend to, and is replaced by these keys and values.
    """

    def local(
        q: Array, k: Array, v: Array, segment_ids: Array, cache: AttentionCache | None
    ) -> tuple[Array, AttentionCache | None]:
        live = segment_ids != 0
        whole = partial(causal_attention, segment_ids=segment_ids, max_segments=layout.max_segments, backend=backend)
        if cache is None:
            return attend_across_shards(whole, q, k, v) if axis_size("context") > 1 else whole(q, k, v), None
        if not cache.keys.size:
            return whole(q, k, v), AttentionCache(k.swapaxes(1, 2), v.swapaxes(1, 2), live.sum(1, dtype=jnp.int32))
        start = cache.lengths
        cache = _append(cache, k, v, live)
        if q.shape[1] > 1:
            return _attend_to_cache(q, cache, start), cache
        lengths = jnp.where(live[:, 0], cache.lengths, 0)
        return decode_attention(q[:, 0], cache.keys, cache.values, lengths, backend=backend)[:, None], cache

    cache_specs = cache and ATTENTION_SPECS
    sharded = per_shard(local, (_HEADS, _HEADS, _HEADS, P(BATCH), cache_specs), (_HEADS, cache_specs))
    return sharded(q, k, v, layout.segment_ids, cache)


def _append(cache: AttentionCache, k: Array, v: Array, live: Bool[Array, "B T"]) -> AttentionCache:
    rows, heads, capacity, _ = cache.keys.shape
    columns = jnp.where(live, cache.lengths[:, None] + jnp.arange(live.shape[1]), capacity)
    # Indexing all three leading axes keeps the scatter in the cache's own layout, and so in place.
    at = (jnp.arange(rows)[:, None, None], jnp.arange(heads), columns[..., None])
    keys, values = cache.keys.at[at].set(k, mode="drop"), cache.values.at[at].set(v, mode="drop")
    return AttentionCache(keys, values, cache.lengths + live.sum(1, dtype=jnp.int32))


def _attend_to_cache(q: Float[Array, "B T Hq D"], cache: AttentionCache, start: Int[Array, " B"]) -> Array:
    rows, length, heads, size = q.shape
    if length > _QUERY_BLOCK:  # A block at a time, so that the scores of all queries never exist together.
        blocks = jnp.pad(q, ((0, 0), (0, -length % _QUERY_BLOCK), (0, 0), (0, 0)))
        blocks = blocks.reshape(rows, -1, _QUERY_BLOCK, heads, size).swapaxes(0, 1)
        starts = start + _QUERY_BLOCK * jnp.arange(len(blocks))[:, None]
        output = jax.lax.map(
            jax.checkpoint(lambda block: _attend_to_cache(block[0], cache, block[1])), (blocks, starts)
        )
        return output.swapaxes(0, 1).reshape(rows, -1, heads, size)[:, :length]
    columns = jnp.arange(cache.keys.shape[2])
    visible = columns <= (start[:, None] + jnp.arange(length))[..., None]
    grouped = q.reshape(rows, length, cache.keys.shape[1], -1, size)
    scores = einsum("bthgd,bhsd->bhgts", grouped, cache.keys, jnp.float32) * size**-0.5
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
    return einsum("bhgts,bhsd->bthgd", weights.astype(q.dtype), cache.values).reshape(q.shape)
