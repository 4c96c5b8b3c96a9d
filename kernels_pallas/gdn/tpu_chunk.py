"""The TPU kernels' bodies: one chunk of a few heads, forward and backward.

Let D[i, j] be the decay from token j to token i, and d[i] that from the incoming state S to token i. With
E[i, j] = D[i, j] beta[j], and A the part of K K^T * E below the diagonal,

    W  = (I + A)^-1 (V - d K S)        each token's error: its value less what the state recalls for its key
    O  = d Q S + (Q K^T * E) W
    S' = d[-1] S + K^T (E[-1] W)

In this form beta scales columns: a row vector spreads over a tile for free, while a column costs a transpose.

On repeated keys the inverse takes differences that later products add up again, so that rounding errors grow with
the root of the chunk's length. Those products have `fine` operands; with `rough` ones they err by 4e-2 in bf16.

The matrix units work in program order, so independent products stand where the others wait.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from kernels_pallas.gdn import NORM_EPSILON
from kernels_pallas.gdn.tpu_tiles import (
    LANES,
    Multiplier,
    Ref,
    complete_inverse,
    invert_diagonal,
    positions,
    repeat,
    spread_down,
    sum_groups,
    sum_rows,
)

CHUNK = LANES
# The rows of each head's gates: `split_cumsum`'s two parts, beta, and 0 for padding or else 1.
COARSE, FINE, BETA, LIVE = (slice(row, row + 1) for row in range(4))

# The lengths that queries and keys are scaled to; None leaves them as they are.
type Norms = tuple[float | None, float | None]


def forward(
    norms: Norms,
    q_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    gates_ref: Ref,
    initial_ref: Ref,
    output_ref: Ref,
    state_ref: Ref,
    *saved_refs: Ref,
) -> None:
    """Advances the state, which stays in its output block between chunks. `saved_refs` take S, (I + A)^-1 and W."""

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        state_ref[...] = initial_ref[...]

    heads, key_size, value_size = state_ref.shape
    multiply = Multiplier(v_ref.dtype)
    rough = multiply.rough
    fine = multiply.fine
    q, k = (_load_scaled(ref, gates_ref, key_size, norm)[0] for ref, norm in zip((q_ref, k_ref), norms, strict=True))
    row, column = positions(CHUNK)
    log_from_state, between = _decays(gates_ref, multiply)
    from_state = _widen(jnp.exp(log_from_state), value_size)
    weights = between * gates_ref[:, BETA]

    lower = repeat(jnp.where(row > column, multiply((k,), (k,), transpose_b=True), 0), heads) * weights
    diagonal = invert_diagonal(lower)
    state = state_ref[...]
    recalled, read = jnp.split(multiply((repeat(jnp.concatenate([k, q], axis=1), heads),), rough(state)), 2, axis=1)
    attention = repeat(multiply((q,), (k,), transpose_b=True), heads) * weights
    inverse = complete_inverse(diagonal, lower, multiply)

    errors = multiply(fine(inverse), rough(_load_live(v_ref, gates_ref, value_size) - from_state * recalled))
    _store(output_ref, from_state * read + multiply(fine(attention), fine(errors)))
    writes = spread_down(weights[:, -1:], value_size) * errors
    state_ref[...] = from_state[:, -1:] * state + multiply((repeat(k.mT, heads),), fine(writes))
    for ref, value in zip(saved_refs, (state, inverse, errors), strict=False):
        ref[...] = value.astype(ref.dtype)


def backward(
    norms: Norms,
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
    """Takes the state's gradient back through one chunk. Names that end in _t are transposed, to [K, token]."""

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        d_state_ref[...] = d_final_ref[...]

    heads, key_size, value_size = state_ref.shape
    multiply = Multiplier(q_ref.dtype)
    rough = multiply.rough
    fine = multiply.fine
    state = state_ref[...]
    d_state = d_state_ref[...]
    # The gates' gradients are sums whose terms cancel only if all see the same W. Its low part goes to q and k alone.
    errors, *low_errors = fine(errors_ref[...])
    d_output = _load(d_output_ref, value_size)
    q, q_scale = _load_scaled(q_ref, gates_ref, key_size, norms[0])
    k, k_scale = _load_scaled(k_ref, gates_ref, key_size, norms[1])
    q_t = q.mT
    k_t = k.mT
    queries_t, keys_t = (repeat(x.astype(jnp.float32), heads) for x in (q_t, k_t))
    row, column = positions(CHUNK)
    log_from_state, between = _decays(gates_ref, multiply)
    from_state = jnp.exp(gates_ref[:, COARSE] + gates_ref[:, FINE])
    weights = between * gates_ref[:, BETA]
    across_chunk = _widen(jnp.exp(log_from_state[:, -1:]), value_size)
    to_end = weights[:, -1:]

    d_writers_t = multiply(fine(d_state), (errors,), transpose_b=True)
    query_products = repeat(multiply((q,), (k,), transpose_b=True), heads)
    d_attention = multiply((d_output,), (errors,), transpose_b=True)
    d_q_t = from_state * multiply((state,), (d_output,), transpose_b=True)
    d_errors = spread_down(to_end, value_size) * multiply((repeat(k, heads),), fine(d_state))
    d_errors += multiply(fine((query_products * weights).mT), (d_output,))
    d_v = multiply(fine(inverse_ref[...].mT), fine(d_errors))
    _store(d_v_ref, d_v)
    d_lower = jnp.where(row > column, -multiply(fine(d_v), (errors,), transpose_b=True), 0)
    d_k_t = -from_state * multiply((state,), rough(d_v), transpose_b=True)

    d_weights = d_attention * query_products + d_lower * repeat(multiply((k,), (k,), transpose_b=True), heads)
    d_to_end = sum_rows(d_writers_t * keys_t)
    d_gates_ref[:, BETA] = sum_rows(d_weights * between) + d_to_end * between[:, -1:]
    # D's diagonal is left out: its two terms cancel, and would round away what strong decay leaves of the others.
    is_last = positions(1)[1] == CHUNK - 1
    d_gaps = jnp.where(row > column, d_weights * weights, 0)
    d_last_gaps = jnp.where(is_last, 0, d_to_end * to_end)
    d_last = (across_chunk * sum_rows(d_state * state)).sum(2, keepdims=True) + d_last_gaps.sum(2, keepdims=True)
    d_log = sum_rows(d_gaps.mT - d_gaps) + sum_rows(d_q_t * queries_t + d_k_t * keys_t)
    d_sums = d_log + jnp.where(is_last, d_last, -d_last_gaps)
    d_gates_ref[:, COARSE] = d_sums
    d_gates_ref[:, FINE] = d_sums
    d_gates_ref[:, LIVE] = jnp.zeros_like(d_log)

    d_attention = sum((multiply((d_output,), (low,), transpose_b=True) for low in low_errors), d_attention)
    d_query_products, d_key_products = (sum_groups(x * weights, len(k)) for x in (d_attention, d_lower))
    d_q_t = sum_groups(d_q_t, len(k)) + multiply((k_t,), fine(d_query_products), transpose_b=True)
    d_k_t = sum_groups(d_k_t + d_writers_t * to_end, len(k)) + multiply((q_t,), rough(d_query_products))
    d_k_t += multiply((k_t,), rough(d_key_products + d_key_products.mT))
    for ref, x_t, d_x_t, scale, norm in (
        (d_q_ref, q_t, d_q_t * gates_ref[:1, LIVE], q_scale, norms[0]),
        (d_k_ref, k_t, d_k_t, k_scale, norms[1]),
    ):
        if norm is not None:  # The length is fixed, so the gradient loses its part along the vector.
            d_x_t -= x_t * (sum_rows(x_t * d_x_t) / norm**2)
        _store(ref, scale * d_x_t.mT)
    d_state_ref[...] = (
        across_chunk * d_state
        + multiply(rough(queries_t * from_state), (d_output,))
        - multiply(rough(keys_t * from_state), rough(d_v))
    )


