"""Linear layers for a few tokens, as in decoding, where the cost is that of starting kernels and reading weights.

All the matrices that read one input take one kernel. There is one only for Hopper: XLA does as well elsewhere.
"""

from collections.abc import Sequence

from jaxtyping import Array, Float

from kernels_pallas.backends import hopper_or_xla, resolve

MOST_TOKENS = 64  # With more, a block of threads would read more of the input than of its matrix.


def accepts(x: Float[Array, "N K"], weights: Sequence[Float[Array, "_ K"]], *, backend: str = "auto") -> bool:
    """Whether the backend has a kernel for these shapes."""
    if resolve(backend, hopper_or_xla(x.dtype)) != "gpu" or len(x) > MOST_TOKENS:
        return False
    from kernels_pallas.decode_linear import gpu

    return gpu.accepts(x, weights)


def decode_linear(x: Float[Array, "N K"], weights: Sequence[Float[Array, "_ K"]]) -> list[Float[Array, "N _"]]:
    """`x @ weight.T` for each weight, summed in FP32 and rounded once to the weight's dtype.

    The weights are all bf16 or all FP32, and `accepts` must hold. It has no derivative.
    """
    from kernels_pallas.decode_linear import gpu

    if weights[0].dtype == x.dtype:
        return gpu.multiply(x, weights)
    return [gpu.multiply_wide(x, weight) for weight in weights]
