"""The gradients of q, k, g and beta, for all chunks at once, from the states that the two sweeps left behind.

A block takes one key head of one chunk at a time and sums over its value heads. One warpgroup holds q's gradient and
one k's; both add what passes through the state. A third works on the pairs of tokens inside the chunk and hands those
two its matrices, and a fourth moves the data.
"""

import operator
from enum import IntEnum
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas.gdn import gpu_tiles as t
from kernels_pallas.gdn.gpu_tiles import CHUNK, HEAD, Factor
from kernels_pallas.hopper import Ref, core_count, launch, operand_tiles, span

_SMALL_BETA = 2.0**-7


class Operands(NamedTuple):
    """The gradient kernel's inputs that differ between value heads, laid out as the sweeps lay them out."""

    table: Ref
    errors: Ref
    d_states: Ref
    d_output: Ref
    states: Ref
    d_v: Ref


_REST = ("states", "d_v")  # Work on a head starts while these are still arriving.


class _Sum(IntEnum):
    """Each token's shares in the loss, from which the gates' gradients follow. Writes are taken without their beta."""

    QUERY_READS_STATE = 0
    KEY_READS_STATE = 1
    QUERY_READS_CHUNK = 2  # Of the chunk's earlier writes.
    KEY_READS_CHUNK = 3
    READ_IN_CHUNK = 4  # Its write, as the chunk's later tokens read it.
    READ_BY_ITSELF = 5
    READ_AFTER_CHUNK = 6
    ERROR = 7  # E . dv, which is beta times beta's gradient.
    PASSES_THROUGH = 8  # Summed: the incoming state, as later chunks read it.
    THROUGH_SIZE = 9  # The same without its terms' signs, which shows how much rounding they carry.


class GateGradients(NamedTuple):
    """The gradients of the gates, each with one number for each token and value head."""

    d_g: Array
    d_beta: Array
    cancelling: Array  # The size of those terms of d_g that cancel when keys repeat, and so of its rounding.


_QUERIES, _KEYS, _PAIRS, _MOVER = range(4)
_REGISTERS = {_QUERIES: 160, _KEYS: 160, _PAIRS: 168, _MOVER: 24}


class _Pairs(NamedTuple):
    """The gradients of Q K^T, in two terms, and of K K^T."""

    high: Ref
    low: Ref
    keys: Ref


class _Shared(NamedTuple):
    qk: Ref  # [slot, q or k]; their gradients leave from the same tiles.
    head: Operands
    pairs: _Pairs
    qk_loaded: Ref
    qk_read: Ref
    qk_finished: Ref
    head_loaded: Ref
    rest_loaded: Ref
    head_cleared: Ref
    head_released: Ref
    pairs_ready: Ref
    pairs_released: Ref


