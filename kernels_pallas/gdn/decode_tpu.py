"""One token of the gated delta rule on TPU: the state is read once and written back in place."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from kernels_pallas.gdn.tpu_tiles import LANES, Ref, count_groups, repeat, spread_down
from kernels_pallas.target import current_target

# Large enough to amortise a grid step; its four buffers fit any chip's default VMEM limit.
_BLOCK_BYTES = 2 << 20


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
    groups = count_groups(k.shape[1], heads, _BLOCK_BYTES // (4 * key_size * max(value_size, LANES)))
    decay = jnp.exp(g.astype(jnp.float32))
    keys = jnp.stack([q, k], axis=2, dtype=jnp.float32)
    values = jnp.stack(jnp.broadcast_arrays(v, decay[..., None], beta[..., None]), axis=2, dtype=jnp.float32)
    outputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((batch, heads, 1, value_size), state.shape)]

    def block(shape: tuple[int, ...]) -> pl.BlockSpec:
        return pl.BlockSpec((None, shape[1] // groups, *shape[2:]), lambda row, group: (row, group, 0, 0))

    output, state = pl.pallas_call(
        _kernel,
        out_shape=outputs,
        grid=(batch, groups),
        in_specs=[block(x.shape) for x in (keys, values, state)],
        out_specs=[block(x.shape) for x in outputs],
        input_output_aliases={2: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        interpret=current_target().platform == "cpu",
        name="gdn_step",
    )(keys, values, state)
    return output[:, :, 0].astype(v.dtype), state


def _kernel(keys_ref: Ref, values_ref: Ref, state_ref: Ref, output_ref: Ref, new_state_ref: Ref) -> None:
    heads, _, value_size = state_ref.shape
    q, k = (repeat(spread_down(keys_ref[:, i : i + 1], value_size), heads) for i in range(2))
    v, decay, beta = (values_ref[:, i : i + 1] for i in range(3))
    state = state_ref[...] * decay
    state += k * (beta * (v - (state * k).sum(1, keepdims=True)))
    new_state_ref[...] = state
    output_ref[...] = (state * q).sum(1, keepdims=True)
