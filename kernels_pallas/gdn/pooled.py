"""The states of a batch while it decodes. They stay in their pool, where the kernels update them in place.

`places` has each row's place in the pool, once for each head so that it is split over a mesh as the heads are.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

WRITE_EVERY = 8
_DECAYS = 32  # A copy to shared memory takes 128 bytes or more.


class PooledState(NamedTuple):
    """States that are written at every token."""

    pool: Float32[Array, "states Hv K V"]
    places: Int[Array, "B Hv"]


class DeferredState(NamedTuple):
    """States that are read at every token, but written only at every eighth, which nearly halves their traffic.

    The true state is the pool's after S <- decay S + key correction^T for each of the first `counts` entries.
    A step does just that in registers, so it rounds no more than one that writes.
    """

    pool: Float32[Array, "states Hv K V"]
    keys: Float[Array, "B Hv N K"]
    corrections: Float32[Array, "B Hv N V"]
    decays: Float32[Array, "B Hv _"]
    counts: Int[Array, "B Hv"]
    places: Int[Array, "B Hv"]


def defer(state: PooledState, key_dtype: DTypeLike) -> DeferredState:
    """The same states, with no updates pending."""
    heads = state.places.shape
    key_size, value_size = state.pool.shape[2:]
    keys = jnp.zeros((*heads, WRITE_EVERY, key_size), key_dtype)
    corrections = jnp.zeros((*heads, WRITE_EVERY, value_size))
    decays = jnp.zeros((*heads, _DECAYS))
    return DeferredState(state.pool, keys, corrections, decays, jnp.zeros(heads, jnp.int32), state.places)
