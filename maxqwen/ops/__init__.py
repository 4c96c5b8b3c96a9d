"""The kernels on a mesh: each operation's `shard_map` and collectives, and the choice of its backend."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from kernels_pallas import attention, decode_attention, gdn, grouped_matmul
from maxqwen.config.architecture import Architecture


def backends(architecture: Architecture, dtype: DTypeLike, kernels: str) -> dict[str, str]:
    """The backend that each of this model's operations gets under the ambient mesh."""
    packages = {"attention": attention, "decode attention": decode_attention}
    if architecture.gdn:
        packages |= {"GDN scan": gdn, "GDN decode": gdn}
    if architecture.moe:
        packages["grouped matmul"] = grouped_matmul
    chosen = {name: package.default_backend(dtype) for name, package in packages.items()}
    return (chosen if kernels == "auto" else dict.fromkeys(chosen, kernels)) | {"log-probs": "xla"}


def einsum(formula: str, a: jax.Array, b: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
    """FP32 operands get FP32 arithmetic; by default, accelerators would round them to bf16 or TF32."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(formula, a, b, precision=precision, preferred_element_type=out_dtype)
