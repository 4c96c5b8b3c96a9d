"""The gated delta rule in chunks, in plain XLA.

Within a chunk, let D[i, j] be the decay from token j to token i, d[i] that from the incoming state S to token i,
and A the part of beta_i (k_i . k_j) D[i, j] below the diagonal. Then

    U  = (I + A)^-1 beta (V - d K S)        each token's correction
    O  = d Q S + (Q K^T * D) U
    S' = d[-1] S + (D[-1] K)^T U
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_FORGET = -128.0  # The exponential of this log decay is exactly zero in FP32.
_COARSE_UNIT = 2.0**-10  # Up to 128 multiples of this, none under _FORGET, add up exactly in FP32.
_HIGHEST = jax.lax.Precision.HIGHEST


@jax.jit
def scan(
    q: Float[Array, "B T Hk K"],
    k: Float[Array, "B T Hk K"],
    v: Float[Array, "B T Hv V"],
    g: Float[Array, "B T Hv"],
    beta: Float[Array, "B T Hv"],
    runs: Int[Array, "B T"],
    state: Float[Array, "B Hv K V"],
) -> tuple[Float[Array, "B T Hv V"], Float[Array, "B Hv K V"]]:
    """`reference.scan`, a chunk at a time. Products of 16-bit inputs take the device's default precision."""
    batch, length, key_heads, key_size = k.shape
    size = min(length, 16 if key_size <= 32 else 64)
    einsum = partial(jnp.einsum, precision=_HIGHEST if v.dtype.itemsize > 2 else None)

    def chunks(x: Array) -> Array:
        """[B, T, H, ...] to [chunk, B, Hk, H / Hk, token, ...]. The zeros that fill the last chunk do nothing."""
        x = jnp.pad(x.astype(state.dtype), [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))
        x = x.reshape(batch, -1, size, key_heads, x.shape[2] // key_heads, *x.shape[3:])
        return jnp.moveaxis(x, (1, 2), (0, 4))

    queries = chunks(q)[:, :, :, 0]
    keys = chunks(k)[:, :, :, 0]
    strength = chunks(beta)
    from_state, between = _decays(chunks(forget_at_restarts(g, runs)))
    key_products, query_products = (einsum("nbhik,nbhjk->nbhij", x, keys)[:, :, :, None] for x in (keys, queries))
    solve = _invert(jnp.tril(strength[..., None] * key_products * between, -1)) * strength[..., None, :]

    def advance(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, solve, attention, from_state, to_end = chunk
        recalled, read = (from_state * einsum("bhik,bhrkv->bhriv", x, state) for x in (k, q))
        correction = einsum("bhrij,bhrjv->bhriv", solve, v - recalled)
        state = from_state[..., -1:, :] * state + einsum("bhik,bhriv->bhrkv", k, to_end * correction)
        return state, read + einsum("bhrij,bhrjv->bhriv", attention, correction)

    final, outputs = jax.lax.scan(
        advance,
        state.reshape(batch, key_heads, -1, *state.shape[2:]),
        (queries, keys, chunks(v), solve, query_products * between, from_state[..., None], between[..., -1, :, None]),
    )
    outputs = jnp.moveaxis(outputs, (0, 4), (1, 2)).reshape(batch, -1, *v.shape[2:])
    return outputs[:, :length].astype(v.dtype), final.reshape(state.shape)


def forget_at_restarts(g: Float[Array, "B T Hv"], runs: Int[Array, "B T"]) -> Float[Array, "B T Hv"]:
    """A segment boundary is a token that forgets everything, so the chunks need no other mask."""
    restarts = jnp.diff(runs, axis=1, prepend=0) > 0
    return jnp.where(restarts[..., None] | (g < _FORGET), _FORGET, g)


def split_cumsum(g: Float[Array, "... C"]) -> tuple[Float[Array, "... C"], Float[Array, "... C"]]:
    """The running sum of a chunk's log decays, as an exact coarse part and a small fine part.

    In one FP32 number, a few decays of -30 would round away the -1e-3 that follow. Subtract each part on its own.
    """
    coarse = jnp.round(jax.lax.stop_gradient(g) / _COARSE_UNIT) * _COARSE_UNIT
    return jnp.cumsum(coarse, axis=-1), jnp.cumsum(g - coarse, axis=-1)


def _decays(g: Float[Array, "... C"]) -> tuple[Float[Array, "... C"], Float[Array, "... C C"]]:
    """d and D of the module's formulas."""
    coarse, fine = split_cumsum(g)
    gaps = (coarse[..., :, None] - coarse[..., None, :]) + (fine[..., :, None] - fine[..., None, :])
    # Masked before the exponential, which would overflow above the diagonal and make the gradient NaN.
    return jnp.exp(coarse + fine), jnp.tril(jnp.exp(jnp.tril(gaps, -1)))


@jax.custom_jvp
def _invert(lower: Float[Array, "... C C"]) -> Float[Array, "... C C"]:
    """(I + lower)^-1 by doubling the inverted diagonal blocks. Series in powers of `lower` blow up on repeated keys."""
    index = jnp.arange(lower.shape[-1])
    distance = index[:, None] ^ index  # Its top bit is the size of the two blocks that an entry joins.
    inverse = jnp.where(distance == 1, -lower, distance == 0)
    for level in range(1, (len(index) - 1).bit_length()):
        inverse -= _multiply_on_both_sides(inverse, jnp.where(distance >> level == 1, lower, 0))
    return inverse


@_invert.defjvp
def _invert_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _invert(*primals)
    return inverse, -_multiply_on_both_sides(inverse, *tangents)


def _multiply_on_both_sides(outer: Array, inner: Array) -> Array:
    return jnp.matmul(jnp.matmul(outer, inner, precision=_HIGHEST), outer, precision=_HIGHEST)
