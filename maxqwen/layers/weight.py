"""Layers declare weights as shapes; values come later, straight into their shards."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from maxqwen.distributed.mesh import Rules

Kind = Literal["matrix", "adapter", "router", "taps", "zeros", "ones", "decay"]
# Only these are rounded to the compute dtype, and only they decay. The rest are small and stay FP32.
MATRICES = ("matrix", "adapter")


def declare(shape: tuple[int, ...], axes: tuple[str | None, ...], kind: Kind = "matrix") -> nnx.Param:
    """A weight that has a shape and no values yet. `axes` names each dimension for the sharding rules."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), axes=axes, kind=kind)


def map_weights[Tree](function: Callable[[str, nnx.Param], Any], tree: Tree) -> Tree:
    """A copy of `tree` in which each weight's value is `function(its dotted path, the weight)`. None stays None."""

    def replace(path: tuple[Any, ...], weight: nnx.Param) -> nnx.Param:
        if weight.get_value() is None:
            return weight
        value = function(_dotted(path), weight)
        return jax.tree.map(lambda _: value, weight)

    return jax.tree.map_with_path(replace, tree, is_leaf=is_weight)


def with_weights[Tree](shapes: Tree, weights: Mapping[str, Any]) -> Tree:
    """Undoes `named_weights`."""
    return map_weights(lambda name, _: weights[name], shapes)


def named_weights(tree: Any) -> dict[str, Any]:
    """The value of each weight in `tree` by its dotted path, leaving out those that are None."""
    weights = jax.tree.leaves_with_path(tree, is_leaf=is_weight)
    return {_dotted(path): weight.get_value() for path, weight in weights if weight.get_value() is not None}


def _dotted(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def is_weight(node: Any) -> bool:
    """Whether a node of a tree is a weight. Pass it as `is_leaf` to keep a weight's metadata with its value."""
    return isinstance(node, nnx.Param)


def storage_dtype(weight: nnx.Param, compute_dtype: DTypeLike) -> DTypeLike:
    """The dtype in which a weight is kept: `compute_dtype` for matrices, and FP32 for the rest."""
    return compute_dtype if weight.kind in MATRICES else jnp.float32


def weight_sharding(weight: nnx.Param, mesh: Mesh | AbstractMesh, rules: Rules) -> NamedSharding:
    """How a weight is split over the mesh under these rules. An axis that stacks periods is not split."""
    stacked = [None] * (weight.get_value().ndim - len(weight.axes))
    return NamedSharding(mesh, P(*stacked, *(rules.get(axis) for axis in weight.axes)))


def place[Tree](tree: Tree, mesh: Mesh | AbstractMesh, rules: Rules, dtype: DTypeLike = jnp.float32) -> Tree:
    """The shapes of `tree` with their shardings, and with matrices in `dtype`."""

    def placed(_: str, weight: nnx.Param) -> jax.ShapeDtypeStruct:
        sharding = weight_sharding(weight, mesh, rules)
        return jax.ShapeDtypeStruct(weight.get_value().shape, storage_dtype(weight, dtype), sharding=sharding)

    return map_weights(placed, tree)


def shardings_of(tree: Any) -> Any:
    """The tree with each array replaced by its sharding."""
    return jax.tree.map(lambda leaf: leaf.sharding, tree)
