"""The short convolution before the delta rule: depthwise and causal, then SiLU, then a split into q, k and v."""

from jaxtyping import Array, Float, Int

from kernels_pallas.backends import hopper_or_xla, resolve
from kernels_pallas.short_conv import xla

default_backend = hopper_or_xla


def short_conv(
    x: Float[Array, "B T G W"],
    taps: Float[Array, "taps G W"],
    segment_ids: Int[Array, "B T"],
    widths: tuple[int, ...],
    *,
    tail: Float[Array, "B taps_less_one G W"] | None = None,
    backend: str = "auto",
) -> tuple[Float[Array, "B T G _"], ...]:
    """Convolves in FP32, never across the edge of a segment, and splits the result into `widths`, which add up to W.

    `tail` holds the inputs that came before each row's first segment. Differentiable in x, taps and tail.
    """
    if resolve(backend, default_backend(x.dtype)) != "gpu":
        return xla.convolve(x, taps, segment_ids, widths, tail)
    from kernels_pallas.short_conv import gpu

    return gpu.convolve(x, taps, segment_ids, widths, tail)
