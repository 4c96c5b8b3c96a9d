"""Which backend each operation gets, for the log."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from kernels_pallas import attention, decode_attention, gdn, grouped_matmul, short_conv
from maxqwen.config.architecture import Architecture


def chosen_backends(architecture: Architecture, dtype: DTypeLike, kernels: str) -> dict[str, str]:
    """The backend that each of this model's operations gets under the ambient mesh."""
    packages = {"attention": attention, "decode attention": decode_attention}
    if architecture.gdn:
        packages |= {"convolution": short_conv, "GDN scan": gdn, "GDN decode": gdn}
    if architecture.moe:
        packages["grouped matmul"] = grouped_matmul
    chosen = {name: package.default_backend(jnp.dtype(dtype)) for name, package in packages.items()}
    return (chosen if kernels == "auto" else dict.fromkeys(chosen, kernels)) | {"log-probs": "xla"}
