"""What the Hopper kernels share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from kernels_pallas.private_jax import ask_ptxas_once, leave_kernels_unnumbered
from kernels_pallas.target import current_target

ask_ptxas_once()
leave_kernels_unnumbered()

type Ref = Any

SWIZZLE = plgpu.SwizzleTransform(128)  # type: ignore[abstract]
_INTERPRETED_CORES = 4
# How `launch` runs a kernel on CPU, as `cpu_interpreter(kernel, *arguments)`. The tests supply one.
cpu_interpreter: Callable[..., Any] | None = None


def core_count() -> int:
    """The number of streaming multiprocessors on the target, or a small number when interpreting."""
    if current_target().platform == "cpu":
        return _INTERPRETED_CORES
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device and device.num_cores) or jax.devices()[0].core_count


def require_bf16(x: Array) -> None:
    """Raises ValueError unless `x` is bf16."""
    if x.dtype != jnp.bfloat16:
        raise ValueError(f"the gpu backend takes bfloat16, not {x.dtype}; use backend='xla'")


def operand_tiles(*shape: int, dtype: DTypeLike = jnp.bfloat16) -> Any:
    """Shared memory in the layout that wgmma reads. Its slices, and copies into it, start at multiples of 8 rows."""
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, SWIZZLE))


def hopper_kernel(body: Callable[..., None], **options: Any) -> Callable[..., Any]:
    """`plgpu.kernel` with explicit layouts, interpreted on CPU.

    The interpreter holds one of XLA's threads for each warpgroup. With few cores, set JAX_NUM_CPU_DEVICES=8.
    """
    return plgpu.kernel(
        body,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True),
        interpret=plgpu.InterpretGPUParams() if current_target().platform == "cpu" else None,
        **options,
    )


def launch(
    body: Callable[..., None],
    name: str,
    outputs: Any,
    scratch: Any = (),
    *,
    blocks: int,
    warpgroups: int,
) -> Callable[..., Any]:
    """As `hopper_kernel`, but nothing orders a warpgroup's four warps except the barriers that `body` asks for."""
    kernel = plgpu.kernel(
        body,
        out_type=outputs,
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=8192,  # Enough to sum 64 columns over the warps in one go.
            unsafe_no_auto_barriers=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )
    if current_target().platform != "cpu":
        return kernel
    if cpu_interpreter is None:
        raise ValueError(f"the gpu backend of {name} needs a Hopper GPU; on CPU, use backend='xla'")
    return partial(cpu_interpreter, kernel)


def wait_for_inputs() -> None:
    """Must come before a kernel first touches global memory. The kernel is then launched while the last one ends."""
    if current_target().platform != "cpu":
        plgpu.griddepcontrol_wait()


def span(index: Array | int, size: int) -> Any:
    """The slice that is number `index` among consecutive slices of this size."""
    return pl.ds(index * size, size)


def row_numbers(shape: tuple[int, ...]) -> Array:
    """The matrix whose entry [i, j] is i, in the layout of a wgmma's result."""
    return plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=plgpu.Layout.WGMMA)


def column_numbers(shape: tuple[int, ...]) -> Array:
    """The matrix whose entry [i, j] is j, in the layout of a wgmma's result."""
    return plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=plgpu.Layout.WGMMA)


def zero_rows_outside(block: Any, start: Array | int, stop: Array) -> None:
    """Rewrites shared memory, 64 columns at a time to spare registers."""
    rows = row_numbers((block.shape[0], 64))
    for column in range(0, block.shape[1], 64):
        part = block.at[:, pl.ds(column, 64)]
        part[...] = jnp.where((rows >= start) & (rows < stop), part[...], 0)
