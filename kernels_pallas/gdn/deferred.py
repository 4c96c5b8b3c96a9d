"""States that are read at every decode step, but written only at every eighth token, which halves their traffic.

The tokens since the last write are kept as updates S <- decay S + key correction^T. A step replays them in registers,
so it rounds no more than one that writes. A token is taken back by not counting it as accepted, which is how a rejected
draft is dropped. Tokens are numbered from the call of `defer` on, and what is kept of each lies in a ring.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from kernels_pallas.arrays import round_up
from kernels_pallas.backends import hopper_or_xla, resolve

WRITE_EVERY = 8
_DECAYS = 32  # A copy to shared memory takes 128 bytes or more.


class Progress(NamedTuple):
    """Where each row's state lies in the pool, and how far the row has come. All layers share it."""

    places: Int[Array, " B"]
    before: Int[Array, " B"]  # what `accepted` was in the last step in which the row was live
    accepted: Int[Array, " B"]


class DeferredState(NamedTuple):
    """One layer's pool of states, and what its rows have not written there."""

    pool: Float32[Array, "states Hv K V"]
    inputs: Float[Array, "B _ C"]  # the convolution's
    keys: Float[Array, "B Hv ring K"]
    corrections: Float32[Array, "B Hv ring V"]
    decays: Float32[Array, "B Hv _"]


def can_defer(key_size: int, value_size: int, dtype: DTypeLike, backend: str = "auto") -> bool:
    """Whether the backend has the kernel for heads of this size. Only Hopper has one."""
    return resolve(backend, hopper_or_xla(dtype)) == "gpu" and key_size == 128 and value_size % 64 == 0


def defer(pool: Float32[Array, "states Hv K V"], tail: Float[Array, "B history C"], tokens: int) -> DeferredState:
    """Begins a run of steps that each take that many tokens in a row. `tail` has the convolution's last inputs."""
    heads, key_size, value_size = pool.shape[1:]
    ring = round_up(WRITE_EVERY - 1 + 2 * tokens, WRITE_EVERY)
    assert ring <= _DECAYS
    return DeferredState(
        pool,
        jnp.pad(tail, ((0, 0), (0, tokens), (0, 0))),
        jnp.zeros((len(tail), heads, ring, key_size), tail.dtype),
        jnp.zeros((len(tail), heads, ring, value_size)),
        jnp.zeros((len(tail), heads, _DECAYS)),
    )


def deferred_step(
    x: Float[Array, "B T C"],
    taps: Float32[Array, "taps C"],
    g: Float32[Array, "B T Hv"],
    beta: Float32[Array, "B T Hv"],
    segment_ids: Int[Array, "B T"],
    state: DeferredState,
    progress: Progress,
) -> tuple[Float[Array, "B T Hv V"], DeferredState]:
    """The short convolution and the delta rule, with q and k normalised, on the tokens after the accepted ones.

    The channels are each key head's q, k and values. A row of padding gives zeros and changes nothing.
    """
    from kernels_pallas.gdn import deferred_gpu

    return deferred_gpu.step(x, taps, g, beta, segment_ids, state, progress)


def write_back(
    state: DeferredState, progress: Progress, tokens: int
) -> tuple[Float32[Array, "states Hv K V"], Float[Array, "B history C"]]:
    """Ends what `defer` began. Returns the pool and the convolution's tail after each row's accepted tokens."""
    from kernels_pallas.gdn import deferred_gpu

    size = state.inputs.shape[1]
    slots = (progress.accepted[:, None] + jnp.arange(size - tokens)) % size
    tail = jnp.take_along_axis(state.inputs, slots[..., None], axis=1, mode="promise_in_bounds")
    return deferred_gpu.write_pending(state, progress, tokens), tail
