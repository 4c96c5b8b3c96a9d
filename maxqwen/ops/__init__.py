"""The kernels on a mesh: each operation's `shard_map` and collectives, and the choice of its backend."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def einsum(formula: str, a: jax.Array, b: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
    """`jnp.einsum`, with FP32 arithmetic for FP32 operands. By default, accelerators round them to bf16 or TF32."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(formula, a, b, precision=precision, preferred_element_type=out_dtype)
