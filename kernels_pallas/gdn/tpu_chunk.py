"""The TPU kernels' bodies: one chunk of a few heads, forward and backward.

Let D[i, j] be the decay from token j to token i, and d[i] that from the incoming state S to token i. With
E[i, j] = D[i, j] beta[j], and A the part of K K^T * E below the diagonal,

    W  = (I + A)^-1 (V - d K S)        each token's value less what the state recalls for its key
    O  = d Q S + (Q K^T * E) W
    S' = d[-1] S + (K^T * E[-1]) W

In this form beta scales columns only. A row vector spreads over a tile for free; a column costs a transpose.

On repeated keys the inverse takes differences that the products with W add up again, so a rounding error there grows
with the root of the chunk's length. Those operands are `fine`; the rest are `rough`.
"""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from kernels_pallas.gdn.tpu_tiles import LANES, Multiplier, Ref, invert, positions, repeat, spread_down

CHUNK = LANES


def forward(
    q_ref: Ref, k_ref: Ref, v_ref: Ref, gates_ref: Ref, initial_ref: Ref, output_ref: Ref, state_ref: Ref, *saved: Ref
) -> None:
    """Advances the state, which stays in its output block from chunk to chunk. `saved` takes S, (I + A)^-1 and W."""

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        state_ref[...] = initial_ref[...]

    heads, key_size, value_size = state_ref.shape
    multiply = Multiplier(v_ref.dtype)
    rough, fine = multiply.rough, multiply.fine
    q, k, v = _load(q_ref, key_size), _load(k_ref, key_size), _load(v_ref, value_size)
    row, column = positions(CHUNK)
    log_from_state, between = _decays(gates_ref, multiply)
    from_state = jnp.tile(jnp.exp(log_from_state), (1, 1, value_size // LANES))
    weights = between * gates_ref[:, 2:]

    key_products = jnp.where(row > column, multiply((k,), (k,), transpose_b=True), 0)
    inverse = invert(repeat(key_products, heads) * weights, multiply)
    attention = repeat(multiply((q,), (k,), transpose_b=True), heads) * weights
    writes = repeat(k.astype(jnp.float32).mT, heads) * weights[:, -1:]

    state = state_ref[...]
    reads = multiply((repeat(jnp.concatenate([k, q], axis=1), heads),), rough(state))
    errors = multiply(fine(inverse), rough(v - from_state * reads[:, :CHUNK]))
    sums = multiply(fine(jnp.concatenate([attention, writes], axis=1)), fine(errors))
    _store(output_ref, from_state * reads[:, CHUNK:] + sums[:, :CHUNK])
    state_ref[...] = from_state[:, -1:] * state + sums[:, CHUNK:]
    for ref, value in zip(saved, (state, inverse, errors), strict=False):
        ref[...] = value.astype(ref.dtype)


def backward(
    q_ref: Ref,
    k_ref: Ref,
    gates_ref: Ref,
    state_ref: Ref,
    inverse_ref: Ref,
    errors_ref: Ref,
    d_output_ref: Ref,
    d_final_ref: Ref,
    d_q_ref: Ref,
    d_k_ref: Ref,
    d_v_ref: Ref,
    d_gates_ref: Ref,
    d_state_ref: Ref,
) -> None:
    """Takes the state's gradient back through one chunk. Names ending in _t are transposed, to [K, token]."""

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        d_state_ref[...] = d_final_ref[...]

    heads, key_size, value_size = state_ref.shape
    multiply = Multiplier(d_output_ref.dtype)
    rough, fine = multiply.rough, multiply.fine
    q, k, d_output = _load(q_ref, key_size), _load(k_ref, key_size), _load(d_output_ref, value_size)
    key_heads = len(k)
    q_t, k_t = q.astype(jnp.float32).mT, k.astype(jnp.float32).mT
    queries_t, keys_t = repeat(q_t, heads), repeat(k_t, heads)
    row, column = positions(CHUNK)
    log_from_state, between = _decays(gates_ref, multiply)
    from_state = jnp.exp(gates_ref[:, :1] + gates_ref[:, 1:2])
    through = jnp.tile(jnp.exp(log_from_state[:, -1:]), (1, 1, value_size // LANES))
    beta = gates_ref[:, 2:]
    weights = between * beta
    key_products = repeat(multiply((k,), (k,), transpose_b=True), heads)
    query_products = repeat(multiply((q,), (k,), transpose_b=True), heads)

    state, d_state, errors = state_ref[...], d_state_ref[...], fine(errors_ref[...])
    d_errors = multiply(fine((query_products * weights).mT), (d_output,))
    d_errors += multiply(fine((keys_t * weights[:, -1:]).mT), fine(d_state))
    d_v = multiply(fine(inverse_ref[...].mT), fine(d_errors))
    _store(d_v_ref, d_v)
    d_state_ref[...] = (
        through * d_state
        + multiply(rough(queries_t * from_state), (d_output,))
        - multiply(rough(keys_t * from_state), rough(d_v))
    )

    d_attention = multiply((d_output,), errors, transpose_b=True)
    d_lower = jnp.where(row > column, -multiply(fine(d_v), rough(errors_ref[...]), transpose_b=True), 0)
    d_writes = multiply(fine(d_state), rough(errors_ref[...]), transpose_b=True)
    d_q_t = from_state * multiply((state,), (d_output,), transpose_b=True)
    d_k_t = -from_state * multiply((state,), rough(d_v), transpose_b=True)

    d_weights = d_attention * query_products + d_lower * key_products
    d_last_weights = _sum_rows(d_writes * keys_t)
    d_gates_ref[:, 2:] = _sum_rows(d_weights * between) + d_last_weights * between[:, -1:]
    # Without the diagonal, whose two terms cancel and would round away what strong decay leaves of the others.
    d_gaps = jnp.where(row > column, d_weights * weights, 0)
    is_last = positions(1)[1] == CHUNK - 1
    d_last_gaps = jnp.where(is_last, 0, d_last_weights * weights[:, -1:])
    d_total = (through * _sum_rows(d_state * state)).sum(2, keepdims=True) + d_last_gaps.sum(2, keepdims=True)
    d_log = _sum_rows(d_gaps.mT - d_gaps) + _sum_rows(d_q_t * queries_t + d_k_t * keys_t)
    d_log += jnp.where(is_last, d_total, -d_last_gaps)
    d_gates_ref[:, :1] = d_log
    d_gates_ref[:, 1:2] = d_log

    d_query_products = _sum_groups(d_attention * weights, key_heads)
    d_key_products = _sum_groups(d_lower * weights, key_heads)
    _store(d_q_ref, _sum_groups(d_q_t, key_heads).mT + multiply(fine(d_query_products), (k,)))
    _store(
        d_k_ref,
        (_sum_groups(d_k_t + d_writes * weights[:, -1:], key_heads) + multiply(rough(q_t), rough(d_query_products))).mT
        + multiply(rough(d_key_products + d_key_products.mT), (k,)),
    )


def _decays(gates_ref: Ref, multiply: Multiplier) -> tuple[Float[Array, "H C C"], Float[Array, "H C C"]]:
    """log d, spread along the rows, and D. The gates are `split_cumsum`'s two parts, then beta."""
    coarse, fine = gates_ref[:, :1], gates_ref[:, 1:2]
    # Joining the parts saves a transpose, and errs by less than bf16's rounding.
    parts = (coarse, fine) if multiply.is_fp32 else (coarse + fine,)
    columns = [spread_down(part, CHUNK) for part in parts]
    gaps = [at_row - at_column for at_row, at_column in zip(columns, parts, strict=True)]
    row, column = positions(CHUNK)
    return sum(columns[1:], columns[0]), jnp.where(row >= column, jnp.exp(sum(gaps[1:], gaps[0])), 0)


def _load(ref: Ref, size: int) -> Float[Array, "H C size"]:
    return jnp.stack([ref[:, start : start + size] for start in range(0, ref.shape[1], size)])


def _store(ref: Ref, tiles: Float[Array, "H C size"]) -> None:
    ref[...] = jnp.concatenate(list(tiles.astype(ref.dtype)), axis=1)


def _sum_groups(tiles: Float[Array, "H M N"], key_heads: int) -> Float[Array, "Hk M N"]:
    return tiles.reshape(key_heads, -1, *tiles.shape[1:]).sum(1)


def _sum_rows(tiles: Float[Array, "H M N"]) -> Float[Array, "H 1 N"]:
    return tiles.sum(1, keepdims=True)
