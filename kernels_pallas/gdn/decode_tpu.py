"""One token of the gated delta rule on TPU: the state is read once and written back in place."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from kernels_pallas.gdn.tpu_tiles import LANES, Ref, count_groups, repeat, spread_down, sum_rows
from kernels_pallas.target import current_target

# Large enough to amortise a grid step; its four buffers fit any chip's default VMEM limit.
BLOCK_BYTES = 2 << 20


@jax.jit
def step(
    q: Float[Array, "B Hk K"],
    k: Float[Array, "B Hk K"],
    v: Float[Array, "B Hv V"],
    g: Float[Array, "B Hv"],
    beta: Float[Array, "B Hv"],
    state: Float[Array, "B Hv K V"],
) -> tuple[Float[Array, "B Hv V"], Float[Array, "B Hv K V"]]:
    """`reference.step`, all in FP32 on the vector unit."""
    if state.dtype != jnp.float32:
        raise ValueError(f"the tpu backend keeps its state in float32, not {state.dtype}")
    batch, heads, key_size, value_size = state.shape
    groups = count_groups(k.shape[1], heads, BLOCK_BYTES // (4 * key_size * max(value_size, LANES)))
    decay, beta = (jnp.broadcast_to(x[..., None], v.shape) for x in (jnp.exp(g.astype(jnp.float32)), beta))
    inputs = [x.reshape(batch, groups, -1, *x.shape[2:]) for x in (q, k, v, decay, beta, state)]
    blocks = [
        pl.BlockSpec((None, None, *x.shape[2:]), lambda row, group, rest=(0,) * (x.ndim - 2): (row, group, *rest))
        for x in inputs
    ]
    output, new_state = pl.pallas_call(
        _kernel,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (inputs[2], inputs[5])],
        grid=(batch, groups),
        in_specs=blocks,
        out_specs=[blocks[2], blocks[5]],
        input_output_aliases={5: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        interpret=current_target().platform == "cpu",
        name="gdn_step",
    )(*inputs)
    return output.reshape(v.shape), new_state.reshape(state.shape)


def _kernel(*refs: Ref) -> None:
    *token_refs, state_ref, output_ref, new_state_ref = refs
    heads, _, value_size = state_ref.shape
    q, k, v, decay, beta = (ref[...].astype(jnp.float32)[:, None] for ref in token_refs)
    q, k = (repeat(spread_down(x, value_size), heads) for x in (q, k))
    state = state_ref[...] * decay
    state += k * (beta * (v - sum_rows(state * k)))
    new_state_ref[...] = state
    output_ref[...] = (state * q).sum(1).astype(output_ref.dtype)
