"""The gated delta rule, token by token: the oracle for every other backend."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def step(
    q: Float[Array, "B Hk K"],
    k: Float[Array, "B Hk K"],
    v: Float[Array, "B Hv V"],
    g: Float[Array, "B Hv"],
    beta: Float[Array, "B Hv"],
    state: Float[Array, "B Hv K V"],
) -> tuple[Float[Array, "B Hv V"], Float[Array, "B Hv K V"]]:
    """One token, in the state's precision. Products are elementwise so that no matrix unit rounds the state."""
    ratio = v.shape[1] // k.shape[1]
    q, k = (jnp.repeat(x.astype(state.dtype), ratio, axis=1)[..., None] for x in (q, k))
    state = state * jnp.exp(g.astype(state.dtype))[..., None, None]
    correction = beta.astype(state.dtype)[..., None] * (v.astype(state.dtype) - (state * k).sum(-2))
    state = state + k * correction[..., None, :]
    return (state * q).sum(-2).astype(v.dtype), state


def scan(
    q: Float[Array, "B T Hk K"],
    k: Float[Array, "B T Hk K"],
    v: Float[Array, "B T Hv V"],
    g: Float[Array, "B T Hv"],
    beta: Float[Array, "B T Hv"],
    runs: Int[Array, "B T"],
    state: Float[Array, "B Hv K V"],
) -> tuple[Float[Array, "B T Hv V"], Float[Array, "B Hv K V"]]:
    """Applies `step` to each token in turn.

    `runs` counts the segment boundaries up to each token, and the state restarts from zero where it rises.
    """
    restarts = jnp.diff(runs, axis=1, prepend=0) > 0

    def advance(state: Array, token: list[Array]) -> tuple[Array, Array]:
        q, k, v, g, beta, restart = token
        output, state = step(q, k, v, g, beta, jnp.where(restart[:, None, None, None], 0, state))
        return state, output

    state, outputs = jax.lax.scan(advance, state, [x.swapaxes(0, 1) for x in (q, k, v, g, beta, restarts)])
    return outputs.swapaxes(0, 1), state
