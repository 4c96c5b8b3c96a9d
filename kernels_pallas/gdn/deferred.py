"""A state that decoding reads at every token, but writes only at every eighth: that nearly halves its traffic."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

WRITE_EVERY = 8
_DECAYS = 32  # A copy to shared memory takes 128 bytes or more.


class DeferredState(NamedTuple):
    """The true state is `written` after S <- decay S + key correction^T for each of the first `counts` entries.

    A step does just that in registers, so it rounds no more than one that writes.
    """

    written: Float32[Array, "B Hv K V"]
    keys: Float[Array, "B Hv N K"]
    corrections: Float32[Array, "B Hv N V"]
    decays: Float32[Array, "B Hv _"]
    counts: Int[Array, "B Hv"]


def defer(state: Float32[Array, "B Hv K V"], key_dtype: DTypeLike) -> DeferredState:
    """Wraps a plain state, with no updates pending."""
    *heads, key_size, value_size = state.shape
    keys = jnp.zeros((*heads, WRITE_EVERY, key_size), key_dtype)
    corrections = jnp.zeros((*heads, WRITE_EVERY, value_size))
    decays = jnp.zeros((*heads, _DECAYS))
    return DeferredState(state, keys, corrections, decays, jnp.zeros(heads, jnp.int32))
