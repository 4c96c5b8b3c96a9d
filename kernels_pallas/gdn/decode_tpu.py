"""One token of the gated delta rule on TPU: the state is read once and written back in place."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from kernels_pallas.gdn.pooled import PooledState
from kernels_pallas.gdn.tpu_tiles import LANES, Ref, count_groups, repeat, spread_down, sum_rows
from kernels_pallas.target import current_target

# Large enough to amortise a grid step; its four buffers fit any chip's default VMEM limit.
BLOCK_BYTES = 2 << 20


def step(q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array) -> tuple[Array, Array]:
    """`reference.step`, all in FP32 on the vector unit."""
    output, pooled = pooled_step(q, k, v, g, beta, PooledState(state, jnp.indices(g.shape)[0]))
    return output, pooled.pool


@jax.jit
def pooled_step(
    q: Float[Array, "B Hk K"],
    k: Float[Array, "B Hk K"],
    v: Float[Array, "B Hv V"],
    g: Float[Array, "B Hv"],
    beta: Float[Array, "B Hv"],
    state: PooledState,
) -> tuple[Float[Array, "B Hv V"], PooledState]:
    """Does what `step` does, on states that lie in a pool. The pool's other states are not touched."""
    pool = state.pool
    if pool.dtype != jnp.float32:
        raise ValueError(f"the tpu backend keeps its state in float32, not {pool.dtype}")
    _, heads, key_size, value_size = pool.shape
    groups = count_groups(k.shape[1], heads, BLOCK_BYTES // (4 * key_size * max(value_size, LANES)))
    decay, beta = (jnp.broadcast_to(x[..., None], v.shape) for x in (jnp.exp(g.astype(jnp.float32)), beta))
    inputs = [x.reshape(len(x), groups, -1, *x.shape[2:]) for x in (q, k, v, decay, beta, pool)]
    tokens = [pl.BlockSpec((None, None, *x.shape[2:]), lambda row, group, _: (row, group, 0, 0)) for x in inputs[:5]]
    states = pl.BlockSpec((None, None, *inputs[5].shape[2:]), lambda row, group, places: (places[row], group, 0, 0, 0))
    output, new_pool = pl.pallas_call(
        _kernel,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (inputs[2], inputs[5])],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1, grid=(len(v), groups), in_specs=[*tokens, states], out_specs=[tokens[2], states]
        ),
        input_output_aliases={6: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        interpret=current_target().platform == "cpu",
        name="gdn_step",
    )(state.places[:, 0], *inputs)
    return output.reshape(v.shape), state._replace(pool=new_pool.reshape(pool.shape))


def _kernel(_places: Ref, *refs: Ref) -> None:
    *token_refs, state_ref, output_ref, new_state_ref = refs
    heads, _, value_size = state_ref.shape
    q, k, v, decay, beta = (ref[...].astype(jnp.float32)[:, None] for ref in token_refs)
    q, k = (repeat(spread_down(x, value_size), heads) for x in (q, k))
    state = state_ref[...] * decay
    state += k * (beta * (v - sum_rows(state * k)))
    new_state_ref[...] = state
    output_ref[...] = (state * q).sum(1).astype(output_ref.dtype)
