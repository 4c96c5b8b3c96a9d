"""The mixture of experts: a router, routed experts and a gated shared expert."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from maxqwen.config.architecture import Architecture, MoEShape
from maxqwen.layers.linear import UNSPLIT, Linear
from maxqwen.layers.mlp import MLP
from maxqwen.layers.weight import declare
from maxqwen.mesh import BATCH, per_shard
from maxqwen.ops import einsum
from maxqwen.ops.experts import routed_experts


class Routing(NamedTuple):
    """One layer's; the model stacks them along a leading axis."""

    experts: Int[Array, "B T k"]  # -1 under padding
    load: Int[Array, " E"]  # tokens that chose each expert


class Router(nnx.Module):
    def __init__(self, hidden: int, shape: MoEShape) -> None:
        self.weight = declare((shape.experts, hidden), (None, None), "router")
        self.top_k = shape.top_k

    def __call__(self, x: Float[Array, "B T H"]) -> tuple[Int[Array, "B T k"], Float[Array, "B T k"]]:
        logits = einsum("bth,eh->bte", x.astype(jnp.float32), self.weight[...])
        # Left to itself, the partitioner gathers every device's rows for top_k.
        top = per_shard(lambda logits: tuple(jax.lax.top_k(logits, self.top_k)), P(BATCH), P(BATCH))
        logits, experts = top(logits)
        # Equal to a softmax over all experts, renormalised over the chosen.
        return experts, jax.nn.softmax(logits)


class Experts(nnx.Module):
    def __init__(self, hidden: int, shape: MoEShape) -> None:
        count, width = shape.experts, shape.expert_width
        self.gate_up_proj = declare((count, hidden, 2 * width), ("experts", "expert_hidden", None))
        self.down_proj = declare((count, width, hidden), ("experts", None, "expert_hidden"))

    def __call__(self, x: Float[Array, "B T H"], experts: Array, weights: Array, backend: str) -> Float[Array, "B T H"]:
        gate_up, down = self.gate_up_proj[...].astype(x.dtype), self.down_proj[...].astype(x.dtype)
        return routed_experts(x, experts, weights, gate_up, down, backend)


class MoE(nnx.Module):
    def __init__(self, architecture: Architecture, backend: str) -> None:
        assert architecture.moe
        self.count = architecture.moe.experts
        self.backend = backend
        self.gate = Router(architecture.hidden_size, architecture.moe)
        self.experts = Experts(architecture.hidden_size, architecture.moe)
        self.shared_expert = MLP(architecture)
        self.shared_expert_gate = Linear(architecture.hidden_size, 1, UNSPLIT)

    def __call__(self, x: Float[Array, "B T H"], live: Bool[Array, "B T"]) -> tuple[Float[Array, "B T H"], Routing]:
        experts, weights = self.gate(x)
        experts = jnp.where(live[..., None], experts, -1)
        shared = jax.nn.sigmoid(self.shared_expert_gate(x).astype(jnp.float32)) * self.shared_expert(x)
        output = (self.experts(x, experts, weights, self.backend) + shared).astype(x.dtype)
        return output, Routing(experts, (experts[..., None] == jnp.arange(self.count)).sum((0, 1, 2)))
