"""The head's matmul with the sums of its softmax. On Hopper, the FP32 logits never leave the registers."""

from collections.abc import Callable

from jaxtyping import Array, Float, Int

from kernels_pallas.backends import hopper_or_xla, resolve
from kernels_pallas.softmax_terms import xla
from kernels_pallas.softmax_terms.xla import Terms

default_backend = hopper_or_xla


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
