"""The gated delta rule on TPU: lays the inputs out for the kernels of tpu_chunk.py and launches them."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from kernels_pallas.gdn import tpu_chunk
from kernels_pallas.gdn.chunked import forget_at_restarts, split_cumsum
from kernels_pallas.gdn.tpu_chunk import CHUNK
from kernels_pallas.gdn.tpu_tiles import LANES, count_groups
from kernels_pallas.target import current_target

# A head is a chain of dependent products; several in one grid step hide each other's latency.
HEADS_PER_STEP = 4

type Shaped = Array | jax.ShapeDtypeStruct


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
    """`reference.scan` for bf16 or FP32 inputs. Zeros fill the last chunk and the heads, and change nothing."""
    dtype = jnp.result_type(q, k, v)
    if dtype not in (jnp.bfloat16, jnp.float32):
        raise ValueError(f"the tpu backend takes bfloat16 or float32 inputs, not {dtype}")
    batch, length, heads, value_size = v.shape
    key_size = k.shape[-1]

    def flat(x: Array) -> Array:
        x = _pad(x.astype(dtype), (1, CHUNK, 1, LANES))
        return x.reshape(*x.shape[:2], -1)

    g, beta = (_pad(x, (1, CHUNK, 1)).reshape(batch, -1, CHUNK, heads).mT for x in (forget_at_restarts(g, runs), beta))
    gates = jnp.stack([*split_cumsum(g), beta], axis=-2)
    output, state = _scan(flat(q), flat(k), flat(v), gates, _pad(state, (1, 1, LANES, LANES)))
    output = output.reshape(*output.shape[:2], heads, -1)[:, :length, :, :value_size]
    return output.astype(v.dtype), state[..., :key_size, :value_size]


def _pad(x: Array, multiples: Sequence[int]) -> Array:
    return jnp.pad(x, [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)])


@jax.custom_vjp
def _scan(q: Array, k: Array, v: Array, gates: Array, state: Array) -> tuple[Array, Array]:
    output, state = _launch(tpu_chunk.forward, "gdn_forward", (q, k, v, gates, state), (v, state))
    return output, state


def _scan_and_save(q: Array, k: Array, v: Array, gates: Array, state: Array) -> tuple[tuple[Array, Array], tuple]:
    saved = [
        jax.ShapeDtypeStruct((*gates.shape[:3], *tile), dtype)
        for tile, dtype in (
            (state.shape[2:], v.dtype),
            ((CHUNK, CHUNK), jnp.float32),
            ((CHUNK, state.shape[3]), jnp.float32),
        )
    ]
    output, state, *kept = _launch(tpu_chunk.forward, "gdn_forward_saving", (q, k, v, gates, state), (v, state, *saved))
    return (output, state), (q, k, gates, *kept)


def _scan_backward(residuals: tuple, cotangents: tuple[Array, Array]) -> tuple[Array, ...]:
    q, k, gates = residuals[:3]
    d_output, d_state = cotangents
    outputs = (q, k, d_output, gates, d_state)
    return tuple(_launch(tpu_chunk.backward, "gdn_backward", (*residuals, *cotangents), outputs, reverse=True))


_scan.defvjp(_scan_and_save, _scan_backward)


def _launch(
    kernel: Callable[..., None], name: str, inputs: Sequence[Array], outputs: Sequence[Shaped], reverse: bool = False
) -> list[Array]:
    """Runs the kernel over (row, group of heads, chunk). The first input is q and the last is shaped as the state."""
    batch, heads, key_size, value_size = inputs[-1].shape
    chunks, key_heads = inputs[0].shape[1] // CHUNK, inputs[0].shape[2] // key_size
    groups = count_groups(key_heads, heads, HEADS_PER_STEP * LANES**2 // (key_size * value_size))

    def chunk(step: Array) -> Array:
        return chunks - 1 - step if reverse else step

    def block(x: Shaped) -> pl.BlockSpec:
        if x.ndim == 3:  # [B, T, heads * size]
            return pl.BlockSpec((None, CHUNK, x.shape[2] // groups), lambda b, h, step: (b, chunk(step), h))
        tiles = (heads // groups, *x.shape[-2:])
        if x.ndim == 4:  # [B, Hv, K, V]
            return pl.BlockSpec((None, *tiles), lambda b, h, step: (b, h, 0, 0))
        return pl.BlockSpec((None, None, *tiles), lambda b, h, step: (b, chunk(step), h, 0, 0))

    return pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
        grid=(batch, groups, chunks),
        in_specs=[block(x) for x in inputs],
        out_specs=[block(x) for x in outputs],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        interpret=current_target().platform == "cpu",
        name=name,
    )(*inputs)
