"""A linear layer's 8-bit product on a mesh. Each device takes the scales from its own part of the operands."""

import jax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from kernels_pallas.fp8 import quantized_matmul
from maxqwen.distributed.mesh import TOKENS, axis_size, per_shard


def quantized_linear(
    x: Float[Array, "B T inputs"],
    weight: Float[Array, "outputs inputs"],
    axes: tuple[str | None, ...],
    quantization: str,
) -> Float[Array, "B T outputs"]:
    """Computes `x @ weight.T` from 8-bit operands. `axes` names the weight's dimensions for the sharding rules."""
    outputs, inputs = ("tensor" if axis == "width" and axis_size("tensor") > 1 else None for axis in axes)

    def local(x: Array, weight: Array) -> Array:
        y = quantized_matmul(x.reshape(-1, x.shape[-1]), weight, quantization).reshape(*x.shape[:2], -1)
        return jax.lax.psum(y, inputs) if inputs else y

    return per_shard(local, (P(*TOKENS, inputs), P(outputs, inputs)), P(*TOKENS, outputs))(x, weight)
