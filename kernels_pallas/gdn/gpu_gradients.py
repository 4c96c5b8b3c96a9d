"""The gradients of q, k, g and beta, for all chunks at once, from the states that the two sweeps left behind.

A block takes one key head of one chunk at a time and sums over its value heads. One warpgroup follows the queries'
reads of the state, one follows the keys' reads and writes, and a third moves the data.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas.gdn import gpu_tiles as t
from kernels_pallas.gdn.gpu_tiles import CHUNK, HEAD, Factor, Ref
from kernels_pallas.hopper import core_count

_SMALL_BETA = 2.0**-7


class Operands(NamedTuple):
    """What differs between value heads, laid out as the sweeps lay it out."""

    states: Ref
    d_states: Ref
    errors: Ref
    d_output: Ref
    d_v: Ref
    table: Ref


class _Sum(IntEnum):
    """Each token's shares in the loss, from which the gates' gradients follow. Writes are taken without their beta."""

    QUERY_READS = 0  # Of everything written before this token.
    KEY_READS = 1
    READ_BY_QUERIES = 2  # This token's write, as the chunk's later tokens read it.
    READ_BY_KEYS = 3
    READ_BY_ITSELF = 4
    READ_AFTER_CHUNK = 5
    ERROR = 6  # E . dv, which is beta times beta's gradient.
    PASSES_THROUGH = 7  # Summed: the incoming state, as later chunks read it.


class _Shared(NamedTuple):
    qk: Ref  # [slot, q or k]; their gradients leave from the same tiles.
    head: Operands
    d_query_pairs: Ref
    d_key_pairs: Ref
    reduction: Ref
    qk_loaded: Ref
    qk_finished: Ref
    head_loaded: Ref
    head_released: Ref
    pairs_ready: Ref
    both: Ref


def input_gradients(
    q: Float[Array, "tokens Hk*128"], k: Float[Array, "tokens Hk*128"], operands: Operands, query_scale: float | None
) -> tuple[Array, Array, Float[Array, "chunks Hv 64"], Float[Array, "chunks Hv 64"]]:
    chunks, tables = len(q) // CHUNK, operands.table
    like_q = jax.ShapeDtypeStruct(q.shape, q.dtype)
    scratch = _Shared(
        qk=t.tiles(2, 2, CHUNK, HEAD),
        head=Operands(
            states=t.tiles(1, HEAD, HEAD),
            d_states=t.tiles(1, HEAD, HEAD),
            errors=t.tiles(1, HEAD, CHUNK),
            d_output=t.tiles(1, CHUNK, HEAD),
            d_v=t.tiles(1, CHUNK, HEAD),
            table=plgpu.SMEM((2, len(Factor), CHUNK), jnp.float32),
        ),
        d_query_pairs=t.tiles(2, CHUNK, CHUNK),
        d_key_pairs=t.tiles(1, CHUNK, CHUNK),
        reduction=plgpu.SMEM((2, 2048), jnp.float32),
        qk_loaded=plgpu.Barrier(num_arrivals=2, num_barriers=2),
        qk_finished=plgpu.Barrier(num_arrivals=2, num_barriers=2),
        head_loaded=plgpu.Barrier(num_arrivals=len(operands)),
        head_released=plgpu.Barrier(num_arrivals=2),
        pairs_ready=plgpu.Barrier(num_barriers=2),
        both=plgpu.Barrier(num_arrivals=2),
    )
    blocks = min(core_count(), chunks * q.shape[1] // HEAD)
    (d_q, d_k), sums = t.launch(
        partial(_kernel, blocks=blocks, query_scale=query_scale),
        "gdn_gradients",
        ((like_q, like_q), jax.ShapeDtypeStruct((len(tables), len(_Sum), CHUNK), jnp.float32)),
        [scratch],
        blocks=blocks,
        warpgroups=3,
    )((q, k), operands)
    d_g, d_beta = _gate_gradients(sums, tables[:, Factor.BETA])
    return d_q, d_k, d_g.reshape(chunks, -1, CHUNK), d_beta.reshape(chunks, -1, CHUNK)


def _gate_gradients(sums: Array, beta: Array) -> tuple[Array, Array]:
    """A token's decay scales whatever is written before it and read at or after it."""
    share = {name: sums[:, name] for name in _Sum}
    read_in_chunk = share[_Sum.READ_BY_QUERIES] + share[_Sum.READ_BY_KEYS]
    reads = share[_Sum.QUERY_READS] + share[_Sum.KEY_READS] - beta * read_in_chunk
    at_or_after = jnp.tril(jnp.ones((CHUNK, CHUNK)))
    d_g = jnp.dot(
        jnp.concatenate([reads, beta * share[_Sum.READ_AFTER_CHUNK], share[_Sum.PASSES_THROUGH]], 1),
        jnp.concatenate([at_or_after, 1 - at_or_after, jnp.ones_like(at_or_after)]),
        precision="highest",
    )
    # The sum of the write's shares cancels badly when keys repeat; the quotient does not, but fails as beta nears 0.
    small = jnp.abs(beta) < _SMALL_BETA
    summed = read_in_chunk + share[_Sum.READ_BY_ITSELF] + share[_Sum.READ_AFTER_CHUNK]
    return d_g, jnp.where(small, summed, share[_Sum.ERROR] / jnp.where(small, 1, beta))