def _decays(gates_ref: Ref, multiply: Multiplier) -> tuple[Float[Array, "H C C"], Float[Array, "H C C"]]:
    """log d, repeated along each row, and D."""
    coarse = gates_ref[:, COARSE]
    fine = gates_ref[:, FINE]
    # Joining the parts saves a transpose, and errs by less than bf16's rounding.
    parts = (coarse, fine) if multiply.is_fp32 else (coarse + fine,)
    columns = [spread_down(part, CHUNK) for part in parts]
    gaps = [at_row - at_column for at_row, at_column in zip(columns, parts, strict=True)]
    row, column = positions(CHUNK)
    return sum(columns[1:], columns[0]), jnp.where(row >= column, jnp.exp(sum(gaps[1:], gaps[0])), 0)


def _load_scaled(
    ref: Ref, gates_ref: Ref, size: int, norm: float | None
) -> tuple[Float[Array, "H C size"], Float[Array, "H C 1"] | float]:
    """The vectors, brought to the length `norm` if there is one, and the factor that did so."""
    x = _load_live(ref, gates_ref, size)
    scale = 1.0 if norm is None else norm * jax.lax.rsqrt((x * x).sum(2, keepdims=True) + NORM_EPSILON)
    return (x * scale).astype(ref.dtype), scale


def _load_live(ref: Ref, gates_ref: Ref, size: int) -> Float[Array, "H C size"]:
    return jnp.where(spread_down(gates_ref[:1, LIVE], size) > 0, _load(ref, size).astype(jnp.float32), 0)


def _load(ref: Ref, size: int) -> Float[Array, "H C size"]:
    return jnp.stack([ref[:, start : start + size] for start in range(0, ref.shape[1], size)])


def _store(ref: Ref, tiles: Float[Array, "H C size"]) -> None:
    ref[...] = jnp.concatenate(list(tiles.astype(ref.dtype)), axis=1)


def _widen(tiles: Float[Array, "H M C"], width: int) -> Float[Array, "H M width"]:
    return jnp.tile(tiles, (1, 1, width // CHUNK))
