"""The part of the delta rule that needs no state, for all chunks at once: norms, decays and the triangular inverse.

With D the decay between pairs of tokens, a chunk's errors are E = A R, where R = V - KEEP K S is what the incoming
state S gets wrong and A = (I + strict_lower(D * K K^T) beta)^-1. Its outputs are KEEP Q S + P R, with
P = (D * Q K^T) beta A. Forming P here, before A is rounded to bf16, keeps repeated keys accurate.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas.gdn import NORM_EPSILON
from kernels_pallas.gdn import gpu_tiles as t
from kernels_pallas.gdn.gpu_tiles import CHUNK, HEAD, Factor, Ref
from kernels_pallas.hopper import core_count

_WARPGROUPS = 3  # Each works alone; three hide the latency of the inverse's chain of small products.
_HEADROOM = 1024.0  # Lifts the FP16 scores clear of underflow when beta is tiny.

# Rows of `gates`. A log2 decay and a beta follow for each of the key head's value heads.
_RUN, _LIVE, _PADDED, _HEADS = range(4)


class _Shared(NamedTuple):
    q: Ref
    k: Ref
    gates: Ref
    loaded: Ref
    lower: Ref
    inverse: Ref
    mixers: Ref
    table: Ref


def prepare(
    q: Float[Array, "tokens Hk*128"],
    k: Float[Array, "tokens Hk*128"],
    gates: Float[Array, "chunks*Hk rows 64"],
    query_scale: float | None,
) -> tuple[Float[Array, "chunks*Hv*128 64"], Float[Array, "chunks*Hv factors 64"]]:
    """For each chunk and value head, A above P, and the table of factors. A `query_scale` asks for the norms."""
    items, rows, _ = gates.shape
    heads = items * ((rows - _HEADS) // 2)
    outputs = (
        jax.ShapeDtypeStruct((heads * 2 * CHUNK, CHUNK), jnp.bfloat16),
        jax.ShapeDtypeStruct((heads, len(Factor), CHUNK), jnp.float32),
    )
    scratch = _Shared(
        q=t.tiles(_WARPGROUPS, CHUNK, HEAD),
        k=t.tiles(_WARPGROUPS, CHUNK, HEAD),
        gates=plgpu.SMEM((_WARPGROUPS, 2, rows, CHUNK), jnp.float32),
        loaded=plgpu.Barrier(num_arrivals=3, num_barriers=_WARPGROUPS),
        lower=t.tiles(_WARPGROUPS, CHUNK, CHUNK, dtype=jnp.float16),
        inverse=t.tiles(_WARPGROUPS, CHUNK, CHUNK, dtype=jnp.float16),
        mixers=t.tiles(_WARPGROUPS, 2 * CHUNK, CHUNK),
        table=plgpu.SMEM((_WARPGROUPS, len(Factor), CHUNK), jnp.float32),
    )
    blocks = min(core_count(), pl.cdiv(items, _WARPGROUPS))
    body = partial(_kernel, workers=blocks * _WARPGROUPS, query_scale=query_scale)
    return t.launch(body, "gdn_prepare", outputs, [scratch], blocks=blocks, warpgroups=_WARPGROUPS)(q, k, gates)


def gather_gates(g: Array, beta: Array, runs: Array, live: Array, key_heads: int) -> Array:
    """`prepare`'s gates, from [B, T, Hv] decays and betas and [B, T] runs and liveness."""
    runs, live = runs.reshape(len(runs), -1, CHUNK), live.reshape(-1, CHUNK)
    runs_before = jnp.pad(runs[:, :-1, -1:], ((0, 0), (1, 0), (0, 0)))
    padded = jnp.broadcast_to(~live.all(-1, keepdims=True), live.shape)
    marks = jnp.stack([(runs - runs_before).reshape(live.shape), live, padded], 1).astype(jnp.float32)
    marks = jnp.broadcast_to(marks[:, None], (len(live), key_heads, _HEADS, CHUNK))
    heads = jnp.stack([g / jnp.log(2.0), beta], -1).reshape(len(live), CHUNK, key_heads, -1).transpose(0, 2, 3, 1)
    return jnp.concatenate([marks, heads], 2).reshape(len(live) * key_heads, -1, CHUNK)