class _Step(NamedTuple):
    """One value head of one chunk, as a warpgroup sees it."""

    q: Ref
    k: Ref
    head: Operands
    sums: Ref
    release: Callable[[], None]
    d_query_pairs: Ref
    d_key_pairs: Ref
    pairs_ready: Ref
    reduction: Ref

    def factor(self, name: Factor) -> Array:
        return t.load_rows(self.head.table.at[name])

    def report(self, sums: dict[_Sum, Array]) -> None:
        for name, value in sums.items():
            self.sums[name] = value


def _follow_queries(d_q: Array, step: _Step) -> Array:
    head = step.head
    through = sum(t.pin(_dot_tiles(head.states, head.d_states, quarter)) for quarter in range(4))
    read = step.factor(Factor.READ_Q)
    d_q, state_share = _add_state_term(d_q, head.d_output, head.states, read, step.q)
    d_scores = t.finish(t.start_product(head.d_output, head.errors))
    step.release()

    d_pairs, shares = _pair_terms(step, step.q, d_scores, step.factor(Factor.Q_SCALE), with_diagonal=True)
    high, low = t.split(d_pairs)
    step.d_query_pairs[...] = high
    plgpu.commit_smem()
    plgpu.barrier_arrive(step.pairs_ready)
    d_q = t.start_product(low, step.k, t.start_product(high, step.k, t.accumulator(d_q)))
    own_share, shares = t.select(t.diagonal(), shares).sum(1), t.select(t.earlier(), shares)
    step.report(
        {
            _Sum.QUERY_READS: read * state_share + (shares * t.per_column(head.table.at[Factor.BETA])).sum(1),
            _Sum.READ_BY_QUERIES: _sum_columns(shares, step.reduction),
            _Sum.READ_BY_ITSELF: own_share,
            _Sum.PASSES_THROUGH: through * head.table[Factor.KEEP, CHUNK - 1],
        }
    )
    return t.finish(d_q)


def _follow_keys(d_k: Array, step: _Step) -> Array:
    head = step.head
    read, tail = -step.factor(Factor.READ_K), step.factor(Factor.TAIL)
    d_k, later_share = _add_state_term(d_k, head.errors.T, head.d_states, step.factor(Factor.WRITE), step.k)
    d_k, state_share = _add_state_term(d_k, head.d_v, head.states, read, step.k)
    d_scores = t.finish(t.start_product(head.d_v, head.errors))
    step.release()

    error_share = t.pin(t.select(t.diagonal(), d_scores).sum(1))
    d_pairs, shares = _pair_terms(step, step.k, d_scores, -step.factor(Factor.K_SCALE), with_diagonal=False)
    step.d_key_pairs[...] = d_pairs.astype(jnp.bfloat16)
    plgpu.commit_smem()
    plgpu.barrier_wait(step.pairs_ready)
    d_k = t.start_product(step.d_key_pairs, step.k, t.accumulator(d_k))
    d_k = t.start_product(step.d_query_pairs.T, step.q, t.start_product(step.d_key_pairs.T, step.k, d_k))
    step.report(
        {
            _Sum.KEY_READS: read * state_share + (shares * t.per_column(head.table.at[Factor.BETA])).sum(1),
            _Sum.READ_BY_KEYS: _sum_columns(shares, step.reduction),
            _Sum.READ_AFTER_CHUNK: tail * later_share,
            _Sum.ERROR: error_share,
        }
    )
    return t.finish(d_k)


