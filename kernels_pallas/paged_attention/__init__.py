"""Causal attention of each sequence's new tokens over its keys and values, which lie in pages of a shared pool."""

from types import ModuleType

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas import backends
from kernels_pallas.paged_attention import xla

# A kernel copies whole tiles out of the pool, so the sizes of a head and of a page must be multiples of this.
_TILE = {"gpu": 64, "tpu": 128}
_LARGEST_GPU_HEAD = 256  # whose sums still fit in registers


def paged_attention(
    q: Float[Array, "B T Hq D"],
    keys: Float[Array, "pages Hkv S D"],
    values: Float[Array, "pages Hkv S D"],
    table: Int[Array, "B N"],
    starts: Int[Array, " B"],
    counts: Int[Array, " B"],
    *,
    backend: str = "auto",
) -> Float[Array, "B T Hq D"]:
    """Query t of row b stands at position `starts[b] + t`, and attends at scale D^-1/2 to the positions up to its own.

    Position p of row b lies at place p % S of page `table[b, p // S]`, and the queries' own keys are already there.
    Only a row's first `counts[b]` queries are live, and the others give zeros. Places that no live query sees may hold
    NaN, but every entry of `table` must name a page. Query head j reads key head j // (Hq / Hkv).

    Backends: xla, tpu and gpu (Hopper, bf16). The last two read only live pages, in place, and are interpreted on CPU.
    They need S and D to be multiples of 128 (tpu) or of 64 (gpu, with D up to 256); "auto" takes xla for other sizes.
    """
    _check_arrays(q, keys, values, table, starts, counts)
    batch, length, _, size = q.shape
    kv_heads, page_size = keys.shape[1:3]
    name = backends.resolve(backend, default_backend(q.dtype, size, page_size))
    if not _reads_in_place(name, size, page_size):
        limit = f", and heads of at most {_LARGEST_GPU_HEAD}" if name == "gpu" else ""
        raise ValueError(
            f"the {name} backend needs head and page sizes that are multiples of {_TILE[name]}{limit}; "
            f"got heads of {size} and pages of {page_size}. Use backend='auto' or 'xla'"
        )
    grouped = q.reshape(batch, length, kv_heads, -1, size)
    indices = (jnp.asarray(x, jnp.int32) for x in (table, starts, counts))
    return _backend_module(name).attend(grouped, keys, values, *indices).reshape(q.shape)


def default_backend(dtype: DTypeLike, head_size: int, page_size: int = 128, wanted: str = "auto") -> str:
    """The `wanted` backend, which by default is the target's, if it can read such pages in place. Otherwise xla."""
    name = backends.resolve(wanted, backends.default_backend(dtype))
    return name if _reads_in_place(name, head_size, page_size) else "xla"


def _reads_in_place(backend: str, head_size: int, page_size: int) -> bool:
    tile = _TILE.get(backend, 1)
    return head_size % tile == page_size % tile == 0 and (backend != "gpu" or head_size <= _LARGEST_GPU_HEAD)


def _check_arrays(q: Array, keys: Array, values: Array, table: Array, starts: Array, counts: Array) -> None:
    if (q.ndim, keys.ndim, table.ndim) != (4, 4, 2) or 0 in q.shape + keys.shape + table.shape:
        raise ValueError(
            "q must be [B, T, Hq, D], keys [pages, Hkv, S, D] and table [B, N], none empty; "
            f"got {q.shape}, {keys.shape} and {table.shape}"
        )
    batch, _, heads, size = q.shape
    if keys.shape != values.shape or keys.shape[3] != size:
        raise ValueError(f"keys {keys.shape} and values {values.shape} do not fit q {q.shape}")
    if not table.shape[:1] == starts.shape == counts.shape == (batch,):
        raise ValueError(f"table {table.shape}, starts {starts.shape} and counts {counts.shape} do not fit q {q.shape}")
    if heads % keys.shape[1]:
        raise ValueError(f"{heads} query heads are not a multiple of {keys.shape[1]} key heads")
    if not q.dtype == keys.dtype == values.dtype:
        raise ValueError(f"q, keys and values must share a dtype; got {q.dtype}, {keys.dtype} and {values.dtype}")
    if not all(jnp.issubdtype(x.dtype, jnp.integer) for x in (table, starts, counts)):
        raise ValueError(
            f"table, starts and counts must be integers; got {table.dtype}, {starts.dtype}, {counts.dtype}"
        )


def _backend_module(name: str) -> ModuleType:
    """Imports the backend on use, since each accelerator's Pallas dialect takes a while to load."""
    if name == "gpu":
        from kernels_pallas.paged_attention import gpu

        return gpu
    if name == "tpu":
        from kernels_pallas.paged_attention import tpu

        return tpu
    return xla
