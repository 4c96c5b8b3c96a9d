"""vLLM's caches as the layers see them. A step's tokens are one row: request after request, then padding."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int
from tpu_inference.kernels.ragged_paged_attention.v3.kernel import merge_kv, ragged_paged_attention
from tpu_inference.layers.common.attention_metadata import AttentionMetadata

from kernels_pallas.backends import default_backend, resolve
from maxqwen.data.batch import Layout
from maxqwen.distributed.mesh import per_shard
from maxqwen.layers.cache import GDNCache, Recurrence
from maxqwen.ops import einsum

_HEADS = P(None, "tensor")
_PAGES = P(None, None, "tensor")
_QUERY_BLOCK = 64


class Step(NamedTuple):
    """A step's metadata, cut to the active requests: those in the padding have no tokens, whatever vLLM left there."""

    starts: Int[Array, " requests_and_one"]
    lengths: Int[Array, " requests"]  # of each sequence, with this step's tokens
    distribution: Int[Array, " 3"]  # requests of one token (twice), and all active ones
    owners: Int[Array, " T"]  # each token's request
    positions: Int[Array, " T"]
    live: Bool[Array, " T"]


def read_step(metadata: AttentionMetadata) -> Step:
    """Reads from vLLM's metadata which request and position each of the step's tokens has."""
    count = metadata.request_distribution[2]
    tokens = jnp.arange(len(metadata.input_positions))
    starts = metadata.query_start_loc[jnp.minimum(jnp.arange(len(metadata.query_start_loc)), count)]
    lengths = jnp.where(jnp.arange(len(metadata.seq_lens)) < count, metadata.seq_lens, 0)
    live = tokens < starts[-1]
    owners = jnp.where(live, (tokens[:, None] >= starts[1:]).sum(1), 0)
    positions = jnp.where(live, metadata.input_positions, 0)
    return Step(starts, lengths, metadata.request_distribution, owners, positions, live)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pages:
    """The `AttentionCache` of one layer, in vLLM's pages."""

    arrays: Float[Array, "pages page_size rows packing D"]  # along rows × packing, each head's key and then its value
    table: Int[Array, " requests_by_pages"]
    step: Step

    @property
    def shares_row(self) -> bool:
        """All of a step's requests lie in one row."""
        return True

    def attend(self, q: Array, k: Array, v: Array, layout: Layout, backend: str) -> tuple[Array, "Pages"]:
        """Writes `k` and `v` to their pages and attends. `step` says where requests lie, so `layout` is unused."""
        local = _attend_with_kernel if resolve(backend, default_backend(q.dtype)) == "tpu" else _attend_with_xla
        sharded = per_shard(local, (_HEADS, _HEADS, _HEADS, _PAGES, P(), P()), (_HEADS, _PAGES))
        output, pages = sharded(q[0], k[0], v[0], self.arrays, self.table, self.step)
        return output[None], replace(self, arrays=pages)


def _attend_with_kernel(q: Array, k: Array, v: Array, pages: Array, table: Array, step: Step) -> tuple[Array, Array]:
    scale = q.shape[-1] ** -0.5
    return ragged_paged_attention(q, k, v, pages, step.lengths, table, step.starts, step.distribution, sm_scale=scale)


def _attend_with_xla(q: Array, k: Array, v: Array, pages: Array, table: Array, step: Step) -> tuple[Array, Array]:
    _, heads, size = k.shape
    page_size = pages.shape[1]
    table = table.reshape(len(step.lengths), -1)
    written = jnp.where(step.live, table[step.owners, step.positions // page_size], len(pages))
    pages = pages.at[written, step.positions % page_size].set(merge_kv(k, v), mode="drop")
    unpadded = pages.reshape(*pages.shape[:2], -1, pages.shape[-1])[:, :, : 2 * heads, :size]

    def attend_one(token: tuple[Array, Array, Array]) -> Array:
        query, own_pages, position = token
        held = unpadded[own_pages].reshape(-1, heads, 2, size)
        visible = jnp.arange(len(held)) <= position
        scores = einsum("hgd,shd->hgs", query.reshape(heads, -1, size), held[:, :, 0], jnp.float32) * size**-0.5
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(q.dtype)
        # The rest of a page still holds what its last owner wrote.
        return einsum("hgs,shd->hgd", weights, jnp.where(visible[:, None, None], held[:, :, 1], 0)).reshape(-1, size)

    return jax.lax.map(attend_one, (q, table[step.owners], step.positions), batch_size=_QUERY_BLOCK), pages


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Slots:
    """The `RecurrentCache` of one layer, in the pool of slots that vLLM assigns to requests."""

    arrays: tuple[Array, ...]  # the parts of a `GDNCache`, with a row for each slot
    slots: Int[Array, " requests"]
    step: Step
    chunk: int = field(metadata={"static": True})

    def advance(self, recur: Recurrence, inputs: tuple[Array, ...], layout: Layout) -> tuple[Array, "Slots"]:
        """Runs `recur` on the decoding requests together, and then on each chunk of a prompt."""
        step = self.step
        # A sequence's first token goes with the prompts, where its slot is cleared.
        decoding = step.live & (jnp.diff(step.starts)[step.owners] == 1) & (step.positions > 0)
        output, pool = self._decode(recur, inputs, decoding)
        output, pool = self._prefill(recur, inputs, step.live & ~decoding, output, pool)
        return output, replace(self, arrays=tuple(pool))

    def _decode(self, recur: Recurrence, inputs: tuple[Array, ...], mine: Array) -> tuple[Array, GDNCache]:
        """Tokens go to their slots' rows and not the reverse, so that the states are updated where they lie."""
        pool = GDNCache(*self.arrays)
        slots = self.slots[self.step.owners]
        matches = mine & (slots == jnp.arange(len(pool.state))[:, None])
        rows = (x[0, matches.argmax(1), None] for x in inputs)
        output, *advanced = recur(*rows, matches.any(1, keepdims=True).astype(jnp.int32), *pool)
        return jnp.where(mine[:, None, None], output[slots, 0], 0)[None], GDNCache(*advanced)

    def _prefill(
        self, recur: Recurrence, inputs: tuple[Array, ...], mine: Array, output: Array, pool: GDNCache
    ) -> tuple[Array, GDNCache]:
        """One chunk of one prompt at a time, since the scan takes one state in and gives one out for each row."""
        step = self.step
        length = len(mine)
        chunk = min(self.chunk, length)
        opens = mine & ((jnp.arange(length) - step.starts[step.owners]) % chunk == 0)
        [firsts] = jnp.nonzero(opens, size=length)

        def read_chunk(index: Array, carry: tuple[Array, GDNCache]) -> tuple[Array, GDNCache]:
            output, pool = carry
            first = firsts[index]
            owner = step.owners[first]
            tokens = first + jnp.arange(chunk)
            own = tokens < step.starts[owner + 1]
            slot = self.slots[owner]
            row = jax.tree.map(lambda x: jnp.where(step.positions[first] > 0, x[slot], 0)[None], pool)
            read, *row = recur(*(x.at[:, tokens].get(mode="clip") for x in inputs), own[None].astype(jnp.int32), *row)
            pool = jax.tree.map(partial(jax.lax.dynamic_update_index_in_dim, index=slot, axis=0), pool, GDNCache(*row))
            return output.at[:, jnp.where(own, tokens, length)].set(read, mode="drop"), pool

        return jax.lax.fori_loop(0, opens.sum(), read_chunk, (output, pool))
