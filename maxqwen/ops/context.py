"""Context parallelism: what passes between the shards of a row.

All but `split_by_token` runs inside `shard_map`. Each shard holds one contiguous part of every row's tokens,
and all of `segment_ids`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.arrays import pad_to
from maxqwen.distributed.mesh import TOKENS, TRAINER_RULES, axis_size, per_shard
from maxqwen.ops import einsum

_AXIS = "context"


def own_part(segment_ids: Int[Array, "B T"]) -> Int[Array, "B t"]:
    """This shard's part of the whole rows' segment ids."""
    return segment_ids.reshape(len(segment_ids), axis_size(_AXIS), -1)[:, jax.lax.axis_index(_AXIS)]


def with_halo(x: Array, tokens: int) -> Array:
    """`x` [B, t, ...] after the last `tokens` of the shard before. The first shard gets zeros, which are padding."""
    onward = [(shard, shard + 1) for shard in range(axis_size(_AXIS) - 1)]
    return jnp.concatenate([jax.lax.ppermute(x[:, x.shape[1] - tokens :], _AXIS, onward), x], axis=1)


def scan_across_shards(
    scan: Callable[[Array, Array | None], tuple[Array, Array]],
    v: Float[Array, "B t Hv V"],
    key_size: int,
    segment_ids: Int[Array, "B T"],
) -> Float[Array, "B t Hv V"]:
    """The outputs of `scan(values, first state)` as if it had run over whole rows. No shard waits for another.

    The recurrence is linear in its state and values. A shard turns an incoming state S into M S + U, and its outputs
    into R S + O. A scan from no state gives O and U; a scan of zero values from the identity gives R and M.
    """
    batch, length, heads, _ = v.shape
    identity = jnp.broadcast_to(jnp.eye(key_size), (batch, heads, key_size, key_size))
    output, added = scan(v, None)
    reads, kept = scan(jnp.zeros((batch, length, heads, key_size), v.dtype), identity)

    def pass_on(state: Array, shard: tuple[Array, ...]) -> tuple[Array, Array]:
        continues, kept, added = shard
        state = jnp.where(continues[:, None, None, None], state, 0)
        return einsum("bhkj,bhjv->bhkv", kept, state) + added, state

    shards = _continues(segment_ids).T, *jax.lax.all_gather((kept, added), _AXIS)
    incoming = jax.lax.scan(pass_on, jnp.zeros_like(added), shards)[1][jax.lax.axis_index(_AXIS)]
    return (output + einsum("bthk,bhkv->bthv", reads, incoming.astype(v.dtype)).astype(jnp.float32)).astype(v.dtype)


def _continues(segment_ids: Int[Array, "B T"]) -> Bool[Array, "B shards"]:
    """Whether each shard's first segment is the last one before it, looking through padding. An empty shard's is."""
    parts = segment_ids.reshape(len(segment_ids), axis_size(_AXIS), -1)
    first, last = (jnp.take_along_axis(x, (x != 0).argmax(2)[..., None], 2)[..., 0] for x in (parts, parts[..., ::-1]))
    latest = jax.lax.cummax(jnp.where(last != 0, jnp.arange(last.shape[1]), 0), axis=1)
    return (first == 0) | (first == jnp.roll(jnp.take_along_axis(last, latest, 1), 1, axis=1))


def attend_across_shards(
    attend: Callable[[Array, Array, Array], Array],
    q: Float[Array, "B t Hq D"],
    k: Float[Array, "B t Hkv D"],
    v: Float[Array, "B t Hkv D"],
) -> Float[Array, "B t Hq D"]:
    """Shards trade their tokens of all heads for all tokens of some heads, and trade the results back.

    So each has the same work, whereas under a causal mask the last tokens' shard would have twice the mean.
    """
    shards = axis_size(_AXIS)
    heads = q.shape[2]
    kv_heads = k.shape[2]
    whole_groups = heads % shards == 0 and (kv_heads % shards == 0 or shards % kv_heads == 0)
    copies = max(1, shards // kv_heads) if whole_groups else heads // kv_heads

    def by_heads(x: Array) -> Array:
        return jax.lax.all_to_all(pad_to(x, 1, 1, shards, 1), _AXIS, split_axis=2, concat_axis=1, tiled=True)

    output = attend(by_heads(q), by_heads(k.repeat(copies, axis=2)), by_heads(v.repeat(copies, axis=2)))
    return jax.lax.all_to_all(output, _AXIS, split_axis=1, concat_axis=2, tiled=True)[:, :, :heads]


def split_by_token(x: Float[Array, "B T H"]) -> Float[Array, "B T H"]:
    """Reshards embeddings, which are looked up split along H as their table is, to be split by token.

    Left to itself, the partitioner would gather whole rows.
    """

    def local(x: Array) -> Array:
        x = jax.lax.all_to_all(x, _AXIS, 1, 2, tiled=True)
        return jax.lax.all_to_all(x, ("fsdp", "expert"), 0, 2, tiled=True)

    return per_shard(local, P("data", None, TRAINER_RULES["hidden"]), P(*TOKENS))(x)
