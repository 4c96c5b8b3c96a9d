"""The choice between an operation's xla, tpu and gpu backends."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from kernels_pallas.target import current_target

_BACKENDS = ("xla", "tpu", "gpu")


def default_backend(dtype: DTypeLike) -> str:
    """What `backend="auto"` means for an operation whose TPU kernel takes any dtype and whose Hopper kernel bf16."""
    return "tpu" if current_target().platform == "tpu" else hopper_or_xla(dtype)


def hopper_or_xla(dtype: DTypeLike) -> str:
    """What `backend="auto"` means for an operation that has a bf16 Hopper kernel and no TPU kernel."""
    return "gpu" if current_target().is_hopper and jnp.dtype(dtype) == jnp.bfloat16 else "xla"


def resolve(backend: str, default: str) -> str:
    """The backend's name, with `default` in place of "auto". An unknown name raises ValueError."""
    name = default if backend == "auto" else backend
    if name not in _BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose auto, {', '.join(_BACKENDS)}")
    return name
