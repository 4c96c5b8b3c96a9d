"""Attention of one new token a sequence over that sequence's cached keys and values."""

from types import ModuleType

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.backends import default_backend, resolve
from kernels_pallas.decode_attention import xla


def decode_attention(
    q: Float[Array, "B Hq D"],
    keys: Float[Array, "B Hkv S D"],
    values: Float[Array, "B Hkv S D"],
    lengths: Int[Array, " B"],
    *,
    backend: str = "auto",
) -> Float[Array, "B Hq D"]:
    """Attends, at scale D^-1/2, to the first `lengths[b]` positions. The rest may hold NaN; length 0 gives zeros.

    Query head j reads key head j // (Hq / Hkv). Backends: xla, tpu and gpu (Hopper, bf16). The last two read only
    the live part of the cache, and are interpreted on CPU. The gpu backend reads the cache in place if D is a
    multiple of 64 and S is a multiple of 8 from 64 up; it pads a copy of any other.
    """
    if q.ndim != 3 or keys.ndim != 4 or 0 in q.shape + keys.shape:
        raise ValueError(f"q must be [B, Hq, D] and keys [B, Hkv, S, D], none empty; got {q.shape} and {keys.shape}")
    batch, heads, size = q.shape
    kv_heads, capacity = keys.shape[1:3]
    cache_shape = (batch, kv_heads, capacity, size)
    if (keys.shape, values.shape, lengths.shape) != (cache_shape, cache_shape, (batch,)):
        raise ValueError(f"keys {keys.shape}, values {values.shape} and lengths {lengths.shape} do not fit q {q.shape}")
    if heads % kv_heads:
        raise ValueError(f"{heads} query heads are not a multiple of {kv_heads} key heads")
    if not q.dtype == keys.dtype == values.dtype:
        raise ValueError(f"q, keys and values must share a dtype; got {q.dtype}, {keys.dtype} and {values.dtype}")
    name = resolve(backend, default_backend(q.dtype))
    grouped = q.reshape(batch, kv_heads, -1, size)
    lengths = jnp.clip(lengths, 0, capacity).astype(jnp.int32)
    return _backend_module(name).attend(grouped, keys, values, lengths).reshape(q.shape)


def _backend_module(name: str) -> ModuleType:
    """Imports the backend on use, since each accelerator's Pallas dialect takes a while to load."""
    if name == "gpu":
        from kernels_pallas.decode_attention import gpu

        return gpu
    if name == "tpu":
        from kernels_pallas.decode_attention import tpu

        return tpu
    return xla