def _add_state_term(gradient: Array, a: Ref, state: Ref, factor: Array, vectors: Ref) -> tuple[Array, Array]:
    """`gradient + factor * (a @ state)`, and the dot of each row of that product with its row of `vectors`."""
    term = t.finish(t.start_product(a, state))
    dots = _dot_rows(term, vectors)
    # Without a branch, ptxas puts this sum off until after the next product, and runs out of registers.
    always = t.pin(lax.axis_index("block")) >= 0
    return lax.cond(always, lambda: gradient + term * t.per_row(factor, HEAD), lambda: gradient), dots


def _pair_terms(
    step: _Step, readers: Ref, d_scores: Array, scale: Array, *, with_diagonal: bool
) -> tuple[Array, Array]:
    """The gradient of `readers @ k.T`, and each pair's share in the loss, without its beta."""
    table = step.head.table
    pairs = t.start_product(readers, step.k.T)
    d_pairs = d_scores * t.pair_decay(table) * t.per_row(scale) * t.per_column(table.at[Factor.K_SCALE])
    d_pairs = t.pin(t.select(t.earlier(step.factor(Factor.START), or_same=with_diagonal), d_pairs))
    return d_pairs * t.per_column(table.at[Factor.BETA]), t.pin(d_pairs * t.finish(pairs))


def _dot_rows(x: Array, tile: Ref) -> Array:
    return (x * tile[...].astype(jnp.float32)).sum(1)


