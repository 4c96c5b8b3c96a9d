"""The states of a batch while it decodes a token at a time. On TPU they stay in their pool, and are updated there."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int

from kernels_pallas.backends import default_backend, resolve


class PooledState(NamedTuple):
    """A pool of states, and each row's place in it: once for each head, to be split over a mesh as the heads are."""

    pool: Float32[Array, "states Hv K V"]
    places: Int[Array, "B Hv"]


def steps_in_pool(dtype: DTypeLike, backend: str = "auto") -> bool:
    """Whether the backend's `gated_delta_step` updates states where they lie in a pool, and not a copy."""
    return resolve(backend, default_backend(dtype)) == "tpu"


def open_states(
    pool: Float32[Array, "states Hv K V"], places: Int[Array, " B"], dtype: DTypeLike, backend: str = "auto"
) -> Array | PooledState:
    """The states at these places of a pool, for a run of `gated_delta_step` on inputs of `dtype`.

    Rows may share a place only if none of them ever changes its state.
    """
    if not steps_in_pool(dtype, backend):
        return pool[places]
    return PooledState(pool, jnp.broadcast_to(places[:, None], (len(places), pool.shape[1])))


def close_states(
    state: Array | PooledState, pool: Float32[Array, "states Hv K V"], places: Int[Array, " B"]
) -> Float32[Array, "states Hv K V"]:
    """Ends what `open_states(pool, places)` began, and returns the pool with each row's state in it."""
    return state.pool if isinstance(state, PooledState) else pool.at[places].set(state)
