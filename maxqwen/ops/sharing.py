"""Runs a token mixer on a row whose samples share their starts, by spelling the samples out for it.

The mixer gets them in plain rows, a round of a few rows at a time. So it needs no more memory than in a plain pass, and
the loop ends with the last round that holds a sample.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from maxqwen.data.batch import Paths
from maxqwen.distributed.mesh import BATCH, constrain, per_shard

_HEADS = P(BATCH, None, "tensor")
_ROWS = P(BATCH)

type Arrays = tuple[Array, ...]


def mix_along_paths(mix: Callable[..., Array], inputs: Arrays, paths: Paths) -> Float[Array, "B T heads _"]:
    """Gives each token its output of `mix(*inputs, segment_ids)` on whole samples. The third axes are split as heads.

    A token's gradient is the sum, in FP32, over all the samples that hold it.
    """
    # A custom derivative must be handed the weights that `mix` closes over.
    closed, weights = jax.closure_convert(mix, *_round(inputs, paths, 0))
    # Under this name a policy of jax.checkpoint keeps it, and the backward pass then runs the loop only once.
    return checkpoint_name(_mix_rounds(closed, inputs, tuple(weights), paths), "attention")


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix_rounds(mix: Callable[..., Array], inputs: Arrays, weights: Arrays, paths: Paths) -> Array:
    def add_round(number: Array, output: Array) -> Array:
        mixed = mix(*_round(inputs, paths, number), *weights)
        return _scatter(output, _own_places(paths, number, output.shape[1]), mixed, add=False)

    like = jax.eval_shape(mix, *_round(inputs, paths, 0), *weights)
    empty = _zeros((*inputs[0].shape[:2], *like.shape[2:]), like.dtype)
    return jax.lax.fori_loop(0, _used_rounds(paths), add_round, empty)


def _forward(mix: Callable[..., Array], *arguments: Any) -> tuple[Array, Any]:
    return _mix_rounds(mix, *arguments), arguments


def _backward(mix: Callable[..., Array], saved: Any, grad: Array) -> tuple[Arrays, Arrays, None]:
    inputs, weights, paths = saved

    def add_round(number: Array, sums: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        *spelled, segment_ids = _round(inputs, paths, number)
        _, pull_back = jax.vjp(lambda spelled, weights: mix(*spelled, segment_ids, *weights), tuple(spelled), weights)
        input_grads, weight_grads = pull_back(_gather(grad, _own_places(paths, number, grad.shape[1])))
        sources = paths.sources[:, number]
        input_sums = jax.tree.map(lambda total, part: _scatter(total, sources, part, add=True), sums[0], input_grads)
        return input_sums, jax.tree.map(jnp.add, sums[1], weight_grads)

    zeros = tuple(_zeros(x.shape, jnp.float32) for x in inputs), tuple(jnp.zeros_like(x, jnp.float32) for x in weights)
    sums = jax.lax.fori_loop(0, _used_rounds(paths), add_round, zeros)
    input_grads, weight_grads = jax.tree.map(lambda total, x: total.astype(x.dtype), sums, (inputs, weights))
    return input_grads, weight_grads, None


_mix_rounds.defvjp(_forward, _backward)


def _used_rounds(paths: Paths) -> Array:
    """The most of any shard, since a mixer may exchange data between them."""
    return (paths.segment_ids[:, :, 0, 0] != 0).sum(1).max()


def _round(inputs: Arrays, paths: Paths, number: Array | int) -> Arrays:
    """The inputs of a round's plain rows, and their segment ids."""
    segment_ids = jax.lax.collapse(paths.segment_ids[:, number], 0, 2)
    return *(_gather(x, paths.sources[:, number]) for x in inputs), constrain(segment_ids, BATCH)


def _own_places(paths: Paths, number: Array, length: int) -> Int[Array, "B rows L"]:
    """Of a token's copies, one gives it its output. The others point past the end of the row."""
    return jnp.where(paths.is_own[:, number], paths.sources[:, number], length)


def _zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    return constrain(jnp.zeros(shape, dtype), *_HEADS)


def _gather(x: Float[Array, "B T ..."], places: Int[Array, "B rows L"]) -> Float[Array, "B*rows L ..."]:
    def local(x: Array, places: Array) -> Array:
        taken = jax.vmap(lambda row, at: row.at[at].get(mode="fill", fill_value=0))(x, places)
        return jax.lax.collapse(taken, 0, 2)

    return per_shard(local, (_HEADS, _ROWS), _HEADS)(x, places)


def _scatter(x: Float[Array, "B T ..."], places: Int[Array, "B rows L"], values: Array, *, add: bool) -> Array:
    def into_row(row: Array, at: Array, values: Array) -> Array:
        return row.at[at].add(values, mode="drop") if add else row.at[at].set(values, mode="drop")

    def local(x: Array, places: Array, values: Array) -> Array:
        return jax.vmap(into_row)(x, places, values.reshape(*places.shape, *x.shape[2:]).astype(x.dtype))

    return per_shard(local, (_HEADS, _ROWS, _HEADS), _HEADS)(x, places, values)