def _kernel(
    q: Ref, k: Ref, gates: Ref, mixers: Ref, tables: Ref, shared: _Shared, *, workers: int, query_scale: float | None
) -> None:
    items, key_heads = gates.shape[0], q.shape[1] // HEAD
    ratio = tables.shape[0] // items
    warpgroup = lax.axis_index("warpgroup")
    own = _Shared(*(ref.at[warpgroup] for ref in shared))
    first = warpgroup * (workers // _WARPGROUPS) + lax.axis_index("block")

    def fetch(turn: Array | int) -> None:
        item = first + turn * workers

        @pl.when(item < items)
        def _() -> None:
            window = t.span(lax.div(item, key_heads), CHUNK), t.span(lax.rem(item, key_heads), HEAD)
            plgpu.copy_gmem_to_smem(q.at[window], own.q, own.loaded)
            plgpu.copy_gmem_to_smem(k.at[window], own.k, own.loaded)
            plgpu.copy_gmem_to_smem(gates.at[item], own.gates.at[turn & 1], own.loaded)

    fetch(0)

    @pl.loop(0, lax.div(items - first + workers - 1, workers))
    def _(turn: Array) -> None:
        plgpu.barrier_wait(own.loaded)
        own_gates = own.gates.at[turn & 1]
        pl.when(own_gates[_PADDED, 0] != 0)(partial(t.clear_padding, own_gates.at[_LIVE], own.q, own.k))
        key_pairs, query_pairs, query_length = _key_head(own, own_gates, query_scale)
        plgpu.commit_smem()
        fetch(turn + 1)

        @pl.loop(0, ratio)
        def _(head: Array) -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            _fill_table(own.table, own_gates, head)
            weight = t.pair_decay(own.table) * (t.per_column(own.table.at[Factor.BETA]) * _HEADROOM)
            weight = weight.astype(jnp.float16)
            inverse = _invert(key_pairs * weight * (1 / _HEADROOM), own)
            own.inverse[...] = inverse
            plgpu.commit_smem()
            reader = t.start_product(query_pairs * weight, own.inverse)
            own.mixers[:CHUNK] = inverse.astype(jnp.float32).astype(jnp.bfloat16)
            own.mixers[CHUNK:] = (t.finish(reader) * t.per_row(query_length * (1 / _HEADROOM))).astype(jnp.bfloat16)
            plgpu.commit_smem()
            index = (first + turn * workers) * ratio + head
            plgpu.copy_smem_to_gmem(own.table, tables.at[index], commit_group=False)
            plgpu.copy_smem_to_gmem(own.mixers, mixers.at[t.span(index, 2 * CHUNK)])

    plgpu.wait_smem_to_gmem(0)


def _key_head(own: _Shared, gates: Ref, query_scale: float | None) -> tuple[Array, Array, Array]:
    """-K K^T and Q K^T for the pairs that see each other, in FP16. The queries have length 1 there; theirs is last."""
    key_pairs, query_pairs = t.start_product(own.k, own.k.T), t.start_product(own.q, own.k.T)

    def squared_length(tile: Ref) -> Array:
        return lax.square(tile[...].astype(jnp.float32)).sum(1) + NORM_EPSILON

    live, q_squared = t.load_rows(gates.at[_LIVE]), squared_length(own.q)
    q_inverse = lax.rsqrt(q_squared)
    if query_scale is None:
        q_scale, k_scale = live, live
    else:
        q_scale, k_scale = live * q_inverse * query_scale, live * lax.rsqrt(squared_length(own.k))
    run = gates.at[_RUN]
    start = (t.per_column(run) < t.per_row(t.load_rows(run))).astype(jnp.float32).sum(1)

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    own.table[Factor.Q_SCALE] = q_scale
    own.table[Factor.K_SCALE] = k_scale
    own.table[Factor.START] = start
    own.table[Factor.PADDED] = t.load_rows(gates.at[_PADDED])

    k_columns = t.per_column(own.table.at[Factor.K_SCALE])
    key_pairs = t.select(t.earlier(start), t.finish(key_pairs) * k_columns * t.per_row(-k_scale))
    key_pairs = t.pin(t.pin(key_pairs).astype(jnp.float16))
    query_pairs = t.finish(query_pairs) * k_columns * t.per_row(q_inverse)
    query_pairs = t.pin(t.pin(t.select(t.earlier(start, or_same=True), query_pairs)).astype(jnp.float16))
    return key_pairs, query_pairs, q_scale * q_squared * q_inverse


def _fill_table(table: Ref, gates: Ref, head: Array) -> None:
    """The factors that depend on the value head."""
    start, q_scale, k_scale = (t.load_rows(table.at[f]) for f in (Factor.START, Factor.Q_SCALE, Factor.K_SCALE))
    run, beta = t.load_rows(gates.at[_RUN]), t.load_rows(gates.at[_HEADS + 2 * head + 1])
    log2_decay = t.select(t.earlier(start, or_same=True), t.per_column(gates.at[_HEADS + 2 * head])).sum(1)
    table[Factor.LOG2_DECAY] = log2_decay
    keep = t.select(run == 0, lax.exp2(log2_decay))
    to_end = lax.exp2(table[Factor.LOG2_DECAY, CHUNK - 1] - log2_decay)
    tail = t.select(run == gates[_RUN, CHUNK - 1], to_end) * k_scale
    for factor, value in {
        Factor.READ_Q: keep * q_scale,
        Factor.READ_K: keep * k_scale,
        Factor.WRITE: tail * beta,
        Factor.KEEP: keep,
        Factor.TAIL: tail,
        Factor.BETA: beta,
    }.items():
        table[factor] = value


def _invert(lower: Array, own: _Shared) -> Array:
    """(I - lower)^-1 by doubling the inverted diagonal blocks, which is stable where powers of `lower` are not.

    The entries stay near 1, so the products can use FP16 and its three further bits.
    """
    own.lower[...] = lower
    neighbours = t.select(t.between_blocks(0), lower.astype(jnp.float32))
    inverse = t.pin(lax.select(t.diagonal(), jnp.ones_like(neighbours), t.pin(neighbours))).astype(jnp.float16)
    for level in range(1, CHUNK.bit_length() - 1):
        own.inverse[...] = inverse
        plgpu.commit_smem()
        bridge = t.finish(t.start_product(inverse, own.lower))
        bridge = t.pin(t.select(t.between_blocks(level), bridge)).astype(jnp.float16)
        inverse = t.finish(t.start_product(bridge, own.inverse, t.accumulator(inverse)))
    return inverse
