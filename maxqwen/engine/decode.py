"""The decode program: a loop on the device that samples a burst of tokens for each row, with or without drafts.

A token's random numbers follow from its sequence's seed and its position alone. A draft is drawn with the same ones,
and is kept only if the model then draws that very token. So drafts change how soon tokens come, and not which they are.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from kernels_pallas.gdn.pooled import WRITE_EVERY
from maxqwen.config.architecture import GDN
from maxqwen.engine.pools import GDNWindow, Pages, Pools, States, store_states, take_states
from maxqwen.engine.prefill import Rows, last_hidden, read, read_for_drafts
from maxqwen.engine.sampling import sample
from maxqwen.layers.cache import GDN_SPECS, GDNCache
from maxqwen.model import Model
from maxqwen.ops.pools import ROWS, close_after_decoding, open_for_decoding, store, take

# Tokens decoded between visits to the host, which is when stop strings are found and free slots refilled.
BURST = 4 * WRITE_EVERY


class Draws(NamedTuple):
    """How each row is sampled."""

    tokens: Int[Any, " B"]  # the next input, which is not in the cache yet
    budgets: Int[Any, " B"]  # tokens still allowed; 0 for a row of padding
    seeds: UInt32[Any, "B 2"]
    temperature: Float[Any, " B"]
    top_k: Int[Any, " B"]
    top_p: Float[Any, " B"]


class Burst(NamedTuple):
    """What one call of the decode program sampled. Only the first `counts` entries of a row are valid."""

    tokens: Int[Any, "B room"]
    logprobs: Float[Any, "B room"]
    experts: Int[Any, "B room layers k"] | None  # of the input from which each token was sampled
    counts: Int[Any, " B"]
    passes: Int[Any, " B"]  # how many calls of the model gave them


class _Loop(NamedTuple):
    active: Array
    last: Array
    pages: tuple[Pages, ...]
    states: States
    burst: Burst


def decode(
    stop_ids: tuple[int, ...], drafts: int, model: Model, pools: Pools, rows: Rows, draws: Draws, enough: Array
) -> tuple[Pools, Burst]:
    """Samples until every row has stopped, or one has `enough` tokens. That is at most `BURST`.

    Each row's cache then holds exactly its tokens but the last.
    """

    def advance(loop: _Loop) -> _Loop:
        burst = loop.burst
        here = rows._replace(starts=rows.starts + burst.counts)
        tokens, pages = _draft(model, drafts, loop, here, draws)
        result = read(model, pages, loop.states, here, tokens, loop.active * (1 + drafts))
        sampled, logprobs = sample_after(model, result.hidden, here.starts, draws)
        stops = jnp.isin(sampled, jnp.array(stop_ids, jnp.int32))
        accepted = jnp.cumprod(agree(tokens[:, 1:], sampled[:, :-1]) & ~stops[:, :-1], axis=1).sum(1, dtype=jnp.int32)
        kept = loop.active * jnp.minimum(1 + accepted, draws.budgets - burst.counts)
        counts = burst.counts + kept
        filled = jax.tree.map(
            lambda old, new: _append(old, new, burst.counts), burst[:3], (sampled, logprobs, result.experts)
        )
        recurrent = (
            tuple(window._replace(lengths=counts) for window in result.recurrent) if drafts else result.recurrent
        )
        return _Loop(
            loop.active & (counts < draws.budgets) & ~_at(stops, kept - 1),
            _at(sampled, kept - 1),
            result.pages,
            States(recurrent, last_hidden(loop.states.hidden, result.hidden, kept)),
            Burst._make([*filled, counts, burst.passes + loop.active]),
        )

    room = BURST + drafts
    states = _open_windows(model, pools.states, rows, room) if drafts else _open(model, pools.states, rows)
    first = _Loop(draws.budgets > 0, draws.tokens, pools.pages, states, _empty_burst(model, len(draws.tokens), room))
    end = jax.lax.while_loop(lambda loop: loop.active.any() & (loop.burst.counts.max() < enough), advance, first)
    closed = _close_windows(model, end.states, pools.states, rows) if drafts else _close(end.states, pools.states, rows)
    return Pools(end.pages, closed), end.burst


def agree(drafted: Int[Array, "B drafts"], sampled: Int[Array, "B drafts"]) -> Array:
    """Whether each draft is the token that the model drew in its place."""
    return drafted == sampled


def _draft(model: Model, drafts: int, loop: _Loop, rows: Rows, draws: Draws) -> tuple[Array, tuple[Pages, ...]]:
    """Each row's next input and the MTP layer's guesses at those after it."""
    tokens = [loop.last[:, None]]
    if not drafts:
        return tokens[0], loop.pages
    assert loop.states.hidden is not None
    hidden = loop.states.hidden[:, None]
    *others, own = loop.pages
    for offset in range(drafts):
        here = rows._replace(starts=rows.starts + offset)
        hidden, own = read_for_drafts(model, own, here, hidden, tokens[-1], loop.active.astype(jnp.int32))
        tokens.append(sample_after(model, hidden, here.starts, draws)[0])
    return jnp.concatenate(tokens, axis=1), (*others, own)


def sample_after(model: Model, hidden: Float[Array, "B T H"], starts: Array, draws: Draws) -> tuple[Array, Array]:
    """The token that follows each hidden state, and its log-prob."""
    batch, length, _ = hidden.shape
    seeds, *filters = (x.repeat(length, axis=0) for x in (draws.seeds, draws.temperature, draws.top_k, draws.top_p))
    positions = (starts[:, None] + jnp.arange(length)).ravel()
    keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(seeds), positions)
    tokens, logprobs = sample(model.project(hidden).reshape(batch * length, -1), keys, *filters)
    return tokens.reshape(batch, length), logprobs.reshape(batch, length)


def _empty_burst(model: Model, batch: int, room: int) -> Burst:
    moe = model.architecture.moe
    experts = jnp.zeros((batch, room, len(model.layers), moe.top_k), jnp.int16) if moe else None
    none = jnp.zeros(batch, jnp.int32)
    return Burst(jnp.zeros((batch, room), jnp.int32), jnp.zeros((batch, room)), experts, none, none)


def _append(entries: Array, new: Array, counts: Int[Array, " B"]) -> Array:
    """Writes each row's `new` entries after its first `counts`."""
    return jax.vmap(lambda row, new, count: jax.lax.dynamic_update_slice_in_dim(row, new, count, 0))(
        entries, new, counts
    )


