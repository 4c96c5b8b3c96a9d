"""Padding and precision, as every backend needs them."""

import jax.numpy as jnp
from jax.lax import Precision
from jaxtyping import Array


def round_up(size: int, multiple: int) -> int:
    """The smallest multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple


def pad_to(x: Array, *multiples: int) -> Array:
    """Appends zeros until each axis is a multiple of its entry in `multiples`. Free where it already is."""
    widths = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)]
    return jnp.pad(x, widths) if any(after for _, after in widths) else x


def full_precision(x: Array) -> Precision:
    """The precision at which a matrix product rounds none of x's bits away."""
    return Precision.DEFAULT if x.dtype == jnp.bfloat16 else Precision.HIGHEST
