"""Dropless routed experts.

Experts are split over `tensor × expert × context`. Along the last two, devices hold different tokens, which travel to
their experts and back. Along `tensor`, devices hold the same tokens; each runs its own experts, and the results add up.

Training and prefill sort their tokens by expert for `grouped_matmul`. A decode step has few tokens, which go to every
device and through `decode_experts`.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from kernels_pallas.arrays import pad_to
from kernels_pallas.decode_experts import accepts, decode_experts
from kernels_pallas.decode_experts.tiles import Projection
from kernels_pallas.grouped_matmul import grouped_matmul
from kernels_pallas.grouped_matmul.tiles import running_edges
from maxqwen.distributed.mesh import EXCHANGE, EXPERTS, TOKENS, axis_size, exchange_shards, per_shard
from maxqwen.ops.decoding import differentiated_as, is_decode_step
from maxqwen.ops.exchange import plan_exchange

_ROUND_ROWS = 2**18  # 1 GiB a buffer for the 35B
_SPLIT_ROUND_ROWS = 2**16  # A row is split to save memory, so no buffer may be as large as a whole one of 128K.
# The tokens that `decode_experts` is given at most, counted over the devices that exchange them.
MOST_DECODE_TOKENS = 256
_TILE = 128  # the narrowest matrix that the grouped kernels take without padding it


def rows_per_round(mesh: AbstractMesh) -> int:
    """The rows that a device's experts take at once. More go in several rounds."""
    return _SPLIT_ROUND_ROWS if mesh.shape.get("context", 1) > 1 else _ROUND_ROWS


def routed_experts(
    x: Float[Array, "B T H"],
    experts: Int[Array, "B T k"],
    weights: Float[Array, "B T k"],
    gate_up: Projection,
    down: Projection,
    backend: str,
    quantization: str | None = None,
    scale: float = 1.0,
) -> Float[Array, "B T H"]:
    """The weighted sum of each token's SwiGLU experts. A negative number stands for none.

    `scale` multiplies the adapters' products. Where each expert has several adapters, `experts` numbers those, as for
    `decode_experts`. Derivatives always come from the path that training takes.
    """
    peers = exchange_shards(jax.sharding.get_abstract_mesh())
    grouped: Callable[..., Array] = partial(
        _grouped, peers=peers, backend=backend, quantization=quantization, scale=scale
    )
    decoding = differentiated_as(grouped, partial(_decoding, peers=peers, backend=backend, scale=scale))
    may_decode = is_decode_step(x) and not quantization and accepts(x, gate_up, down, backend=backend)

    def local(x: Array, experts: Array, weights: Array, gate_up: Projection, down: Projection) -> Array:
        if axis_size("tensor") > 1:
            experts = experts - peers * len(down[-1]) * jax.lax.axis_index("tensor")
        tokens = [array.reshape(-1, array.shape[-1]) for array in (x, experts, weights)]
        run = decoding if may_decode and peers * len(tokens[0]) <= MOST_DECODE_TOKENS else grouped
        output = run(*tokens, gate_up, down).reshape(x.shape)
        return jax.lax.psum(output, "tensor") if axis_size("tensor") > 1 else output

    sharded = per_shard(local, (*[P(*TOKENS)] * 3, P(EXPERTS), P(EXPERTS)), P(*TOKENS))
    return sharded(x, experts, weights, gate_up, down)


def _decoding(
    x: Float[Array, "N H"],
    experts: Int[Array, "N k"],
    weights: Float[Array, "N k"],
    gate_up: Projection,
    down: Projection,
    *,
    peers: int,
    backend: str,
    scale: float,
) -> Float[Array, "N H"]:
    if peers > 1:
        x, experts, weights = jax.lax.all_gather((x, experts, weights), EXCHANGE, tiled=True)
        experts = experts - len(down[-1]) * jax.lax.axis_index(EXCHANGE)
    output = decode_experts(x, experts, weights, gate_up, down, scale=scale, backend=backend)
    if peers > 1:
        output = jax.lax.psum_scatter(output, EXCHANGE, tiled=True)
    return output.astype(x.dtype)


