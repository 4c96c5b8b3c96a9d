"""LoRA: two thin matrices beside a frozen one. They are applied unmerged, in the trainer and the engine alike."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from maxqwen.config.schema import LoRAConfig
from maxqwen.layers.weight import declare, is_weight, map_weights, named_weights
from maxqwen.ops import einsum


class Adapter(nnx.Module):
    """The two LoRA matrices of one weight, laid out as it is: [outputs, inputs], or [experts, inputs, outputs]."""

    def __init__(self, weight: nnx.Param, config: LoRAConfig) -> None:
        *experts, rows, columns = weight.get_value().shape
        *expert_axes, row_axis, column_axis = weight.axes
        left = (*experts, rows, config.rank), (*expert_axes, row_axis, None)
        right = (*experts, config.rank, columns), (*expert_axes, None, column_axis)
        first, second = (left, right) if experts else (right, left)
        self.a = declare(*first, "adapter")
        self.b = declare(*second, "adapter")
        self.scale = config.alpha / config.rank

    def factors(self, dtype: Any) -> tuple[Array, ...]:
        """The matrices that an input meets in turn. There are none while the adapter is off."""
        if self.a.get_value() is None:
            return ()
        # Rounded before it is scaled, since the engine is given the rounded one.
        return self.a[...].astype(dtype), self.b[...].astype(dtype) * self.scale


def attach(layer: nnx.Module, config: LoRAConfig) -> None:
    """Gives an adapter to each weight NAME within `layer` that has a place NAME_lora for one."""
    for _, module in list(nnx.iter_modules(layer)):
        for place in [name for name in vars(module) if name.endswith("_lora")]:
            setattr(module, place, Adapter(getattr(module, place.removesuffix("_lora")), config))


def split[Tree](tree: Tree) -> tuple[Tree, Tree | None]:
    """What trains and what is frozen, each with None for the other's weights. Without adapters, everything trains."""
    if not any(is_adapter(name) for name in named_weights(tree)):
        return tree, None
    adapters = map_weights(lambda name, weight: weight.get_value() if is_adapter(name) else None, tree)
    return adapters, map_weights(lambda name, weight: None if is_adapter(name) else weight.get_value(), tree)


def join[Tree](trained: Tree, frozen: Tree | None) -> Tree:
    """Undoes `split`."""

    def either(one: nnx.Param, other: nnx.Param) -> nnx.Param:
        return other if one.get_value() is None else one

    return trained if frozen is None else jax.tree.map(either, trained, frozen, is_leaf=is_weight)


def is_adapter(name: str) -> bool:
    """Whether a weight's dotted name is that of a LoRA matrix."""
    return name.endswith(("_lora.a", "_lora.b"))


@jax.jit
def merged(weight: Array, a: Array, b: Array, scale: float) -> Array:
    """The weight with its adapter's product added, in FP32."""
    a = a.astype(jnp.float32)
    b = b.astype(jnp.float32)
    return weight + scale * einsum("eir,ero->eio" if weight.ndim == 3 else "ri,or->oi", a, b)
