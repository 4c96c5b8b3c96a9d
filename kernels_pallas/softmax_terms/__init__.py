"""The head's matmul with the sums of its softmax. On Hopper, the FP32 logits never leave the registers."""

from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.backends import resolve
from kernels_pallas.softmax_terms import xla
from kernels_pallas.softmax_terms.xla import Terms
from kernels_pallas.target import current_target


def default_backend(dtype: DTypeLike) -> str:
    """What `backend="auto"` means here. There is a kernel only for Hopper."""
    return "gpu" if current_target().is_hopper and dtype == jnp.bfloat16 else "xla"


def prepare(
    hidden: Float[Array, "N H"],
    head: Float[Array, "V H"],
    targets: Int[Array, " N"],
    temperature: float,
    *,
    backend: str = "auto",
) -> tuple[Float[Array, " N"], Callable[[Float[Array, " N"]], Terms]]:
    """Each target's logit, or 0 for one outside `head`; and a function from each token's shift to its terms.

    The logits are `hidden @ head.T / temperature`, in FP32. Not differentiable.
    """
    if resolve(backend, default_backend(hidden.dtype)) != "gpu":
        return xla.prepare(hidden, head, targets, temperature)
    from kernels_pallas.softmax_terms import gpu

    return gpu.prepare(hidden, head, targets, temperature)
