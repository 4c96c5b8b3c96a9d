"""Matrix products of 8-bit operands: E4M3 values times power-of-two scales, taken from the operands themselves.

`fp8` has one scale for each vector that a product sums over, and `mxfp8` one for each 32 values of it. The backward
pass sums over other axes than the forward one, so each product quantises its own two operands.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float, Float32

from kernels_pallas.arrays import pad_to

_BLOCKS = {"fp8": None, "mxfp8": 32}
_MANTISSA_BITS = 23
_BIAS = 127
# E4M3's largest value is 1.75 × 2^8. Adding this to an FP32 mantissa carries if, and only if, it is over 1.75.
_TOP_EXPONENT = 8
_CARRY = 2**21 - 1


class Quantized(NamedTuple):
    """An array as 8-bit values, with a scale for each block of its last axis."""

    values: Float[Array, "... K"]  # padded to whole blocks
    scales: Float32[Array, "... blocks"]

    def restored(self, like: Array) -> Array:
        """The scaled values in the shape and dtype of `like`. bf16 holds every such value exactly."""
        blocks = self.values.reshape(*self.scales.shape, -1).astype(jnp.float32) * self.scales[..., None]
        return blocks.reshape(self.values.shape)[..., : like.shape[-1]].astype(like.dtype)


def quantize(x: Float[Array, "... K"], quantization: str) -> Quantized:
    """Quantises `x` along its last axis. A scale is the least power of two under which its block does not overflow."""
    if quantization not in _BLOCKS:
        raise ValueError(f"unknown quantization {quantization!r}; choose {' or '.join(_BLOCKS)}")
    *outer, size = x.shape
    block = _BLOCKS[quantization] or size
    blocks = pad_to(x, *[1] * len(outer), block).reshape(*outer, -1, block).astype(jnp.float32)
    peak = lax.bitcast_convert_type(jnp.abs(blocks).max(-1), jnp.uint32)
    exponent = jnp.maximum(((peak + _CARRY) >> _MANTISSA_BITS).astype(jnp.int32) - _TOP_EXPONENT, 1)
    scales, inverse = (
        lax.bitcast_convert_type(biased << _MANTISSA_BITS, jnp.float32) for biased in (exponent, 2 * _BIAS - exponent)
    )
    values = (blocks * inverse[..., None]).astype(jnp.float8_e4m3fn).reshape(*outer, -1)
    # Where the values are widened again, XLA would be free to skip the rounding.
    return Quantized(lax.optimization_barrier(values), scales)


@jax.jit  # Called eagerly, the constraint refuses NumPy arrays.
def row_major(x: Array) -> Array:
    """Fixes the layout of an operand that is quantised along both axes.

    Otherwise XLA keeps a transposed copy of every layer's FP32 weights.
    """
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def quantized_matmul(x: Float[Array, "M K"], weight: Float[Array, "N K"], quantization: str) -> Float[Array, "M N"]:
    """`x @ weight.T`, summed in FP32. Both gradients are quantised products too."""
    left = quantize(x, quantization)
    right = quantize(weight, quantization)
    if quantization == "mxfp8":
        left_scales, right_scales = (part.scales[None].astype(jnp.float8_e8m0fnu) for part in (left, right))
        return jax.nn.scaled_matmul(left.values[None], right.values[None], left_scales, right_scales, x.dtype)[0]
    # At the default precision, cuBLAS keeps the whole sum in the FP8 units' short accumulator.
    product = jnp.einsum("mk,nk->mn", left.values, right.values, precision="highest", preferred_element_type=x.dtype)
    return (product * left.scales * right.scales.T).astype(x.dtype)


def _forward(x: Array, weight: Array, quantization: str) -> tuple[Array, tuple[Array, Array]]:
    x = row_major(x)
    weight = row_major(weight)
    return quantized_matmul(x, weight, quantization), (x, weight)


def _backward(quantization: str, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, weight = saved
    grad = row_major(grad)
    return quantized_matmul(grad, weight.T, quantization), quantized_matmul(grad.T, x.T, quantization)


quantized_matmul.defvjp(_forward, _backward)
