"""The native engine's memory on the devices: pages of keys and values, and GDN states. Also how layers see it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from maxqwen.config.architecture import GDN
from maxqwen.data.batch import Layout
from maxqwen.distributed.mesh import axis_size
from maxqwen.layers.cache import GDN_SPECS, GDNCache
from maxqwen.model import Model
from maxqwen.ops.pools import BY_HEAD, ROWS, store, take, write_and_attend

# As the source of a copy this place gives zeros, and as its target it takes nothing.
NOWHERE = 2**30


class Pages(NamedTuple):
    """The pages of one attention layer. A page's number means the same tokens in every layer."""

    keys: Float[Array, "pages Hkv S D"]
    values: Float[Array, "pages Hkv S D"]


class States(NamedTuple):
    """What a sequence carries besides keys and values. Its size does not depend on the sequence's length."""

    layers: tuple[GDNCache, ...]  # one for each GDN layer
    hidden: Float[Array, "states H"] | None  # the last token's final hidden state, from which drafts start


class Pools(NamedTuple):
    """All that the engine has cached."""

    pages: tuple[Pages, ...]  # one for each attention layer, and with drafts a last one for the MTP layer
    states: States


class Copies(NamedTuple):
    """Places in the pools to copy from and to. All are read before any is written."""

    from_states: Int[Any, " N"]
    to_states: Int[Any, " N"]
    from_pages: Int[Any, " N"]
    to_pages: Int[Any, " N"]


class PagedKV(NamedTuple):
    """The `AttentionCache` of one layer for one call of the model. Each row is a sequence, padded on the right."""

    pages: Pages
    table: Int[Array, "B N"]  # each row's pages, in order
    starts: Int[Array, " B"]  # where each row's first token goes

    @property
    def shares_row(self) -> bool:
        """Each sequence has a row of its own."""
        return False

    def attend(self, q: Array, k: Array, v: Array, layout: Layout, backend: str) -> tuple[Array, "PagedKV"]:
        """Writes `k` and `v` to the rows' pages, and returns the attention of `q` over them."""
        counts = layout.live.sum(1, dtype=jnp.int32)
        output, *pages = write_and_attend(q, k, v, *self.pages, self.table, self.starts, counts, backend)
        return output, self._replace(pages=Pages(*pages))


def empty_pools(model: Model, states: int, pages: int, page_size: int, drafts: bool) -> Pools:
    """Pools of that many states and pages over all shards, for a model or its shapes."""
    architecture = model.architecture
    attention = architecture.attention
    dtype = model.execution.dtype
    recurrent = architecture.layer_types.count(GDN)
    shape = (pages, max(attention.kv_heads, axis_size("tensor")), page_size, attention.head_size)
    paged = len(architecture.layer_types) - recurrent + drafts
    return Pools(
        tuple(Pages(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(paged)),
        States(
            tuple(GDNCache.empty(architecture, states, dtype) for _ in range(recurrent)),
            jnp.zeros((states, architecture.hidden_size), dtype) if drafts else None,
        ),
    )


def pool_specs(pools: Pools) -> Any:
    """How each array of the pools is split over the mesh."""
    return Pools(jax.tree.map(lambda _: BY_HEAD, pools.pages), _state_specs(pools.states))


def take_states(states: States, places: Int[Array, " B"]) -> States:
    """A copy of the states at these places."""
    return jax.tree.map(lambda pool, spec: take(pool, places, spec), states, _state_specs(states))


def store_states(states: States, places: Int[Array, " B"], new: States) -> States:
    """The pool of states with new ones at these places."""
    return jax.tree.map(lambda pool, rows, spec: store(pool, places, rows, spec), states, new, _state_specs(states))


def copy(pools: Pools, copies: Copies) -> Pools:
    """Makes the copies."""

    def copy_pages(pool: Array) -> Array:
        return store(pool, copies.to_pages, take(pool, copies.from_pages, BY_HEAD), BY_HEAD)

    states = store_states(pools.states, copies.to_states, take_states(pools.states, copies.from_states))
    return Pools(jax.tree.map(copy_pages, pools.pages), states)


def _state_specs(states: States) -> Any:
    return States((GDN_SPECS,) * len(states.layers), None if states.hidden is None else ROWS)  # type: ignore[arg-type]
