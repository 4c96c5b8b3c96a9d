"""One token of the gated delta rule on the GPU: each state passes through registers once."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.arrays import pad_to
from kernels_pallas.hopper import Ref, launch, span

CHANNELS = 64  # Of a state's value channels, a block takes this many.


def step(
    q: Float[Array, "B Hk K"],
    k: Float[Array, "B Hk K"],
    v: Float[Array, "B Hv V"],
    g: Float[Array, "B Hv"],
    beta: Float[Array, "B Hv"],
    state: Float[Array, "B Hv K V"],
) -> tuple[Float[Array, "B Hv V"], Float[Array, "B Hv K V"]]:
    """Advances by one token in FP32. A head with q, g and beta all zero outputs zeros and leaves its state alone.

    The state is updated in place if K is a multiple of 32 and V of 32; other sizes pay for a padded copy.
    """
    key_size, value_size = state.shape[2:]
    q, k, v = (pad_to(x, 1, 1, 32) for x in (q, k, v))
    channels = CHANNELS if v.shape[-1] % CHANNELS == 0 else 32
    state_ref = jax.new_ref(pad_to(state.astype(jnp.float32), 1, 1, 32, 32))
    output = launch(
        partial(_kernel, channels=channels),
        "gdn_step",
        jax.ShapeDtypeStruct(v.shape, v.dtype),
        blocks=v.size // channels,
        warpgroups=1,
    )(q, k, v, g.astype(jnp.float32), beta.astype(jnp.float32), state_ref)
    return output[..., :value_size], jax.freeze(state_ref)[..., :key_size, :value_size]


class StateTile:
    """The part of a state that a block of threads holds: some of the value channels of one head of one row."""

    def __init__(self, states: Ref, channels: int) -> None:
        _, heads, key_size, value_size = states.shape
        block = lax.axis_index("block")
        parts = value_size // channels
        self.head = lax.div(block, parts * heads), lax.rem(lax.div(block, parts), heads)
        self.part = span(lax.rem(block, parts), channels)
        self._shape = key_size, channels
        # Each warp has its own channels, four to a lane, so that sums over keys stay inside the warp.
        tiling = plgpu.Tiling(((512 // channels, channels), (channels // 4,), (4,)))
        self._layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1)

    def vector_layout(self, axis: int) -> Any:
        """The layout of a key, for axis 0, or of the tile's part of a value, for axis 1."""
        return self._layout.reduce(1 - axis)

    def load(self, vector: Ref, axis: int) -> Array:
        """A key or a value, in FP32."""
        return plgpu.load(vector, layout=self.vector_layout(axis), optimized=False).astype(jnp.float32)

    def load_state(self, own: Ref) -> Array:
        """The tile's part of a state."""
        return plgpu.load(own, layout=self._layout, optimized=False)

    def spread(self, vector: Array, axis: int) -> Array:
        """A key or a value, repeated to the shape of the tile."""
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, self._shape, (axis,)), self._layout)

    def zeros(self, dtype: DTypeLike) -> Array:
        """The tile's part of an output of zeros."""
        return plgpu.layout_cast(jnp.zeros(self._shape[1], dtype), self.vector_layout(1))

    def read(self, state: Array, key: Array) -> Array:
        """What the state holds for a key or a query."""
        return (state * self.spread(key, 0)).sum(0)

    def advance(self, state: Array, key: Array, value: Array, decay: Array, beta: Array) -> tuple[Array, Array]:
        """The state after a token, and the correction whose product with the key it gained."""
        state *= decay
        correction = beta * (value - self.read(state, key))
        return state + self.spread(key, 0) * self.spread(correction, 1), correction


def _kernel(q: Ref, k: Ref, v: Ref, g: Ref, beta: Ref, states: Ref, outputs: Ref, *, channels: int) -> None:
    tile = StateTile(states, channels)
    row, head = tile.head
    key_head = row, lax.div(head, v.shape[1] // k.shape[1])
    own = states.at[row, head, :, tile.part]
    log_decay = g[row, head]
    strength = beta[row, head]
    idle = lax.cond(
        (log_decay == 0) & (strength == 0), lambda: jnp.abs(tile.load(q.at[key_head], 0)).sum() == 0, lambda: False
    )

    @pl.when(idle)
    def _() -> None:
        outputs[row, head, tile.part] = tile.zeros(outputs.dtype)

    @pl.when(~idle)
    def _() -> None:
        token = tile.load(k.at[key_head], 0), tile.load(v.at[row, head, tile.part], 1), jnp.exp(log_decay), strength
        state, _ = tile.advance(tile.load_state(own), *token)
        outputs[row, head, tile.part] = tile.read(state, tile.load(q.at[key_head], 0)).astype(outputs.dtype)
        own[...] = state
