"""One token of the gated delta rule on the GPU: each state passes through registers once and returns to its place."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas.arrays import pad_to
from kernels_pallas.gdn import gpu_tiles as t
from kernels_pallas.gdn.gpu_tiles import Ref

_CHANNELS = 64  # Of a state's value channels, a block takes this many.


def step(
    q: Float[Array, "B Hk K"],
    k: Float[Array, "B Hk K"],
    v: Float[Array, "B Hv V"],
    g: Float[Array, "B Hv"],
    beta: Float[Array, "B Hv"],
    state: Float[Array, "B Hv K V"],
) -> tuple[Float[Array, "B Hv V"], Float[Array, "B Hv K V"]]:
    """All in FP32. A head with q, g and beta all zero outputs zeros, and its state is neither read nor written.

    The state is updated in place if K is a multiple of 32 and V of 32; other sizes pay for a padded copy.
    """
    key_size, value_size = state.shape[2:]
    q, k, v = (pad_to(x, 1, 1, 32) for x in (q, k, v))
    channels = _CHANNELS if v.shape[-1] % _CHANNELS == 0 else 32
    state_ref = jax.new_ref(pad_to(state.astype(jnp.float32), 1, 1, 32, 32))
    output = t.launch(
        partial(_kernel, channels=channels),
        "gdn_step",
        jax.ShapeDtypeStruct(v.shape, v.dtype),
        blocks=v.size // channels,
        warpgroups=1,
    )(q, k, v, g.astype(jnp.float32), beta.astype(jnp.float32), state_ref)
    return output[..., :value_size], jax.freeze(state_ref)[..., :key_size, :value_size]


def _state_layout(channels: int) -> Any:
    """Each warp has its own channels, four to a lane, so that sums over keys stay inside the warp."""
    tiling = plgpu.Tiling(((512 // channels, channels), (channels // 4,), (4,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1)


def _kernel(q: Ref, k: Ref, v: Ref, g: Ref, beta: Ref, states: Ref, outputs: Ref, *, channels: int) -> None:
    heads, key_size, value_size = states.shape[1:]
    block, parts = lax.axis_index("block"), value_size // channels
    row, head = lax.div(block, parts * heads), lax.rem(lax.div(block, parts), heads)
    key_head, part = lax.div(head, heads // k.shape[1]), t.span(lax.rem(block, parts), channels)
    layout = _state_layout(channels)

    def load(vector: Ref, axis: int) -> Array:
        return plgpu.load(vector, layout=layout.reduce(1 - axis), optimized=False).astype(jnp.float32)

    def spread(vector: Array, axis: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, (key_size, channels), (axis,)), layout)

    log_decay, strength = g[row, head], beta[row, head]
    idle = lax.cond(
        (log_decay == 0) & (strength == 0), lambda: jnp.abs(load(q.at[row, key_head], 0)).sum() == 0, lambda: False
    )

    @pl.when(idle)
    def _() -> None:
        outputs[row, head, part] = plgpu.layout_cast(jnp.zeros(channels, outputs.dtype), layout.reduce(0))

    @pl.when(~idle)
    def _() -> None:
        own = states.at[row, head, :, part]
        state = plgpu.load(own, layout=layout, optimized=False) * jnp.exp(log_decay)
        key = spread(load(k.at[row, key_head], 0), 0)
        state += key * spread(strength * (load(v.at[row, head, part], 1) - (state * key).sum(0)), 1)
        output = (state * spread(load(q.at[row, key_head], 0), 0)).sum(0)
        own[...] = state
        outputs[row, head, part] = output.astype(outputs.dtype)
