"""On Hopper a block of threads streams one strip of one matrix past all the tokens.

A wgmma has at least 64 rows but may have only 8 columns, so the product is transposed: a strip's 64 outputs are the
rows, and the tokens the columns. Where there are too few strips to fill the card, the inputs are split between blocks
too. Their partial sums are added by whatever reads the result, which needs no kernel of its own.
"""

from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas.arrays import pad_to
from kernels_pallas.hopper import Ref, core_count, hopper_kernel, operand_tiles, span, wait_for_inputs

STRIP = 64  # outputs
STEP = 128  # inputs
BLOCK_BYTES = 100_000  # of shared memory, at most
_CORE_BYTES = 228 * 1024  # of which each block reserves a little over 1 KiB
_TERMS = 3  # bf16 numbers that add up to an FP32 one exactly
_MOST_RESIDENT = 3  # blocks on a core
_LEAST_BUSY = 0.8  # the share of the cores that the blocks must fill


def accepts(x: Array, weights: Sequence[Array]) -> bool:
    """Whether x is bf16 in whole steps, and each matrix has whole strips, or in bf16 a multiple of 8 rows in one."""
    whole = all(len(w) % (8 if len(w) < STRIP and w.dtype == x.dtype else STRIP) == 0 for w in weights)
    return x.dtype == jnp.bfloat16 and x.shape[-1] % STEP == 0 and whole


@jax.jit
def multiply(x: Float[Array, "N K"], weights: Sequence[Float[Array, "_ K"]]) -> list[Float[Array, "N _"]]:
    """`x @ weight.T` for each bf16 weight."""
    tokens = pad_to(x, 8, 1)
    strips = [pl.cdiv(len(weight), STRIP) for weight in weights]
    steps = x.shape[1] // STEP
    cores = core_count()
    splits = next((n for n in range(1, steps) if steps % n == 0 and n * sum(strips) >= _LEAST_BUSY * cores), steps)
    # Blocks that did not fit on the cores would run after the others, too few to keep the memory busy.
    resident = min(pl.cdiv(sum(strips) * splits, cores), _MOST_RESIDENT)
    stages = min(
        steps // splits, min(BLOCK_BYTES, _CORE_BYTES // resident - 1280) // (2 * STEP * (STRIP + len(tokens)))
    )
    dtype = x.dtype if splits == 1 else jnp.float32
    results = hopper_kernel(
        partial(_kernel, splits=splits),
        kernel_name="decode_linear",
        out_type=[jax.ShapeDtypeStruct((splits * len(tokens), count * STRIP), dtype) for count in strips],
        scratch_types=(
            operand_tiles(stages, STRIP, STEP),
            operand_tiles(stages, len(tokens), STEP),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        ),
        grid=(sum(strips) * splits,),
        grid_names=("block",),
    )(tokens, list(weights))
    sums = (reduce(jnp.add, jnp.split(result, splits)) for result in results)
    return [total[: len(x), : len(weight)].astype(x.dtype) for total, weight in zip(sums, weights, strict=True)]


@jax.jit
def multiply_wide(x: Float[Array, "N K"], weight: Float[Array, "outputs K"]) -> Float[Array, "N outputs"]:
    """`x @ weight.T` in FP32, for a small FP32 weight such as a router's."""
    tokens = pad_to(x, 8, 1)
    steps = x.shape[1] // STEP
    result = hopper_kernel(
        _wide_kernel,
        kernel_name="decode_linear_wide",
        out_type=jax.ShapeDtypeStruct((steps * len(tokens), len(weight)), jnp.float32),
        scratch_types=(operand_tiles(_TERMS, STRIP, STEP), operand_tiles(len(tokens), STEP), plgpu.Barrier()),
        grid=(len(weight) // STRIP * steps,),
        grid_names=("block",),
    )(tokens, weight)
    return reduce(jnp.add, jnp.split(result, steps))[: len(x)]


def _kernel(x: Ref, weights: list[Ref], *refs: Ref, splits: int) -> None:
    *outs, strips, tokens, loaded = refs
    block = lax.axis_index("block")
    strip = lax.div(block, splits)
    split = lax.rem(block, splits)
    wait_for_inputs()
    first = 0
    for weight, out in zip(weights, outs, strict=True):
        count = out.shape[1] // STRIP
        run = partial(_stream, x, weight, out, strips, tokens, loaded, strip - first, split)
        pl.when((strip >= first) & (strip < first + count))(run)
        first += count


def _stream(x: Ref, weight: Ref, out: Ref, strips: Ref, tokens: Ref, loaded: Ref, strip: Array, split: Array) -> None:
    """Under a thin matrix, the rest of the strip holds whatever was there. So do the same outputs, which go unread."""
    stages, height, _ = tokens.shape
    steps = x.shape[1] // STEP * height // out.shape[0]
    rows = min(STRIP, weight.shape[0])

    def fetch(step: Array | int, slot: Array | int) -> None:
        inputs = span(split * steps + step, STEP)
        plgpu.copy_gmem_to_smem(weight.at[span(strip, rows), inputs], strips.at[slot, pl.ds(0, rows)], loaded.at[slot])
        plgpu.copy_gmem_to_smem(x.at[:, inputs], tokens.at[slot], loaded.at[slot])

    def accumulate(total: Ref) -> Array:
        def advance(step: Array, slot: Array) -> Array:
            plgpu.barrier_wait(loaded.at[slot])
            plgpu.wgmma(total, strips.at[slot], tokens.at[slot].transpose((1, 0)))
            plgpu.wgmma_wait(0)
            pl.when(step + stages < steps)(partial(fetch, step + stages, slot))
            return jnp.where(slot == stages - 1, 0, slot + 1)

        lax.fori_loop(0, steps, advance, jnp.int32(0))
        return total[...]

    for stage in range(stages):
        fetch(stage, stage)
    _store(out, split, strip, pl.run_scoped(accumulate, plgpu.ACC((STRIP, height))))


def _wide_kernel(x: Ref, weight: Ref, out: Ref, terms: Ref, tokens: Ref, loaded: Ref) -> None:
    """One step of one strip. The weight is cut into bf16 terms, whose products with x are exact."""
    block = lax.axis_index("block")
    steps = x.shape[1] // STEP
    strip = lax.div(block, steps)
    step = lax.rem(block, steps)
    wait_for_inputs()
    plgpu.copy_gmem_to_smem(x.at[:, span(step, STEP)], tokens, loaded)
    rest = plgpu.load(weight.at[span(strip, STRIP), span(step, STEP)], layout=plgpu.Layout.WGMMA, optimized=False)
    for index in range(_TERMS):
        term = rest.astype(x.dtype)
        terms[index] = term
        rest -= term.astype(jnp.float32)
    plgpu.commit_smem()
    plgpu.barrier_wait(loaded)

    def accumulate(total: Ref) -> Array:
        for index in reversed(range(_TERMS)):
            plgpu.wgmma(total, terms.at[index], tokens.transpose((1, 0)))
        return total[...]

    _store(out, step, strip, pl.run_scoped(accumulate, plgpu.ACC((STRIP, tokens.shape[0]))))


def _store(out: Ref, split: Array, strip: Array, product: Array) -> None:
    own = out.at[span(split, product.shape[1]), span(strip, STRIP)]
    own.transpose((1, 0))[...] = plgpu.layout_cast(product.astype(out.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
