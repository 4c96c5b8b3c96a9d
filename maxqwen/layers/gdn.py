"""The Gated DeltaNet layer: a short causal convolution, then the gated delta rule."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from maxqwen.batch import Layout
from maxqwen.cache import GDNCache
from maxqwen.config.architecture import Architecture
from maxqwen.layers.linear import FROM_HIDDEN, TO_HIDDEN, Linear
from maxqwen.layers.norm import RMSNorm
from maxqwen.layers.weight import declare
from maxqwen.ops.gdn import delta_rule


class CausalConv(nnx.Module):
    """Depthwise, followed by SiLU. It never reaches across the edge of a segment."""

    def __init__(self, channels: int, taps: int) -> None:
        self.weight = declare((taps, channels), (None, "width"), "taps")

    def __call__(
        self, x: Float[Array, "B T C"], segment_ids: Int[Array, "B T"], tail: Float[Array, "B history C"] | None
    ) -> tuple[Float[Array, "B T C"], Float[Array, "B history C"] | None]:
        taps, length = self.weight[...], x.shape[1]
        history = len(taps) - 1
        inputs = jnp.pad(x, ((0, 0), (history, 0), (0, 0))) if tail is None else jnp.concatenate([tail, x], axis=1)
        ids = jnp.pad(segment_ids, ((0, 0), (history, 0)), mode="edge")
        total = x * taps[-1]
        for tap in range(history):
            same_segment = ids[:, tap : tap + length] == segment_ids
            total += jnp.where(same_segment[..., None], inputs[:, tap : tap + length], 0) * taps[tap]
        if tail is not None and length == 1:
            tail = jnp.where(segment_ids[..., None] != 0, inputs[:, 1:], tail)
        elif tail is not None:
            read = (segment_ids != 0).sum(1)
            tail = jax.vmap(lambda row, start: jax.lax.dynamic_slice_in_dim(row, start, history))(inputs, read)
        return jax.nn.silu(total).astype(x.dtype), tail


class GatedDeltaNet(nnx.Module):
    def __init__(self, architecture: Architecture, backend: str) -> None:
        assert architecture.gdn
        self.shape = shape = architecture.gdn
        self.backend = backend
        hidden, width = architecture.hidden_size, shape.value_heads * shape.value_size
        # Channels are grouped by key head (its q, its k, its values), so that a tensor shard holds whole heads.
        self.in_proj_qkv = Linear(hidden, shape.conv_channels, FROM_HIDDEN)
        self.conv1d = CausalConv(shape.conv_channels, shape.conv_taps)
        self.in_proj_z = Linear(hidden, width, FROM_HIDDEN)
        self.in_proj_b = Linear(hidden, shape.value_heads, FROM_HIDDEN)
        self.in_proj_a = Linear(hidden, shape.value_heads, FROM_HIDDEN)
        self.A_log = declare((shape.value_heads,), ("width",), "decay")
        self.dt_bias = declare((shape.value_heads,), ("width",), "zeros")
        self.norm = RMSNorm(shape.value_size, architecture.norm_eps, zero_centered=False)
        self.out_proj = Linear(width, hidden, TO_HIDDEN)

    def __call__(
        self, x: Float[Array, "B T H"], layout: Layout, cache: GDNCache | None
    ) -> tuple[Float[Array, "B T H"], GDNCache | None]:
        shape, tokens = self.shape, x.shape[:2]
        tail, state = cache or (None, None)
        mixed, tail = self.conv1d(self.in_proj_qkv(x), layout.segment_ids, tail)
        q, k, v = jnp.split(mixed.reshape(*tokens, shape.key_heads, -1), [shape.key_size, 2 * shape.key_size], axis=-1)
        v = v.reshape(*tokens, shape.value_heads, -1)
        beta = jax.nn.sigmoid(self.in_proj_b(x).astype(jnp.float32))
        g = -jnp.exp(self.A_log[...]) * jax.nn.softplus(self.in_proj_a(x) + self.dt_bias[...])
        output, state = delta_rule(q, k, v, g, beta, layout.segment_ids, state, self.backend)
        gate = jax.nn.silu(self.in_proj_z(x).reshape(output.shape).astype(jnp.float32))
        output = (self.norm(output, jnp.float32) * gate).astype(x.dtype)
        return self.out_proj(output.reshape(*tokens, -1)), None if tail is None else GDNCache(tail, state)
