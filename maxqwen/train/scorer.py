"""The log-probs of a batch under some weights: for a loss, a KL reference, the parity check or a validation."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Lowered
from jaxtyping import Array, Float, Int

from maxqwen.data.batch import Batch
from maxqwen.distributed.mesh import lower, row_sharding
from maxqwen.layers.moe import Routing
from maxqwen.model import Model
from maxqwen.ops.entropy import token_entropy
from maxqwen.ops.logprobs import token_logprobs
from maxqwen.train.workload import Passes


class Scores(NamedTuple):
    """What one forward pass says about a batch. `logprobs` and `entropy` are 0 where a token is not scored."""

    logprobs: Float[Array, "B T"]
    entropy: Float[Array, "B T"]  # without a gradient
    differentiable_entropy: Callable[[], Float[Array, "B T"]]  # takes another pass through the head
    hidden: Float[Array, "B T H"]
    routing: Routing | None


def score(model: Model, batch: Batch, temperature: float = 1.0, replay: bool = False) -> Scores:
    """Runs the model on the batch. With `replay`, an MoE uses the experts that the sampler chose."""
    execution = model.execution
    hidden, routing = model.hidden_states(batch, replay=replay)
    logprobs, entropy = token_logprobs(
        hidden, model.head, batch.targets, batch.scored, temperature, execution.remat, execution.kernels
    )
    return Scores(logprobs, entropy, lambda: token_entropy(hidden, model.head, temperature), hidden, routing)


class Scorer:
    """`score` as a compiled program that gives the log-probs alone."""

    def __init__(
        self, mesh: Mesh, temperature: float = 1.0, replay: bool = False, passes: Passes | None = None
    ) -> None:
        def logprobs(model: Model, batch: Batch) -> Array:
            return score(passes.applied_to(model) if passes else model, batch, temperature, replay).logprobs

        def load(model: Model, batch: Batch) -> Array:
            routing = (passes.applied_to(model) if passes else model).hidden_states(batch)[1]
            assert routing
            return routing.load.sum(0)

        self.mesh = mesh
        self._program = jax.jit(logprobs, out_shardings=row_sharding(mesh))
        self._load_program = jax.jit(load, out_shardings=NamedSharding(mesh, P()))

    def __call__(self, model: Model, batch: Batch) -> Float[Array, "B T"]:
        # Without its signals, every batch of a run has the same structure, and so the same program.
        with jax.set_mesh(self.mesh):
            return self._program(model, batch._replace(signals={}))

    def expert_load(self, model: Model, batch: Batch) -> Int[Array, " E"]:
        """How many of the batch's tokens choose each expert of an MoE, summed over its layers."""
        with jax.set_mesh(self.mesh):
            return self._load_program(model, batch._replace(signals={}))

    def lower_expert_load(self, shapes: Model, batch: Batch) -> Lowered:
        """The program of `expert_load`, from shapes alone."""
        return lower(self._load_program, self.mesh, shapes, batch._replace(signals={}))

    def lower(self, shapes: Model, batch: Batch) -> Lowered:
        """The program, from shapes alone."""
        return lower(self._program, self.mesh, shapes, batch._replace(signals={}))
