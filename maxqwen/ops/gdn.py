"""The short convolution and the gated delta rule, split over rows and heads."""

from functools import partial

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from kernels_pallas import short_conv
from kernels_pallas.backends import resolve
from kernels_pallas.gdn import gated_delta_step, normalize_query_key, normalized_delta_rule
from maxqwen.mesh import BATCH, axis_size, per_shard, replicate_heads

_TOKENS, _STATE = P(BATCH, None, "tensor"), P(BATCH, "tensor")


def convolve(
    x: Float[Array, "B T Hk W"],
    taps: Float[Array, "taps Hk W"],
    tail: Float[Array, "B history Hk W"] | None,
    segment_ids: Int[Array, "B T"],
    widths: tuple[int, ...],
    backend: str,
) -> tuple[Float[Array, "B T Hk _"], ...]:
    # The kernel starts from no tail. The XLA version needs no shard_map: the partitioner sees into it.
    if tail is not None or resolve(backend, short_conv.default_backend(x.dtype)) != "gpu":
        return short_conv.xla.convolve(x, taps, segment_ids, widths, tail)
    heads = None if x.shape[2] % axis_size("tensor") else "tensor"
    local = partial(short_conv.short_conv, widths=widths, backend=backend)
    return per_shard(local, (P(BATCH, None, heads), P(None, heads), P(BATCH)), P(BATCH, None, heads))(
        x, taps, segment_ids
    )


def delta_rule(
    q: Float[Array, "B T Hk K"],
    k: Float[Array, "B T Hk K"],
    v: Float[Array, "B T Hv V"],
    g: Float[Array, "B T Hv"],
    beta: Float[Array, "B T Hv"],
    segment_ids: Int[Array, "B T"],
    state: Float[Array, "B Hv K V"] | None,
    backend: str,
) -> tuple[Float[Array, "B T Hv V"], Float[Array, "B Hv K V"]]:
    """Takes q and k as the convolution left them, and normalises them."""

    def local(q: Array, k: Array, v: Array, g: Array, beta: Array, ids: Array, state: Array) -> tuple[Array, Array]:
        if state is None or q.shape[1] > 1:
            return normalized_delta_rule(q, k, v, g, beta, segment_ids=ids, initial_state=state, backend=backend)
        q, k = normalize_query_key(q, k)
        q, k, v = (jnp.where(ids[..., None] != 0, x[:, 0], 0) for x in (q, k, v))
        g, beta = (jnp.where(ids != 0, x[:, 0], 0) for x in (g, beta))
        output, state = gated_delta_step(q, k, v, g, beta, state, backend=backend)
        return output[:, None], state

    sharded = per_shard(local, (*[_TOKENS] * 5, P(BATCH), _STATE), (_TOKENS, _STATE))
    return sharded(replicate_heads(q), replicate_heads(k), v, g, beta, segment_ids, state)
