"""A linear layer that computes in its input's dtype."""

from functools import reduce

import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from maxqwen.layers.lora import Adapter
from maxqwen.layers.weight import declare
from maxqwen.ops import einsum
from maxqwen.ops.decoding import has_linear_kernel, multiply_few
from maxqwen.ops.quantized import quantized_linear

# The axes of the weight, [outputs, inputs].
FROM_HIDDEN = ("width", "hidden")
TO_HIDDEN = ("hidden", "width")
UNSPLIT = (None, "hidden")
_MOST_FUSED_RANK = 16


class Linear(nnx.Module):
    """A matmul with an optional bias, LoRA adapter and quantisation. The weight is [outputs, inputs]."""

    def __init__(self, inputs: int, outputs: int, axes: tuple[str | None, str], *, bias: bool = False) -> None:
        self.weight = declare((outputs, inputs), axes)
        self.bias = declare((outputs,), (None,), "zeros") if bias else None
        self.weight_lora: Adapter | None = nnx.data(None)
        self.quantization: str | None = None
        self.backend = "xla"

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        if outputs := decode_linears(x, self):
            return outputs[0]
        weight = self.weight[...].astype(x.dtype)
        if self.quantization:
            y = quantized_linear(x, weight, self.weight.axes, self.quantization)
        else:
            y = einsum("...i,oi->...o", x, weight)
        return self._with_adapter_and_bias(x, checkpoint_name(y, "matmul"))

    def halves(
        self, x: Float[Array, "B T inputs"], heads: int, *, decoding: bool
    ) -> list[Float[Array, "B T heads half"]]:
        """The first and the second half of each head's outputs.

        XLA's GPU code for two slices of one product is slow, so each half gets a matmul. That copies the weight, which
        does not pay in decoding.
        """
        tokens = x.shape[:2]
        if decoding or self.quantization or self.weight_lora or self.bias is not None:
            return jnp.split(self(x).reshape(*tokens, heads, -1), 2, axis=-1)
        weight = self.weight[...].reshape(heads, 2, -1, x.shape[-1])
        weights = (weight[:, half].reshape(-1, x.shape[-1]).astype(x.dtype) for half in range(2))
        return [checkpoint_name(einsum("bti,oi->bto", x, w), "matmul").reshape(*tokens, heads, -1) for w in weights]

    def _factors(self, dtype: DTypeLike) -> tuple[Array, ...]:
        return self.weight_lora.factors(dtype) if self.weight_lora else ()

    def _with_adapter_and_bias(self, x: Array, y: Array) -> Array:
        if factors := self._factors(x.dtype):
            y += einsum("...r,or->...o", einsum("...i,ri->...r", x, factors[0]), factors[1])
        return self._with_bias(y)

    def _with_bias(self, y: Array) -> Array:
        return y if self.bias is None else (y + self.bias[...]).astype(y.dtype)


def decode_linears(x: Float[Array, "B T inputs"], *layers: Linear) -> list[Float[Array, "B T outputs"]] | None:
    """Each layer's output from one kernel, adapters included. None unless this is a decode step that has the kernel."""
    factors = [layer._factors(x.dtype) for layer in layers]
    weights = [layer.weight[...].astype(x.dtype) for layer in layers] + [pair[0] for pair in factors if pair]
    if any(layer.quantization for layer in layers) or not has_linear_kernel(x, weights, layers[0].backend):
        return None
    products = multiply_few(x, weights)
    reduced = iter(products[len(layers) :])
    return [
        layer._with_bias(y + _expand(next(reduced), pair[1]) if pair else y)
        for layer, y, pair in zip(layers, products, factors, strict=False)
    ]


def _expand(reduced: Float[Array, "B T rank"], b: Float[Array, "outputs rank"]) -> Float[Array, "B T outputs"]:
    """An adapter's second product. At a low rank it is written out, so that XLA fuses it into what reads it."""
    rank = b.shape[1]
    if rank > _MOST_FUSED_RANK:
        return einsum("...r,or->...o", reduced, b)
    wide = reduced.astype(jnp.float32)
    return reduce(jnp.add, (wide[..., r, None] * b[:, r] for r in range(rank))).astype(reduced.dtype)


def fused_linears(x: Float[Array, "... inputs"], *layers: Linear) -> list[Float[Array, "... outputs"]]:
    """Computes each layer's output with one matmul. That suits thin layers of one shape, whose cost is reading `x`."""
    assert not any(layer.quantization for layer in layers)
    weight = jnp.stack([layer.weight[...] for layer in layers], axis=1).reshape(-1, x.shape[-1]).astype(x.dtype)
    y = checkpoint_name(einsum("...i,oi->...o", x, weight), "matmul").reshape(*x.shape[:-1], -1, len(layers))
    return [layer._with_adapter_and_bias(x, y[..., n]) for n, layer in enumerate(layers)]