def _grouped(
    x: Float[Array, "N H"],
    experts: Int[Array, "N k"],
    weights: Float[Array, "N k"],
    gate_up: Projection,
    down: Projection,
    *,
    peers: int,
    backend: str,
    quantization: str | None,
    scale: float,
) -> Float[Array, "N H"]:
    def project(rows: Array, projection: Projection, sizes: Array) -> Array:
        matrices, *adapter = projection
        by_expert = sizes.reshape(len(matrices), -1).sum(1)
        output = grouped_matmul(rows, matrices, by_expert, backend=backend, quantization=quantization)
        return output + _adapted(rows, *adapter, sizes=sizes, backend=backend) if adapter else output

    def swiglu(rows: Array, weights: Array, sizes: Array, gate_up: Projection, down: Projection) -> Array:
        projected = checkpoint_name(project(rows, gate_up, sizes), "matmul")
        gate, up = jnp.split(projected.astype(jnp.float32), 2, axis=-1)
        # Weighting here, on the narrow side, means that the backward pass never needs the down projection's result.
        return project((jax.nn.silu(gate) * up * weights).astype(rows.dtype), down, sizes)

    def run(x: Float[Array, "N H"], experts: Array, weights: Array, gate_up: Projection, down: Projection) -> Array:
        order, places, sizes = _sort_by_expert(experts, peers * len(down[-1]))
        rows = _spread(x, order, places)
        weights = _spread(weights.reshape(-1, 1), order, places.reshape(-1, 1))
        if peers == 1:
            return _collect(swiglu(rows, weights, sizes, gate_up, down), order, places)
        outward, back, sizes = plan_exchange(sizes, len(rows), len(x) * room_per_token, EXCHANGE)
        return _collect(back(swiglu(outward(rows), outward(weights), sizes, gate_up, down)), order, places)

    own = len(down[0])
    # No token is ever dropped, so a device keeps room for every choice that any peer could send it.
    room_per_token = peers * min(experts.shape[1], own) if peers > 1 else experts.shape[1]
    rounds = -(-len(x) * room_per_token // rows_per_round(jax.sharding.get_abstract_mesh()))
    return _in_rounds(run, rounds, [x, experts, weights], (_scaled(gate_up, scale), _scaled(down, scale)))


def _scaled(projection: Projection, scale: float) -> Projection:
    matrices, *adapter = projection
    return (matrices, adapter[0], adapter[1] * scale) if adapter else projection


def _adapted(
    rows: Float[Array, "M K"], a: Float[Array, "E K r"], b: Float[Array, "E r N"], *, sizes: Array, backend: str
) -> Float[Array, "M N"]:
    """Each row's product with its expert's adapter.

    Neighbouring experts' adapters lie side by side to fill a tile, as one group. A row keeps only its own columns.
    """
    count, inputs, rank = a.shape
    together = math.gcd(count, max(1, _TILE // rank))
    groups = count // together
    a = a.reshape(groups, together, inputs, rank).swapaxes(1, 2).reshape(groups, inputs, -1)
    multiply = partial(grouped_matmul, group_sizes=sizes.reshape(groups, -1).sum(1), backend=backend)
    owners = (jnp.arange(len(rows))[:, None] >= running_edges(sizes)[1:]).sum(1, keepdims=True)
    is_own = owners % together == jnp.arange(together * rank) // rank
    reduced = checkpoint_name(jnp.where(is_own, multiply(rows, a), 0), "matmul")
    return multiply(reduced, b.reshape(groups, together * rank, -1))


def _in_rounds(run: Callable[..., Array], rounds: int, tokens: list[Array], matrices: tuple[Projection, ...]) -> Array:
    """`run(x, experts, weights, *matrices)`, on a part of the tokens at a time. Those added to fill up weigh 0."""
    if rounds == 1:
        return run(*tokens, *matrices)
    x = tokens[0]
    # So that the rounds' gradients are added in FP32.
    wide = jax.tree.map(lambda matrix: matrix.astype(jnp.float32), matrices)

    @jax.checkpoint
    def one_round(part: list[Array]) -> Array:
        return run(*part, *jax.tree.map(lambda matrix: matrix.astype(x.dtype), wide))

    parts = [pad_to(array, rounds, 1).reshape(rounds, -1, array.shape[1]) for array in tokens]
    return jax.lax.map(one_round, parts).reshape(-1, x.shape[1])[: len(x)]


def _sort_by_expert(experts: Int[Array, "N k"], count: int) -> tuple[Array, Array, Array]:
    """The choices in order of expert (those outside 0..count last), each choice's place in it, and the counts."""
    keys = jnp.where((experts >= 0) & (experts < count), experts, count).reshape(-1)
    order = jnp.argsort(keys)
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    sizes = (keys[:, None] == jnp.arange(count)).sum(0, dtype=jnp.int32)
    return order, places.reshape(experts.shape), sizes


# Each of these two is the other's transpose. Saying so keeps both directions gathers; autodiff would scatter-add.
@jax.custom_vjp
def _spread(tokens: Float[Array, "N H"], order: Int[Array, " Nk"], places: Int[Array, "N k"]) -> Float[Array, "Nk H"]:
    return tokens.at[order // places.shape[1]].get(mode="promise_in_bounds")


@jax.custom_vjp
def _collect(rows: Float[Array, "Nk H"], order: Int[Array, " Nk"], places: Int[Array, "N k"]) -> Float[Array, "N H"]:
    return rows.at[places].get(mode="promise_in_bounds").sum(1, dtype=jnp.float32).astype(rows.dtype)


_spread.defvjp(lambda x, *maps: (_spread(x, *maps), maps), lambda maps, grad: (_collect(grad, *maps), None, None))
_collect.defvjp(lambda x, *maps: (_collect(x, *maps), maps), lambda maps, grad: (_spread(grad, *maps), None, None))
