"""Dropless routed experts.

Experts are split over `tensor × expert`. Along `expert`, devices hold different tokens, which travel to their
experts and back. Along `tensor`, devices hold the same tokens; each runs its own experts and the results are summed.
"""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from kernels_pallas.grouped_matmul import grouped_matmul
from maxqwen.mesh import BATCH, EXPERTS, axis_size, per_shard
from maxqwen.ops.exchange import plan_exchange

# Every expert's matrix, and after it the two of an adapter if there is one.
Projection = tuple[Float[Array, "E inputs outputs"], ...]


def routed_experts(
    x: Float[Array, "B T H"],
    experts: Int[Array, "B T k"],
    weights: Float[Array, "B T k"],
    gate_up: Projection,
    down: Projection,
    backend: str,
) -> Float[Array, "B T H"]:
    """The weighted sum of each token's SwiGLU experts. An expert number of -1 stands for none."""

    def project(rows: Array, projection: Projection, sizes: Array) -> Array:
        multiply = partial(grouped_matmul, group_sizes=sizes, backend=backend)
        output = multiply(rows, projection[0])
        return output + reduce(multiply, projection[1:], rows) if projection[1:] else output

    def swiglu(rows: Array, weights: Array, sizes: Array, gate_up: Projection, down: Projection) -> Array:
        projected = checkpoint_name(project(rows, gate_up, sizes), "matmul")
        gate, up = jnp.split(projected.astype(jnp.float32), 2, axis=-1)
        # Weighting here, on the narrow side, means that the backward pass never needs the down projection's result.
        return project((jax.nn.silu(gate) * up * weights).astype(rows.dtype), down, sizes)

    def local(x: Array, experts: Array, weights: Array, gate_up: Projection, down: Projection) -> Array:
        top_k, count = experts.shape[-1], len(gate_up[0]) * axis_size("expert")
        if axis_size("tensor") > 1:
            experts = experts - count * jax.lax.axis_index("tensor")
        order, places, sizes = _sort_by_expert(experts.reshape(-1, top_k), count)
        rows = _spread(x.reshape(-1, x.shape[-1]), order, places)
        weights = _spread(weights.reshape(-1, 1), order, places.reshape(-1, 1))
        if axis_size("expert") == 1:
            rows = swiglu(rows, weights, sizes, gate_up, down)
        else:
            outward, back, sizes = plan_exchange(sizes, len(rows), top_k, "expert")
            rows = back(swiglu(outward(rows), outward(weights), sizes, gate_up, down))
        output = _collect(rows, order, places).reshape(x.shape)
        return jax.lax.psum(output, "tensor") if axis_size("tensor") > 1 else output

    sharded = per_shard(local, (P(BATCH), P(BATCH), P(BATCH), P(EXPERTS), P(EXPERTS)), P(BATCH))
    return sharded(x, experts, weights, gate_up, down)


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
