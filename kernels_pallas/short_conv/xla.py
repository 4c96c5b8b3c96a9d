"""The short convolution as a sum of shifted copies."""

from itertools import accumulate

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def convolve(
    x: Float[Array, "B T G W"],
    taps: Float[Array, "taps G W"],
    segment_ids: Int[Array, "B T"],
    widths: tuple[int, ...],
    tail: Float[Array, "B taps_less_one G W"] | None,
) -> tuple[Float[Array, "B T G _"], ...]:
    """Computes `short_conv` in plain XLA."""
    length = x.shape[1]
    history = len(taps) - 1
    if tail is None:
        tail = jnp.zeros((len(x), history, *x.shape[2:]), x.dtype)
    inputs = jnp.concatenate([tail, x], axis=1)
    ids = jnp.pad(segment_ids, ((0, 0), (history, 0)), mode="edge")
    total = x * taps[-1]
    for tap in range(history):
        same_segment = ids[:, tap : tap + length] == segment_ids
        total += jnp.where(same_segment[..., None, None], inputs[:, tap : tap + length], 0) * taps[tap]
    return tuple(jnp.split(jax.nn.silu(total).astype(x.dtype), list(accumulate(widths[:-1])), axis=-1))