def input_gradients(
    q: Float[Array, "tokens Hk*128"], k: Float[Array, "tokens Hk*128"], operands: Operands, query_scale: float | None
) -> tuple[Array, Array, GateGradients]:
    """The gradients of q and k, and those of the gates as [chunks, Hv, 64]."""
    chunks = len(q) // CHUNK
    tables = operands.table
    like_q = jax.ShapeDtypeStruct(q.shape, q.dtype)
    scratch = _Shared(
        qk=operand_tiles(2, 2, CHUNK, HEAD),
        head=Operands(
            states=operand_tiles(1, HEAD, HEAD),
            d_states=operand_tiles(1, HEAD, HEAD),
            errors=operand_tiles(1, HEAD, CHUNK),
            d_output=operand_tiles(1, CHUNK, HEAD),
            d_v=operand_tiles(1, CHUNK, HEAD),
            table=plgpu.SMEM((2, len(Factor), CHUNK), jnp.float32),
        ),
        pairs=_Pairs(*(operand_tiles(1, CHUNK, CHUNK) for _ in range(3))),
        qk_loaded=plgpu.Barrier(num_arrivals=2, num_barriers=2),
        qk_read=plgpu.Barrier(num_arrivals=2),
        qk_finished=plgpu.Barrier(num_arrivals=2, num_barriers=2),
        head_loaded=plgpu.Barrier(num_arrivals=len(operands) - len(_REST)),
        rest_loaded=plgpu.Barrier(num_arrivals=len(_REST)),
        head_cleared=plgpu.Barrier(num_arrivals=3),
        head_released=plgpu.Barrier(num_arrivals=3),
        pairs_ready=plgpu.Barrier(),
        pairs_released=plgpu.Barrier(num_arrivals=2),
    )
    blocks = min(core_count(), chunks * q.shape[1] // HEAD)
    (d_q, d_k), sums = launch(
        partial(_kernel, blocks=blocks, query_scale=query_scale),
        "gdn_gradients",
        ((like_q, like_q), jax.ShapeDtypeStruct((len(tables), len(_Sum), CHUNK), jnp.float32)),
        [scratch],
        blocks=blocks,
        warpgroups=len(_REGISTERS),
    )((q, k), operands)
    gates = _gate_gradients(sums, tables[:, Factor.BETA])
    return d_q, d_k, GateGradients(*(x.reshape(chunks, -1, CHUNK) for x in gates))


def _gate_gradients(sums: Array, beta: Array) -> GateGradients:
    """A token's decay scales whatever is written before it and read at or after it."""
    share = {name: sums[:, name] for name in _Sum}
    key_reads = share[_Sum.KEY_READS_STATE] + share[_Sum.KEY_READS_CHUNK]
    reads = share[_Sum.QUERY_READS_STATE] + share[_Sum.QUERY_READS_CHUNK] + key_reads
    reads -= beta * share[_Sum.READ_IN_CHUNK]
    first = (reads + share[_Sum.PASSES_THROUGH]).sum(1, keepdims=True)
    d_g = jnp.concatenate([first, (beta * share[_Sum.READ_AFTER_CHUNK] - reads)[:, :-1]], 1).cumsum(1)
    # The sum of the write's shares cancels badly when keys repeat; the quotient does not, but fails as beta nears 0.
    small = jnp.abs(beta) < _SMALL_BETA
    summed = share[_Sum.READ_IN_CHUNK] + share[_Sum.READ_BY_ITSELF] + share[_Sum.READ_AFTER_CHUNK]
    d_beta = jnp.where(small, summed, share[_Sum.ERROR] / jnp.where(small, 1, beta))
    # Rounding errors add in squares: 64 normal terms whose sizes sum to 6.4 have a norm of about 1.
    cancelling = jnp.hypot(key_reads, share[_Sum.THROUGH_SIZE] / 6.4)
    return GateGradients(d_g, d_beta, cancelling)


class _Step(NamedTuple):
    """One value head of one chunk."""

    q: Ref
    k: Ref
    head: Operands
    pairs: _Pairs
    sums: Ref
    shared: _Shared

    def rows(self, name: Factor) -> Array:
        return t.load_rows(self.head.table.at[name])

    def columns(self, name: Factor) -> Array:
        return t.per_column(self.head.table.at[name])


def _follow_queries(d_q: Array, step: _Step) -> Array:
    head = step.head
    read = step.rows(Factor.READ_Q)
    quarters = [(span(i, CHUNK), span(j, CHUNK)) for i in range(2) for j in range(2)]
    plgpu.barrier_wait(step.shared.rest_loaded)
    through = reduce(operator.add, (head.states[quarter] * head.d_states[quarter] for quarter in quarters))
    through = through.astype(jnp.float32)
    keep = head.table[Factor.KEEP, CHUNK - 1]
    step.sums[_Sum.PASSES_THROUGH] = through.sum(1) * keep
    step.sums[_Sum.THROUGH_SIZE] = jnp.abs(through).sum(1) * keep
    d_q, share = _add_state_term(d_q, head.d_output, head.states, read, step.q)
    plgpu.barrier_arrive(step.shared.head_released)
    step.sums[_Sum.QUERY_READS_STATE] = read * share
    return _add_pair_terms(d_q, step, (step.pairs.high, step.k), (step.pairs.low, step.k))


def _follow_keys(d_k: Array, step: _Step) -> Array:
    head = step.head
    pairs = step.pairs
    read = -step.rows(Factor.READ_K)
    d_k, write_share = _add_state_term(d_k, head.errors.T, head.d_states, step.rows(Factor.WRITE), step.k)
    plgpu.barrier_wait(step.shared.rest_loaded)
    d_k, read_share = _add_state_term(d_k, head.d_v, head.states, read, step.k)
    plgpu.barrier_arrive(step.shared.head_released)
    step.sums[_Sum.KEY_READS_STATE] = read * read_share
    step.sums[_Sum.READ_AFTER_CHUNK] = step.rows(Factor.TAIL) * write_share
    return _add_pair_terms(d_k, step, (pairs.keys, step.k), (pairs.keys.T, step.k), (pairs.high.T, step.q))


def _follow_pairs(step: _Step) -> None:
    head = step.head
    q_scale = step.rows(Factor.Q_SCALE)
    k_scale = step.rows(Factor.K_SCALE)
    weight = t.pair_decay(head.table.at[Factor.LOG2_DECAY]) * step.columns(Factor.K_SCALE)
    weight = t.pin(t.select(t.earlier(step.rows(Factor.START)), weight))
    plgpu.barrier_wait(step.shared.rest_loaded)
    d_queries, d_keys = map(t.finish, t.start_products((head.d_output, head.errors), (head.d_v, head.errors)))
    plgpu.barrier_arrive(step.shared.head_released)
    # A token's read of its own write stays apart, or its rounding would bury g's gradient under a strong decay.
    d_own = _diagonal_of(d_queries) * q_scale * k_scale
    error = _diagonal_of(d_keys)
    d_queries = d_queries * weight * t.per_row(q_scale)
    d_keys = d_keys * weight * t.per_row(-k_scale)

    beta = step.columns(Factor.BETA)
    plgpu.barrier_wait(step.shared.pairs_released)
    step.pairs.high[...], step.pairs.low[...] = t.split(lax.select(t.diagonal(), t.per_row(d_own), d_queries) * beta)
    step.pairs.keys[...] = (d_keys * beta).astype(jnp.bfloat16)
    products = t.start_products((step.q, step.k.T), (step.k, step.k.T))
    plgpu.commit_smem()
    query_pairs, key_pairs = map(t.finish, products)
    plgpu.barrier_arrive(step.shared.pairs_ready)

    step.sums[_Sum.READ_BY_ITSELF] = d_own * _diagonal_of(query_pairs)
    query_shares = d_queries * query_pairs
    key_shares = d_keys * key_pairs
    beta = step.columns(Factor.BETA)
    step.sums[_Sum.QUERY_READS_CHUNK] = (query_shares * beta).sum(1)
    step.sums[_Sum.KEY_READS_CHUNK] = (key_shares * beta).sum(1)
    # No other warpgroup may sum over rows: all would share one scratch.
    step.sums[_Sum.READ_IN_CHUNK] = (query_shares + key_shares).sum(0)
    step.sums[_Sum.ERROR] = error


def _diagonal_of(x: Array) -> Array:
    """A warp has 16 rows, so it first picks its own 16 columns."""
    row, column = (plgpu.broadcasted_iota(jnp.int32, (CHUNK, 16), axis, layout=t.MATRIX) for axis in (0, 1))
    block = x[:, :16]
    for start in range(16, CHUNK, 16):
        block = lax.select(row >= start, x[:, start : start + 16], block)
    return t.select(row & 15 == column, block).sum(1)


def _add_state_term(gradient: Array, a: Ref, state: Ref, factor: Array, vectors: Ref) -> tuple[Array, Array]:
    """`gradient + factor * (a @ state)`, and the dot of each row of that product with its row of `vectors`."""
    halves = []
    dots = []
    for half in (slice(CHUNK), slice(CHUNK, HEAD)):
        [term] = map(t.finish, t.start_products((a, state.at[:, half])))
        dots.append(_dot_rows(term, vectors.at[:, half]))
        halves.append(_add_now(gradient[:, half], term, factor))
    return lax.concatenate(halves, 1), dots[0] + dots[1]


def _add_now(x: Array, term: Array, factor: Array) -> Array:
    """Without the branch, ptxas puts this sum off until after the next product, and runs out of registers."""
    return lax.cond(t.pin(lax.axis_index("block")) >= 0, lambda: x + term * t.per_row(factor), lambda: x)


def _add_pair_terms(gradient: Array, step: _Step, *products: tuple[Ref, Ref]) -> Array:
    plgpu.barrier_wait(step.shared.pairs_ready)
    gradient = t.accumulator(gradient)
    for a, b in products:
        gradient = t.start_product(a, b, gradient)
    gradient = t.finish(gradient)
    plgpu.barrier_arrive(step.shared.pairs_released)
    return gradient


def _dot_rows(x: Array, tile: Ref) -> Array:
    return (x * tile[...].astype(jnp.float32)).sum(1)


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
    key_heads = qk[0].shape[1] // HEAD
    heads = operands.d_v.shape[1] // HEAD
    ratio = heads // key_heads
    block = lax.axis_index("block")
    warpgroup = lax.axis_index("warpgroup")
    turns = lax.div(sums.shape[0] // ratio - block + blocks - 1, blocks)

    def qk_window(turn: Array | int) -> tuple[Any, Any]:
        item = block + turn * blocks
        return span(lax.div(item, key_heads), CHUNK), span(lax.rem(item, key_heads), HEAD)

    def fetch_qk(turn: Array | int) -> None:
        for role, source in enumerate(qk):
            target = shared.qk.at[turn & 1, role]
            barrier = shared.qk_loaded.at[turn & 1]
            plgpu.copy_gmem_to_smem(source.at[qk_window(turn)], target, barrier)

    def send_gradients(turn: Array) -> None:
        plgpu.barrier_wait(shared.qk_finished.at[turn & 1])
        plgpu.commit_smem()
        for role, target in enumerate(d_qk):
            plgpu.copy_smem_to_gmem(shared.qk.at[turn & 1, role], target.at[qk_window(turn)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def head_index(count: Array) -> Array:
        return (block + lax.div(count, ratio) * blocks) * ratio + lax.rem(count, ratio)

    def head_buffers(count: Array) -> Operands:
        """The table is still read after a head's release, so it has two slots."""
        buffers = Operands(*(buffer.at[t.varying_zero(count)] for buffer in shared.head))
        return buffers._replace(table=shared.head.table.at[count & 1])

    def move(count: Array) -> None:
        index = head_index(count)
        turn = lax.div(count, ratio)
        by_token = span(lax.div(index, heads), CHUNK), span(lax.rem(index, heads), HEAD)
        by_state = span(index, HEAD)
        windows = Operands(index, by_state, by_state, by_token, by_state, by_token)
        pl.when(count > 0)(partial(plgpu.barrier_wait, shared.head_released))
        for name, source, window, target in zip(Operands._fields, operands, windows, head_buffers(count), strict=True):
            barrier = shared.rest_loaded if name in _REST else shared.head_loaded
            plgpu.copy_gmem_to_smem(source.at[window], target, barrier)

        @pl.when(lax.rem(count, ratio) == 0)
        def _() -> None:
            pl.when(turn > 0)(partial(send_gradients, turn - 1))
            pl.when(turn + 1 < turns)(partial(fetch_qk, turn + 1))

    def begin(role: int, turn: Array, member: Array) -> _Step:
        count = turn * ratio + member
        head = head_buffers(count)
        zero = t.varying_zero(count)
        q, k = (shared.qk.at[turn & 1, zero + i] for i in (_QUERIES, _KEYS))
        plgpu.barrier_wait(shared.head_loaded)

        @pl.when(head.table[Factor.PADDED, 0] != 0)
        def _() -> None:
            clear = partial(t.clear_padding, head.table.at[Factor.K_SCALE], (q, k, head.d_output)[role])
            pl.when(role == _PAIRS or member == 0)(clear)
            t.arrive_and_wait(shared.head_cleared)

        return _Step(q, k, head, _Pairs(*(x.at[zero] for x in shared.pairs)), sums.at[head_index(count)], shared)

    def take_turn(role: int, turn: Array) -> None:
        plgpu.barrier_wait(shared.qk_loaded.at[turn & 1])
        if role == _PAIRS:
            pl.loop(0, ratio)(lambda member: _follow_pairs(begin(role, turn, member)))
            return
        follow = (_follow_queries, _follow_keys)[role]
        own = shared.qk.at[turn & 1, role]
        gradient = plgpu.layout_cast(jnp.zeros((CHUNK, HEAD), jnp.float32), t.MATRIX)
        gradient = lax.fori_loop(0, ratio, lambda member, x: follow(x, begin(role, turn, member)), gradient)
        if query_scale is not None:  # A vector's length does not matter, so its gradient is at right angles to it.
            table = head_buffers(turn * ratio + ratio - 1).table
            inverse = t.load_rows(table.at[(Factor.Q_SCALE, Factor.K_SCALE)[role]]) * (1 / query_scale, 1.0)[role]
            along = _dot_rows(gradient, own) * inverse * inverse
            gradient -= own[...].astype(jnp.float32) * t.per_row(along, HEAD)
        t.arrive_and_wait(shared.qk_read)
        own[...] = gradient.astype(jnp.bfloat16)
        plgpu.barrier_arrive(shared.qk_finished.at[turn & 1])

    def play(role: int) -> None:
        plgpu.set_max_registers(_REGISTERS[role], action="decrease" if role == _MOVER else "increase")
        if role == _MOVER:
            fetch_qk(0)
            pl.loop(0, turns * ratio)(move)
            send_gradients(turns - 1)
            plgpu.wait_smem_to_gmem(0)
            return
        if role != _PAIRS:
            plgpu.barrier_arrive(shared.pairs_released)
        pl.loop(0, turns)(partial(take_turn, role))

    for role in _REGISTERS:
        pl.when(warpgroup == role)(partial(play, role))