def _dot_tiles(a: Ref, b: Ref, quarter: int) -> Array:
    window = t.span(quarter // 2, CHUNK), t.span(quarter % 2, CHUNK)
    return _dot_rows(a[window].astype(jnp.float32), b.at[window])


def _sum_columns(x: Array, scratch: Ref) -> Array:
    """`x.sum(0)`. Pallas would give every warpgroup of the block the same scratch memory for it."""
    if t.interpreted():
        return x.sum(0)

    @plgpu.inline_mgpu(
        arg_types=(t.MATRIX, plgpu.RefType()), return_type=plgpu.ShapeDtypeStruct((CHUNK,), x.dtype, t.COLUMNS)
    )
    def reduce(_: Any, x: Any, scratch: Any) -> Any:
        return x.reduce("add", 0, scratch)

    return reduce(x, scratch)


def _varying_zero(count: Array) -> Array:
    """An index that the compilers cannot see to be constant. They would keep every tile's address in a register."""
    return t.pin(count) >> 30


def _kernel(
    qk: tuple[Ref, Ref],
    operands: Operands,
    d_qk: tuple[Ref, Ref],
    sums: Ref,
    shared: _Shared,
    *,
    blocks: int,
    query_scale: float | None,
) -> None:
    key_heads, heads = qk[0].shape[1] // HEAD, operands.d_v.shape[1] // HEAD
    ratio, block, warpgroup = heads // key_heads, lax.axis_index("block"), lax.axis_index("warpgroup")
    turns = lax.div(sums.shape[0] // ratio - block + blocks - 1, blocks)

    def qk_window(turn: Array | int) -> tuple[Any, Any]:
        item = block + turn * blocks
        return t.span(lax.div(item, key_heads), CHUNK), t.span(lax.rem(item, key_heads), HEAD)

    def fetch_qk(turn: Array | int) -> None:
        for role, source in enumerate(qk):
            target, barrier = shared.qk.at[turn & 1, role], shared.qk_loaded.at[turn & 1]
            plgpu.copy_gmem_to_smem(source.at[qk_window(turn)], target, barrier)

    def send_gradients(turn: Array) -> None:
        plgpu.barrier_wait(shared.qk_finished.at[turn & 1])
        for role, target in enumerate(d_qk):
            plgpu.copy_smem_to_gmem(shared.qk.at[turn & 1, role], target.at[qk_window(turn)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def head_index(count: Array) -> Array:
        return (block + lax.div(count, ratio) * blocks) * ratio + lax.rem(count, ratio)

    def head_buffers(count: Array) -> Operands:
        """The table outlives the release of the rest, so it has two slots."""
        buffers = Operands(*(buffer.at[_varying_zero(count)] for buffer in shared.head))
        return buffers._replace(table=shared.head.table.at[count & 1])

    def move(count: Array) -> None:
        index, turn = head_index(count), lax.div(count, ratio)
        by_token = t.span(lax.div(index, heads), CHUNK), t.span(lax.rem(index, heads), HEAD)
        by_state = t.span(index, HEAD)
        windows = Operands(by_state, by_state, by_state, by_token, by_token, index)
        pl.when(count > 0)(partial(plgpu.barrier_wait, shared.head_released))
        for source, window, target in zip(operands, windows, head_buffers(count), strict=True):
            plgpu.copy_gmem_to_smem(source.at[window], target, shared.head_loaded)

        @pl.when(lax.rem(count, ratio) == 0)
        def _() -> None:
            pl.when(turn > 0)(partial(send_gradients, turn - 1))
            pl.when(turn + 1 < turns)(partial(fetch_qk, turn + 1))

    def work(role: int, turn: Array) -> None:
        own = shared.qk.at[turn & 1, role]
        plgpu.barrier_wait(shared.qk_loaded.at[turn & 1])

        def add_head(member: Array, gradient: Array) -> Array:
            count = turn * ratio + member
            head, zero = head_buffers(count), _varying_zero(count)
            plgpu.barrier_wait(shared.head_loaded)
            padded, live = head.table[Factor.PADDED, 0] != 0, head.table.at[Factor.K_SCALE]
            if role == 0:
                pl.when(padded)(partial(t.clear_padding, live, head.d_output))

            @pl.when(padded & (member == 0))
            def _() -> None:
                t.clear_padding(live, own)
                t.meet(shared.both)

            step = _Step(
                q=shared.qk.at[turn & 1, zero],
                k=shared.qk.at[turn & 1, zero + 1],
                head=head,
                sums=sums.at[head_index(count)],
                release=partial(plgpu.barrier_arrive, shared.head_released, predicate=count + 1 < turns * ratio),
                d_query_pairs=shared.d_query_pairs.at[count & 1],
                d_key_pairs=shared.d_key_pairs.at[zero],
                pairs_ready=shared.pairs_ready.at[count & 1],
                reduction=shared.reduction.at[role],
            )
            return (_follow_queries, _follow_keys)[role](gradient, step)

        gradient = lax.fori_loop(0, ratio, add_head, plgpu.layout_cast(jnp.zeros((CHUNK, HEAD), jnp.float32), t.MATRIX))
        if query_scale is not None:  # A vector's length does not matter, so its gradient is at right angles to it.
            table = head_buffers(turn * ratio + ratio - 1).table
            inverse = t.load_rows(table.at[(Factor.Q_SCALE, Factor.K_SCALE)[role]]) * (1 / query_scale, 1.0)[role]
            along = _dot_rows(gradient, own) * inverse * inverse
            gradient -= own[...].astype(jnp.float32) * t.per_row(along, HEAD)
        t.meet(shared.both)
        own[...] = gradient.astype(jnp.bfloat16)
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.qk_finished.at[turn & 1])

    @pl.when(warpgroup == 2)
    def _() -> None:
        plgpu.set_max_registers(40, action="decrease")
        fetch_qk(0)
        pl.loop(0, turns * ratio)(move)
        send_gradients(turns - 1)
        plgpu.wait_smem_to_gmem(0)

    def run(role: int) -> None:
        plgpu.set_max_registers(232, action="increase")
        pl.loop(0, turns)(partial(work, role))

    for role in range(2):
        pl.when(warpgroup == role)(partial(run, role))
