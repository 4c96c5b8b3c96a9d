"""One token of the gated delta rule on the GPU: each state passes through registers once."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas.arrays import pad_to
from kernels_pallas.gdn.pooled import DeferredState
from kernels_pallas.hopper import Ref, launch, span

_CHANNELS = 64  # Of a state's value channels, a block takes this many.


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
    channels = _channels(v.shape[-1])
    state_ref = jax.new_ref(pad_to(state.astype(jnp.float32), 1, 1, 32, 32))
    output = launch(
        partial(_kernel, channels=channels),
        "gdn_step",
        jax.ShapeDtypeStruct(v.shape, v.dtype),
        blocks=v.size // channels,
        warpgroups=1,
    )(q, k, v, g.astype(jnp.float32), beta.astype(jnp.float32), state_ref)
    return output[..., :value_size], jax.freeze(state_ref)[..., :key_size, :value_size]


def pooled_step(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: DeferredState
) -> tuple[Float[Array, "B Hv V"], DeferredState]:
    """Does what `step` does, on a state whose writes are deferred. Its sizes must need no padding."""
    *arrays, counts, places = state
    refs = [jax.new_ref(array) for array in arrays]
    channels = _channels(v.shape[-1])
    output, counts = launch(
        partial(_deferred_kernel, channels=channels),
        "gdn_deferred_step",
        (jax.ShapeDtypeStruct(v.shape, v.dtype), jax.ShapeDtypeStruct(counts.shape, counts.dtype)),
        _pending_scratch(state, channels),
        blocks=v.size // channels,
        warpgroups=1,
    )(q, k, v, g.astype(jnp.float32), beta.astype(jnp.float32), *refs, counts, places)
    return output, DeferredState._make([*map(jax.freeze, refs), counts, places])


def write_pending(state: DeferredState) -> Float[Array, "states Hv K V"]:
    """The pool with every pending update in it. Only the states that have some are touched."""
    pool = jax.new_ref(state.pool)
    value_size = state.pool.shape[-1]
    channels = _channels(value_size)
    launch(
        partial(_write_kernel, channels=channels),
        "gdn_write_pending",
        (),
        _pending_scratch(state, channels),
        blocks=state.counts.size * value_size // channels,
        warpgroups=1,
    )(pool, *state[1:])
    return jax.freeze(pool)


def _channels(value_size: int) -> int:
    return _CHANNELS if value_size % _CHANNELS == 0 else 32


def _pending_scratch(state: DeferredState, channels: int) -> list[Any]:
    waiting, key_size = state.keys.shape[2:]
    return [
        plgpu.SMEM((waiting, key_size), state.keys.dtype),
        plgpu.SMEM((waiting, channels), jnp.float32),
        plgpu.SMEM(state.decays.shape[2:], jnp.float32),
        plgpu.Barrier(num_arrivals=3),
    ]


class _Tile:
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

    def load(self, vector: Ref, axis: int) -> Array:
        return plgpu.load(vector, layout=self._layout.reduce(1 - axis), optimized=False).astype(jnp.float32)

    def spread(self, vector: Array, axis: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, self._shape, (axis,)), self._layout)

    def load_state(self, own: Ref) -> Array:
        return plgpu.load(own, layout=self._layout, optimized=False)

    def fetch_pending(self, pending: Sequence[Ref], scratch: Sequence[Ref]) -> None:
        all_keys, all_corrections, all_decays = pending
        keys, corrections, decays, loaded = scratch
        plgpu.copy_gmem_to_smem(all_keys.at[self.head], keys, loaded)
        plgpu.copy_gmem_to_smem(all_corrections.at[*self.head, :, self.part], corrections, loaded)
        plgpu.copy_gmem_to_smem(all_decays.at[self.head], decays, loaded)

    def replay(self, written: Array, count: Array, scratch: Sequence[Ref]) -> Array:
        """The state after the first `count` of the updates that `fetch_pending` asked for."""
        keys, corrections, decays, loaded = scratch

        def update(index: Array, state: Array) -> Array:
            key = self.load(keys.at[index], 0)
            correction = self.load(corrections.at[index], 1)
            return state * decays[index] + self.spread(key, 0) * self.spread(correction, 1)

        plgpu.barrier_wait(loaded)
        return lax.fori_loop(0, count, update, written)


class _Block(_Tile):
    """A tile, and the token that advances it."""

    def __init__(self, token: Sequence[Ref], states: Ref, outputs: Ref, channels: int) -> None:
        super().__init__(states, channels)
        q, k, v, g, beta = token
        row, head = self.head
        key_head = lax.div(head, v.shape[1] // k.shape[1])
        self._q = q.at[row, key_head]
        self._k = k.at[row, key_head]
        self._v = v.at[row, head, self.part]
        self._output = outputs.at[row, head, self.part]
        log_decay = g[row, head]
        self._strength = beta[row, head]
        self.decay = jnp.exp(log_decay)
        self.idle = lax.cond(
            (log_decay == 0) & (self._strength == 0), lambda: jnp.abs(self.load(self._q, 0)).sum() == 0, lambda: False
        )

    def output_zeros(self) -> None:
        self._output[...] = plgpu.layout_cast(jnp.zeros(self._shape[1], self._output.dtype), self._layout.reduce(0))

    def load_token(self) -> tuple[Array, Array]:
        return self.load(self._k, 0), self.load(self._v, 1)

    def advance(self, state: Array, key: Array, value: Array) -> tuple[Array, Array]:
        """Writes the output. Returns the new state, and the correction whose product with the key it gained."""
        state *= self.decay
        correction = self._strength * (value - (state * self.spread(key, 0)).sum(0))
        state += self.spread(key, 0) * self.spread(correction, 1)
        self._output[...] = (state * self.spread(self.load(self._q, 0), 0)).sum(0).astype(self._output.dtype)
        return state, correction


def _kernel(*refs: Ref, channels: int) -> None:
    *token, states, outputs = refs
    block = _Block(token, states, outputs, channels)
    own = states.at[*block.head, :, block.part]
    pl.when(block.idle)(block.output_zeros)

    @pl.when(~block.idle)
    def _() -> None:
        own[...] = block.advance(block.load_state(own), *block.load_token())[0]


def _deferred_kernel(*refs: Ref, channels: int) -> None:
    *token, states, all_keys, all_corrections, all_decays, counts, places, outputs, new_counts = refs[:-4]
    scratch = refs[-4:]
    block = _Block(token, states, outputs, channels)
    head = block.head
    count = counts[head]
    own = states.at[places[head], head[1], :, block.part]
    full = count == all_keys.shape[2] - 1
    # The blocks of one head all write the same key, decay and count, and to places that none of them uses.
    new_counts[head] = jnp.where(block.idle, count, jnp.where(full, 0, count + 1))
    pl.when(block.idle)(block.output_zeros)

    @pl.when(~block.idle)
    def _() -> None:
        block.fetch_pending((all_keys, all_corrections, all_decays), scratch)
        written = block.load_state(own)
        key, value = block.load_token()
        state, correction = block.advance(block.replay(written, count, scratch), key, value)

        @pl.when(full)
        def _() -> None:
            own[...] = state

        @pl.when(~full)
        def _() -> None:
            all_keys[*head, count] = key.astype(all_keys.dtype)
            all_corrections[*head, count, block.part] = correction
            all_decays[*head, count] = block.decay


def _write_kernel(*refs: Ref, channels: int) -> None:
    states, *pending, counts, places = refs[:-4]
    scratch = refs[-4:]
    tile = _Tile(states, channels)
    count = counts[tile.head]
    own = states.at[places[tile.head], tile.head[1], :, tile.part]

    @pl.when(count > 0)
    def _() -> None:
        tile.fetch_pending(pending, scratch)
        own[...] = tile.replay(tile.load_state(own), count, scratch)
