"""Causal attention, split over rows, heads and tokens."""

from functools import partial

from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from kernels_pallas.attention import causal_attention
from maxqwen.distributed.mesh import BATCH, TOKENS, axis_size, per_shard
from maxqwen.ops.context import attend_across_shards

_HEADS = P(*TOKENS, "tensor")
_ROWS = P(BATCH)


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
