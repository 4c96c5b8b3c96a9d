"""From a step's samples to updated weights, unless the trainer disagrees with the sampler about them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.stages import Lowered
from jaxtyping import Array, Bool, Float

from maxqwen.batch import Batch, Sample
from maxqwen.config.schema import Config
from maxqwen.errors import RunError
from maxqwen.layers.moe import Routing
from maxqwen.layers.weight import place
from maxqwen.learner import Learner
from maxqwen.mesh import TRAINER_RULES, lower, row_sharding, shaped_rows
from maxqwen.model import Model
from maxqwen.ops.logprobs import token_logprobs
from maxqwen.rl.objectives import policy_loss
from maxqwen.rl.packing import Packer

# Rounding alone gives about 0.01 in bf16 and 1e-6 in FP32.
_DEFAULT_GAP_LIMITS = {"bfloat16": 0.1, "float32": 1e-3}


class PolicyBatch(NamedTuple):
    batch: Batch
    reference_logprobs: Float[Array, "B T"] | None
    # NaN in a step's first update, which computes them itself and so needs no pass of its own.
    old_logprobs: Float[Array, "B T"]


class Policy:
    def __init__(self, shapes: Model, mesh: Mesh, config: Config, packer: Packer) -> None:
        self._shapes, self._mesh, self._config, self._packer = shapes, mesh, config, packer
        self._gap_limit = config.rl.max_logprob_gap or _DEFAULT_GAP_LIMITS[shapes.execution.dtype]
        updates = config.steps * config.rl.updates_per_step
        self.learner = Learner(shapes, mesh, partial(_loss, config), config.optimizer, updates)
        self.reference: Model | None = None
        self.reference_program = jax.jit(
            lambda model, batch: score(model, batch, config.rollout.temperature, config.rl.routing_replay)[0],
            out_shardings=row_sharding(mesh),
        )

    def lower(self) -> Iterator[tuple[str, Lowered]]:
        """The programs, from shapes alone."""
        two, architecture = np.array([-1, 0]), self._shapes.architecture
        moe, depth = architecture.moe, len(architecture.layer_types)
        sample = Sample(two, two, two, two, two, np.zeros((2, depth, moe.top_k), np.int16) if moe else None)
        packed = self._packer([[sample] * self._config.rl.group_size])[0]
        batch, logprobs = shaped_rows((packed, packed.sampler_logprobs), self._mesh)
        yield from self.learner.lower(PolicyBatch(batch, logprobs if self._config.rl.kl_beta else None, logprobs))
        if self._config.rl.kl_beta:
            reference = place(self._shapes, self._mesh, TRAINER_RULES, self._shapes.execution.dtype)
            yield "reference", lower(self.reference_program, self._mesh, reference, batch)

    def update(self, groups: Sequence[Sequence[Sample]], version: int) -> dict[str, float]:
        """`version` is the number of steps that the weights have had; the samples must come from those weights."""
        samples = [sample for group in groups for sample in group]
        if stale := {int(sample.versions[-1]) for sample in samples} - {version}:
            raise RunError(f"the sampler used the weights of step {min(stale)}, not {version}: a sync was skipped")
        batches = self._prepare(groups)
        sequences = max(1, sum(bool(sample.loss_weights.any()) for sample in samples))
        updates = []
        for number in range(self._config.rl.updates_per_step):
            gradient = self.learner.accumulate(batches)
            sums = gradient.sums
            if number == 0:
                metrics = _sampled_token_metrics(sums, sum(item.batch.tokens.size for item in batches))
                self._check_gap(metrics["policy/logprob_gap"], version)
                olds = jax.device_put(gradient.outputs, row_sharding(self._mesh))
                batches = [item._replace(old_logprobs=old) for item, old in zip(batches, olds, strict=True)]
            means = {name: total / max(sums["trained"], 1) for name, total in sums.items() if "/" in name}
            updates.append(means | self.learner.update(gradient, sequences))
            del gradient  # as large as the model
        return metrics | {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}

    def _prepare(self, groups: Sequence[Sequence[Sample]]) -> list[PolicyBatch]:
        prepared = []
        for packed in self._packer(groups):
            unknown = np.full(packed.tokens.shape, np.nan, np.float32)
            batch, old = jax.device_put((packed, unknown), row_sharding(self._mesh))
            with jax.set_mesh(self._mesh):
                reference = None if self.reference is None else self.reference_program(self.reference, batch)
            prepared.append(PolicyBatch(batch, reference, old))
        return prepared

    def _check_gap(self, gap: float, version: int) -> None:
        if not gap <= self._gap_limit:
            raise RunError(
                f"step {version + 1}: sampler and trainer disagree, so the run stops before the update. "
                f"policy/logprob_gap is {gap:.3g}, above rl.max_logprob_gap={self._gap_limit:g}. "
                "Check that the sampler got the latest weights. To find a kernel or layout at fault, run one step "
                "with model.kernels=xla, then with model.compute_dtype=float32, then on a simpler rollout.mesh"
            )


def score(model: Model, batch: Batch, temperature: float, replay: bool = False) -> tuple[Array, Array, Routing | None]:
    """The log-prob and entropy at each sampled token."""
    hidden, routing = model.hidden_states(batch, replay=replay)
    logprobs, entropy = token_logprobs(hidden, model.head, batch.targets, _sampled(batch), temperature)
    return logprobs, entropy, routing


def _sampled(batch: Batch) -> Bool[Array, "B T"]:
    return batch.layout.live & (batch.versions >= 0)


def _loss(config: Config, model: Model, item: PolicyBatch) -> tuple[Array, tuple[dict[str, Array], Array]]:
    batch, sampled = item.batch, _sampled(item.batch)
    logprobs, entropy, routing = score(model, batch, config.rollout.temperature, config.rl.routing_replay)
    old = jnp.where(jnp.isnan(item.old_logprobs), jax.lax.stop_gradient(logprobs), item.old_logprobs)
    loss, sums = policy_loss(logprobs, old, item.reference_logprobs, batch, config.rl)
    sums |= {
        "gap": jnp.where(sampled, jnp.abs(old - batch.sampler_logprobs), 0).sum(),
        "entropy": entropy.sum(),
        "sampled": sampled.sum(),
        "trained": (batch.loss_weights > 0).sum(),
        "live": batch.layout.live.sum(),
    }
    if routing:
        sums["load"] = routing.load
        if batch.experts is not None:
            same = jnp.sort(jnp.moveaxis(routing.experts, 0, 2)) == jnp.sort(batch.experts)
            sums["agreement"] = jnp.where(sampled, same.all(-1).mean(-1), 0).sum()
    return loss, (sums, old)


def _sampled_token_metrics(sums: dict[str, np.ndarray], room: int) -> dict[str, float]:
    metrics = {
        "policy/logprob_gap": sums["gap"] / sums["sampled"],
        "policy/entropy": sums["entropy"] / sums["sampled"],
        "trainer/tokens": sums["live"],
        "trainer/row_fill": sums["live"] / room,
    }
    if "load" in sums:
        metrics["moe/peak_load"] = sums["load"].max() / sums["load"].mean()
    if "agreement" in sums:
        metrics["moe/routing_agreement"] = sums["agreement"] / sums["sampled"]
    return {name: float(value) for name, value in metrics.items()}
