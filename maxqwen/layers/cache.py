"""What a sequence carries from one call of the model to the next.

Layers call the two protocols at the top. The native cache below implements them with a row for each sequence, and
`integrations/vllm/caches.py` implements them over vLLM's pages and slots. A cache is never changed or rewound: each
call returns a new one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.arrays import round_up
from kernels_pallas.gdn import can_defer
from kernels_pallas.gdn.deferred import DeferredState, defer
from maxqwen.config.architecture import GDN, Architecture
from maxqwen.data.batch import Layout
from maxqwen.distributed.mesh import BATCH, axis_size, constrain
from maxqwen.ops.attention import append_and_attend

# `recur(qkv, g, beta, segment_ids, conv_tail, state) -> (output, conv_tail, state)`, with a sequence in each row.
Recurrence = Callable[..., tuple[Array, Any, Any]]


class AttentionCache(Protocol):
    """The keys and values of earlier tokens, as an attention layer uses them."""

    @property
    def shares_row(self) -> bool:
        """Whether all sequences lie end to end in one row, so that even a decode step has a long row."""

    def attend(self, q: Array, k: Array, v: Array, layout: Layout, backend: str) -> tuple[Array, Self]:
        """Adds `k` and `v`, and returns the attention of `q` over its whole sequence with the advanced cache."""


class RecurrentCache(Protocol):
    """The state after earlier tokens, as a GDN layer uses it."""

    def advance(self, recur: Recurrence, inputs: tuple[Array, ...], layout: Layout) -> tuple[Array, Self]:
        """Runs `recur` on `inputs` from each sequence's state, and returns its output with the advanced cache."""


LayerCache = AttentionCache | RecurrentCache
Cache = tuple[LayerCache, ...]  # one for each layer


class KVCache(NamedTuple):
    """The native cache of an attention layer. Each row holds one sequence, in the first `lengths` of its S places."""

    keys: Float[Array, "B Hkv S D"]
    values: Float[Array, "B Hkv S D"]
    lengths: Int[Array, " B"]

    @property
    def shares_row(self) -> bool:
        """Each sequence has a row of its own."""
        return False

    def attend(self, q: Array, k: Array, v: Array, layout: Layout, backend: str) -> tuple[Array, "KVCache"]:
        """Adds `k` and `v`, and returns the attention of `q` over its whole sequence with the advanced cache."""
        output, *arrays = append_and_attend(q, k, v, layout.segment_ids, *self, layout.max_segments, backend)
        return output, KVCache(*arrays)

    def with_room(self, tokens: int) -> "KVCache":
        """The same cache with capacity for `tokens` more."""
        keys, values = (jnp.pad(x, ((0, 0), (0, 0), (0, tokens), (0, 0))) for x in (self.keys, self.values))
        return KVCache(keys, values, self.lengths)

    def can_defer(self, backend: str) -> bool:
        """Keys and values are always written at once."""
        return False


class GDNCache(NamedTuple):
    """The native cache of a GDN layer. Each row holds one sequence."""

    conv_tail: Float[Array, "B taps_less_one C"]  # the convolution's last inputs
    state: Float[Array, "B Hv K V"]  # FP32 whatever the compute dtype: rounding it compounds with every token

    def advance(self, recur: Recurrence, inputs: tuple[Array, ...], layout: Layout) -> tuple[Array, "GDNCache"]:
        """Runs `recur` on `inputs` from each row's state, and returns its output with the advanced cache."""
        output, conv_tail, state = recur(*inputs, layout.segment_ids, self.conv_tail, self.state)
        return output, GDNCache(conv_tail, state)

    def with_room(self, tokens: int) -> "GDNCache":
        """The same cache, since a state's size does not depend on the length of its sequence."""
        return self

    def can_defer(self, backend: str) -> bool:
        """Whether the backend's decode kernel can write the state only once in several steps."""
        return can_defer(self.state, self.conv_tail.dtype, backend)


NativeCache = tuple[KVCache | GDNCache, ...]

ATTENTION_SPECS = KVCache(P(BATCH, "tensor"), P(BATCH, "tensor"), P(BATCH))  # type: ignore[arg-type]
GDN_SPECS = GDNCache(P(BATCH, None, "tensor"), P(BATCH, "tensor"))  # type: ignore[arg-type]


def cache_specs(architecture: Architecture) -> NativeCache:
    """How each array of the native cache is split over the mesh."""
    return tuple(GDN_SPECS if kind == GDN else ATTENTION_SPECS for kind in architecture.layer_types)


def slot_length(tokens: int) -> int:
    """The capacity that a cache needs to decode this many tokens, in the kernels' whole blocks."""
    return round_up(tokens, 128)


def empty_cache(architecture: Architecture, rows: int, capacity: int, dtype: DTypeLike) -> NativeCache:
    """A native cache for `rows` sequences of up to `capacity` tokens, none of which has begun."""
    attention = architecture.attention
    gdn = architecture.gdn

    def layer(kind: str) -> KVCache | GDNCache:
        if gdn and kind == GDN:
            return GDNCache(
                jnp.zeros((rows, gdn.conv_taps - 1, gdn.conv_channels), dtype),
                jnp.zeros((rows, gdn.value_heads, gdn.key_size, gdn.value_size), jnp.float32),
            )
        shape = (rows, max(attention.kv_heads, axis_size("tensor")), capacity, attention.head_size)
        return KVCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(rows, jnp.int32))

    cache = tuple(layer(kind) for kind in architecture.layer_types)
    return jax.tree.map(lambda array, spec: constrain(array, *spec), cache, cache_specs(architecture))


def deferring(cache: NativeCache, backend: str) -> NativeCache:
    """The cache for a run of decode steps, with each GDN state's writes deferred where the backend can."""

    def deferred(layer: Any) -> GDNCache:
        parts = (constrain(part, *GDN_SPECS.state) for part in defer(layer.state, layer.conv_tail.dtype))
        return layer._replace(state=DeferredState(*parts))

    return tuple(deferred(layer) if layer.can_defer(backend) else layer for layer in cache)


def as_written(cache: NativeCache) -> NativeCache:
    """Undoes `deferring`. The result is right only for the rows that took a multiple of `WRITE_EVERY` steps."""

    def is_deferred(node: Any) -> bool:
        return isinstance(node, DeferredState)

    return jax.tree.map(lambda node: node.written if is_deferred(node) else node, cache, is_leaf=is_deferred)


def branch(cache: NativeCache, copies: int, room: int) -> NativeCache:
    """Repeats each row `copies` times, with capacity for `room` more tokens. Gradients flow back to the one row."""
    return jax.tree.map(lambda array: array.repeat(copies, axis=0), tuple(layer.with_room(room) for layer in cache))


def fork(source: NativeCache, source_rows: Int[Array, " N"], into: NativeCache, rows: Int[Array, " N"]) -> NativeCache:
    """Copies rows of `source` over rows of `into`, which may have more capacity. Rows past its end are skipped."""

    def copy(source: Array, into: Array) -> Array:
        region = (rows, *(slice(size) for size in source.shape[1:]))
        return into.at[region].set(source[source_rows], mode="drop", unique_indices=True)

    return jax.tree.map(copy, source, into)
