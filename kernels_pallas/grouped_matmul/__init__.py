"""A matrix product in which each run of rows has its own right-hand side.

A backend supplies two products, and the derivative is built from them here:
`multiply(lhs, rhs, edges, transpose_rhs=...)` and `rhs_gradient(lhs, grad, edges)`.
Group g is rows edges[g] to edges[g + 1].
"""

from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.backends import default_backend, resolve
from kernels_pallas.fp8 import quantize, row_major
from kernels_pallas.grouped_matmul import xla
from kernels_pallas.grouped_matmul.tiles import running_edges


def grouped_matmul(
    lhs: Float[Array, "M K"],
    rhs: Float[Array, "G K N"],
    group_sizes: Int[Array, " G"],
    *,
    backend: str = "auto",
    quantization: str | None = None,
) -> Float[Array, "M N"]:
    """Multiplies the first `group_sizes[0]` rows by `rhs[0]`, the next by `rhs[1]`, and so on, summing in FP32.

    Rows past the last group are never multiplied: they may hold NaN, come out zero and get a zero gradient.
    Differentiable in lhs and rhs. Backends: xla, tpu and gpu (Hopper, bf16); the last two are interpreted on CPU.
    `quantization` rounds the operands of this product and of lhs's gradient as `kernels_pallas.fp8` does. Only the gpu
    backend with `fp8` multiplies them in 8 bits.
    """
    if lhs.ndim != 2 or rhs.ndim != 3 or lhs.shape[1] != rhs.shape[1] or 0 in lhs.shape + rhs.shape:
        raise ValueError(f"lhs must be [M, K] and rhs [G, K, N], none empty; got {lhs.shape} and {rhs.shape}")
    if group_sizes.shape != rhs.shape[:1] or not jnp.issubdtype(group_sizes.dtype, jnp.integer):
        raise ValueError(f"group_sizes must be {len(rhs)} integers; got {group_sizes.dtype} {group_sizes.shape}")
    if lhs.dtype != rhs.dtype:
        raise ValueError(f"lhs is {lhs.dtype} but rhs is {rhs.dtype}")
    name = resolve(backend, default_backend(lhs.dtype))
    # Sizes are traced and cannot be checked; cut at the last row, they cannot send a kernel out of bounds.
    edges = jnp.minimum(running_edges(jnp.clip(group_sizes.astype(jnp.int32), 0, len(lhs))), len(lhs))
    return _product(name, quantization, lhs, rhs, edges)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(backend: str, quantization: str | None, lhs: Array, rhs: Array, edges: Array) -> Array:
    return _multiply(backend, quantization, lhs, rhs, edges, transpose_rhs=False)


def _forward(backend: str, quantization: str | None, *operands: Array) -> tuple[Array, tuple[Array, ...]]:
    return _product(backend, quantization, *operands), operands


def _backward(
    backend: str, quantization: str | None, saved: tuple[Array, ...], grad: Array
) -> tuple[Array, Array, None]:
    lhs, rhs, edges = saved
    lhs_grad = _multiply(backend, quantization, grad, rhs, edges, transpose_rhs=True)
    return lhs_grad, _backend_module(backend).rhs_gradient(lhs, grad, edges), None


_product.defvjp(_forward, _backward)


def _multiply(
    backend: str, quantization: str | None, lhs: Array, rhs: Array, edges: Array, *, transpose_rhs: bool
) -> Array:
    multiply = partial(_backend_module(backend).multiply, edges=edges)
    if quantization is None:
        return multiply(lhs, rhs, transpose_rhs=transpose_rhs)
    rhs = row_major(rhs) if transpose_rhs else row_major(rhs).swapaxes(1, 2)
    left = quantize(lhs, quantization)
    right = quantize(rhs, quantization)
    if (backend, quantization, lhs.dtype) != ("gpu", "fp8", jnp.bfloat16):
        return multiply(left.restored(lhs), right.restored(rhs), transpose_rhs=True)
    product = multiply(left.values, right.values, transpose_rhs=True)
    groups = jnp.searchsorted(edges[1:], jnp.arange(len(lhs)), side="right", method="compare_all")
    return (product * left.scales * right.scales[..., 0].at[groups].get(mode="clip")).astype(lhs.dtype)


def _backend_module(name: str) -> ModuleType:
    """Imports the backend on use, since each accelerator's Pallas dialect takes a while to load."""
    if name == "gpu":
        from kernels_pallas.grouped_matmul import gpu

        return gpu
    if name == "tpu":
        from kernels_pallas.grouped_matmul import tpu

        return tpu
    return xla
