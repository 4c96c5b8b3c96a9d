"""What a sequence carries from one call of the model to the next.

Layers call the two protocols at the top. The cache below, with which training shares a prompt, has a row for each
sequence. `engine/pools.py` implements the protocols over the engine's pages, and `integrations/vllm/caches.py` over
vLLM's. A cache is never changed or rewound: each
call returns a new one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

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
    """The cache of an attention layer. Each row holds one sequence, in the first `lengths` of its S places."""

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


class GDNCache(NamedTuple):
    """The cache of a GDN layer. Each row holds one sequence."""

    conv_tail: Float[Array, "B taps_less_one C"]  # the convolution's last inputs
    state: Float[Array, "B Hv K V"]  # FP32 whatever the compute dtype: rounding it compounds with every token

    @classmethod
    def empty(cls, architecture: Architecture, rows: int, dtype: DTypeLike) -> "GDNCache":
        """The cache of that many sequences, none of which has begun."""
        gdn = architecture.gdn
        assert gdn
        tail = jnp.zeros((rows, gdn.conv_taps - 1, gdn.conv_channels), dtype)
        return cls(tail, jnp.zeros((rows, gdn.value_heads, gdn.key_size, gdn.value_size), jnp.float32))

    def advance(self, recur: Recurrence, inputs: tuple[Array, ...], layout: Layout) -> tuple[Array, "GDNCache"]:
        """Runs `recur` on `inputs` from each row's state, and returns its output with the advanced cache."""
        output, conv_tail, state = recur(*inputs, layout.segment_ids, self.conv_tail, self.state)
        return output, GDNCache(conv_tail, state)

    def with_room(self, tokens: int) -> "GDNCache":
        """The same cache, since a state's size does not depend on the length of its sequence."""
        return self


RowCache = tuple[KVCache | GDNCache, ...]

ATTENTION_SPECS = KVCache(P(BATCH, "tensor"), P(BATCH, "tensor"), P(BATCH))  # type: ignore[arg-type]
GDN_SPECS = GDNCache(P(BATCH, None, "tensor"), P(BATCH, "tensor"))  # type: ignore[arg-type]


def empty_cache(architecture: Architecture, rows: int, capacity: int, dtype: DTypeLike) -> RowCache:
    """A cache for `rows` sequences of up to `capacity` tokens, none of which has begun."""
    attention = architecture.attention

    def layer(kind: str) -> KVCache | GDNCache:
        if kind == GDN:
            return GDNCache.empty(architecture, rows, dtype)
        shape = (rows, max(attention.kv_heads, axis_size("tensor")), capacity, attention.head_size)
        return KVCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(rows, jnp.int32))

    cache = tuple(layer(kind) for kind in architecture.layer_types)
    specs = tuple(GDN_SPECS if kind == GDN else ATTENTION_SPECS for kind in architecture.layer_types)
    return jax.tree.map(lambda array, spec: constrain(array, *spec), cache, specs)


def branch(cache: RowCache, copies: int, room: int) -> RowCache:
    """Repeats each row `copies` times, with capacity for `room` more tokens. Gradients flow back to the one row."""
    return jax.tree.map(lambda array: array.repeat(copies, axis=0), tuple(layer.with_room(room) for layer in cache))
