"""What a sequence carries from one call of the model to the next. A cache is forked or replaced, never rewound."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.arrays import round_up
from kernels_pallas.gdn import can_defer
from kernels_pallas.gdn.deferred import DeferredState, defer
from maxqwen.config.architecture import GDN, Architecture
from maxqwen.distributed.mesh import BATCH, axis_size, constrain


class AttentionCache(NamedTuple):
    keys: Float[Array, "B Hkv S D"]
    values: Float[Array, "B Hkv S D"]
    lengths: Int[Array, " B"]


class GDNCache(NamedTuple):
    conv_tail: Float[Array, "B taps_less_one C"]  # the convolution's last inputs
    state: Float[Array, "B Hv K V"]  # FP32 whatever the compute dtype: rounding it compounds with every token


class PagedAttentionCache(ABC):
    """An engine's own store, for many sequences that lie end to end in one row."""

    @abstractmethod
    def attend(self, q: Array, k: Array, v: Array, backend: str) -> tuple[Array, "PagedAttentionCache"]: ...


class PooledGDNCache(ABC):
    """As `PagedAttentionCache`, for a GDN layer."""

    @abstractmethod
    def advance(self, recur: Callable[..., tuple], inputs: tuple[Array, ...]) -> tuple[Array, "PooledGDNCache"]:
        """Runs `recur(*inputs, segment_ids, GDNCache)` with each sequence in a row of its own."""


LayerCache = AttentionCache | GDNCache
Cache = tuple[LayerCache, ...]

ATTENTION_SPECS = AttentionCache(P(BATCH, "tensor"), P(BATCH, "tensor"), P(BATCH))  # type: ignore[arg-type]
GDN_SPECS = GDNCache(P(BATCH, None, "tensor"), P(BATCH, "tensor"))  # type: ignore[arg-type]


def cache_specs(architecture: Architecture) -> Cache:
    return tuple(GDN_SPECS if kind == GDN else ATTENTION_SPECS for kind in architecture.layer_types)


def slot_length(tokens: int) -> int:
    """The capacity of a cache for decoding, in the kernels' whole blocks."""
    return round_up(tokens, 128)


def empty_cache(architecture: Architecture, rows: int, capacity: int, dtype: DTypeLike) -> Cache:
    attention, gdn = architecture.attention, architecture.gdn

    def layer(kind: str) -> LayerCache:
        if gdn and kind == GDN:
            return GDNCache(
                jnp.zeros((rows, gdn.conv_taps - 1, gdn.conv_channels), dtype),
                jnp.zeros((rows, gdn.value_heads, gdn.key_size, gdn.value_size), jnp.float32),
            )
        shape = (rows, max(attention.kv_heads, axis_size("tensor")), capacity, attention.head_size)
        return AttentionCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(rows, jnp.int32))

    cache = tuple(layer(kind) for kind in architecture.layer_types)
    return jax.tree.map(lambda array, spec: constrain(array, *spec), cache, cache_specs(architecture))


def defers(layer: LayerCache, backend: str) -> TypeGuard[GDNCache]:
    return isinstance(layer, GDNCache) and can_defer(layer.state, layer.conv_tail.dtype, backend)


def deferring(cache: Cache, backend: str) -> Any:
    """The cache for a run of decode steps, with each GDN state's writes put off where the backend can."""

    def layer(each: LayerCache) -> Any:
        if defers(each, backend):
            parts: Any = (constrain(part, *GDN_SPECS.state) for part in defer(each.state, each.conv_tail.dtype))
            return GDNCache(each.conv_tail, DeferredState(*parts))  # type: ignore[arg-type]
        return each

    return tuple(map(layer, cache))


def as_written(cache: Any) -> Cache:
    """Undoes `deferring`. Right only for the rows that took a multiple of `WRITE_EVERY` steps."""
    deferred = lambda node: isinstance(node, DeferredState)  # noqa: E731
    return jax.tree.map(lambda node: node.written if deferred(node) else node, cache, is_leaf=deferred)


def branch(cache: Cache, copies: int, room: int) -> Cache:
    """Each row `copies` times over, with capacity for `room` more tokens. Gradients flow back to the one row."""

    def widen(layer: LayerCache) -> LayerCache:
        if isinstance(layer, GDNCache):
            return layer
        keys, values = (jnp.pad(x, ((0, 0), (0, 0), (0, room), (0, 0))) for x in (layer.keys, layer.values))
        return AttentionCache(keys, values, layer.lengths)

    return jax.tree.map(lambda array: array.repeat(copies, axis=0), tuple(map(widen, cache)))


def fork(source: Cache, source_rows: Int[Array, " N"], into: Cache, rows: Int[Array, " N"]) -> Cache:
    """Copies rows of `source` over rows of `into`, which may have more capacity. Rows past its end are skipped."""

    def copy(source: Array, into: Array) -> Array:
        region = (rows, *(slice(size) for size in source.shape[1:]))
        return into.at[region].set(source[source_rows], mode="drop", unique_indices=True)

    return jax.tree.map(copy, source, into)
