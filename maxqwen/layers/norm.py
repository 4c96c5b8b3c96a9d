"""RMS normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from maxqwen.layers.weight import declare


class RMSNorm(nnx.Module):
    """Divides by the root mean square in FP32, and scales by the weight, or by 1 + weight if `zero_centered`."""

    def __init__(self, size: int, eps: float, zero_centered: bool) -> None:
        self.weight = declare((size,), (None,), "zeros" if zero_centered else "ones")
        self.eps = eps
        self.offset = float(zero_centered)

    def __call__(self, x: Float[Array, "... size"], dtype: DTypeLike | None = None) -> Float[Array, "... size"]:
        wide = x.astype(jnp.float32)
        unit = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return (unit * (self.offset + self.weight[...])).astype(dtype or x.dtype)
