"""Which backend each operation gets, for the log."""

from types import ModuleType

import jax.numpy as jnp
from jax.typing import DTypeLike

from kernels_pallas import attention, gdn, grouped_matmul, paged_attention, short_conv, softmax_terms
from kernels_pallas.target import current_target
from maxqwen.config.architecture import Architecture


def chosen_backends(architecture: Architecture, dtype: DTypeLike, kernels: str) -> dict[str, str]:
    """The backend that each of this model's operations gets under the ambient mesh."""
    packages: dict[str, ModuleType] = {}
    if architecture.gdn:
        packages |= {"convolution": short_conv, "GDN scan": gdn, "GDN decode": gdn}
    if architecture.moe:
        packages |= {"grouped matmul": grouped_matmul, "experts in decoding": grouped_matmul}
    packages["log-probs"] = softmax_terms
    chosen = {name: package.default_backend(jnp.dtype(dtype)) for name, package in packages.items()}
    chosen = chosen if kernels == "auto" else dict.fromkeys(chosen, kernels)
    head_size = architecture.attention.head_size
    packed = attention.default_backend(jnp.dtype(dtype), head_size) if kernels == "auto" else kernels
    paged = paged_attention.default_backend(jnp.dtype(dtype), head_size, wanted=kernels)
    return {"attention": packed, **chosen, "paged attention": paged}


def describe_backends(backends: dict[str, str]) -> str:
    """The log line that names each operation's backend, and says so if this GPU gets no kernels."""
    line = "Backends: " + ", ".join(f"{name}: {backend}" for name, backend in backends.items())
    target = current_target()
    if target.platform != "gpu" or target.is_hopper:
        return line
    return f"{line}. The kernels are for Hopper, so the {target.device_kind} runs slower XLA code; experts stay sparse"


def describe_quantization(quantization: str, backends: dict[str, str]) -> str:
    """Which products run in 8 bits under the ambient mesh, and which only round their operands so."""
    target = current_target()
    native = {"dense": target.is_blackwell or (target.is_hopper and quantization == "fp8")}
    if "grouped matmul" in backends:
        native["expert"] = (backends["grouped matmul"], quantization) == ("gpu", "fp8")
    ways = {True: "run on the FP8 units", False: "are emulated, with the same rounding and no gain in speed"}
    return f"{quantization} on {target.device_kind}: " + "; ".join(
        f"{kind} matmuls {ways[native[kind]]}" for kind in native
    )