def _at(x: Array, columns: Int[Array, " B"]) -> Array:
    return jnp.take_along_axis(x, columns.clip(0)[:, None], axis=1)[:, 0]


def _open(model: Model, pool: States, rows: Rows) -> States:
    """The rows' states for steps of one token. The large ones stay in the pool where the backend allows."""
    execution = model.execution
    layers = tuple(
        GDNCache(
            take(layer.conv_tail, rows.states, GDN_SPECS.conv_tail),  # type: ignore[arg-type]
            open_for_decoding(layer.state, rows.states, execution.dtype, execution.kernels),
        )
        for layer in pool.layers
    )
    return States(layers, None if pool.hidden is None else take(pool.hidden, rows.states, ROWS))


def _close(states: States, pool: States, rows: Rows) -> States:
    layers = tuple(
        GDNCache(
            store(whole.conv_tail, rows.states, layer.conv_tail, GDN_SPECS.conv_tail),  # type: ignore[arg-type]
            close_after_decoding(layer.state, whole.state, rows.states),
        )
        for layer, whole in zip(states.layers, pool.layers, strict=True)
    )
    if pool.hidden is None or states.hidden is None:
        return States(layers, None)
    return States(layers, store(pool.hidden, rows.states, states.hidden, ROWS))


def _open_windows(model: Model, pool: States, rows: Rows, room: int) -> States:
    """The rows' states for steps whose tokens may be rejected."""

    def window(before: GDNCache) -> Any:
        batch, heads = before.state.shape[:2]
        qkv = jnp.zeros((batch, room, before.conv_tail.shape[-1]), before.conv_tail.dtype)
        gate = jnp.zeros((batch, room, heads))
        return GDNWindow(before, (qkv, gate, gate), jnp.zeros(batch, jnp.int32))

    states = take_states(pool, rows.states)
    return states._replace(layers=tuple(map(window, states.layers)))


def _close_windows(model: Model, states: Any, pool: States, rows: Rows) -> States:
    mixers = [block.linear_attn for block in model.layers if block.kind == GDN]
    pairs = zip(states.layers, mixers, strict=True)
    layers = tuple(window.replay(mixer.recur, window.lengths)[1] for window, mixer in pairs)
    return store_states(pool, rows.states, states._replace(layers=layers))
