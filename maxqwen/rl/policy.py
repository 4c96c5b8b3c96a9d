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

from maxqwen.config.schema import Config
from maxqwen.data.batch import Batch, Sample
from maxqwen.distributed.mesh import fetch, lower, put, row_sharding, shaped_rows
from maxqwen.engine.sync import to_compute_dtype
from maxqwen.errors import RunError
from maxqwen.layers import lora
from maxqwen.layers.moe import Routing
from maxqwen.layers.weight import shardings_of
from maxqwen.model import Model, placed_for_training
from maxqwen.ops.logprobs import token_logprobs
from maxqwen.rl.objectives import policy_loss, second_moment_mask
from maxqwen.rl.packing import Packer
from maxqwen.train.learner import Learner

# Rounding alone gives about 0.01 in bf16 and 1e-6 in FP32.
_DEFAULT_GAP_LIMITS = {"bfloat16": 0.1, "float32": 1e-3}


class PolicyBatch(NamedTuple):
    batch: Batch
    reference_logprobs: Float[Array, "B T"] | None
    # The sampler's if samples may be stale. Otherwise NaN in a step's first update, which computes them itself.
    old_logprobs: Float[Array, "B T"]


class Policy:
    def __init__(self, shapes: Model, mesh: Mesh, config: Config, packer: Packer) -> None:
        self._shapes, self._mesh, self._config, self._packer = shapes, mesh, config, packer
        self._gap_limit = config.rl.max_logprob_gap or _DEFAULT_GAP_LIMITS[shapes.execution.dtype]
        updates = config.steps * config.rl.updates_per_step
        self.learner = Learner(shapes, mesh, partial(_loss, config), config.optimizer, updates)
        self.reference: Model | None = None
        self._round = jax.jit(to_compute_dtype, out_shardings=shardings_of(lora.split(shapes)[0]))
        self.reference_program = jax.jit(
            lambda model, batch: score(model, batch, config.rollout.temperature, config.rl.routing_replay)[0],
            out_shardings=row_sharding(mesh),
        )

    def lower(self) -> Iterator[tuple[str, Lowered]]:
        """The programs, from shapes alone."""
        two, architecture, rl = np.array([-1, 0]), self._shapes.architecture, self._config.rl
        moe, depth = architecture.moe, len(architecture.layer_types)
        sample = Sample(two, two, two, two, two, np.zeros((2, depth, moe.top_k), np.int16) if moe else None)
        packed = self._packer([[sample] * rl.group_size])[0]
        batch, logprobs = shaped_rows((packed, packed.sampler_logprobs), self._mesh)
        yield from self.learner.lower(PolicyBatch(batch, logprobs if rl.kl_beta else None, logprobs))
        rounded = placed_for_training(self._shapes, self._mesh, self._shapes.execution.dtype)
        scores_copies, frozen = rl.max_staleness or self._config.masks_second_moment, lora.split(rounded)[1]
        if rl.kl_beta or scores_copies:
            scored = frozen if rl.kl_beta and frozen is not None else rounded
            yield "reference", lower(self.reference_program, self._mesh, scored, batch)

    def rounded(self, model: Model) -> Model:
        """A copy of what trains that outlasts updates, to score with."""
        trained, frozen = lora.split(model)
        return lora.join(self._round(trained), frozen)

    def keep_reference(self, first: Model) -> None:
        """Under LoRA it is the model with its adapters off, which takes no memory."""
        frozen = lora.split(first)[1]
        self.reference = self.rounded(first) if frozen is None else frozen

    def update(self, groups: Sequence[Sequence[Sample]], count: int, version: int) -> dict[str, float]:
        """The summed loss is divided by `count`. `version` is the number of steps that the weights have had."""
        rl, batches, updates = self._config.rl, self._prepare(groups), []
        for number in range(rl.updates_per_step):
            masked, logged = batches, dict[str, float]()
            if self._config.masks_second_moment and (number or rl.max_staleness):
                masked, logged = self._mask_second_moment(batches)
            gradient = self.learner.accumulate(masked)
            sums = gradient.sums
            if number == 0:
                metrics = _sampled_token_metrics(sums, sum(item.batch.tokens.size for item in batches))
                if not rl.max_staleness:
                    metrics |= self._check_gap(sums["gap"] / sums["sampled"], version)
                olds = jax.device_put(gradient.outputs, row_sharding(self._mesh))
                batches = [item._replace(old_logprobs=old) for item, old in zip(batches, olds, strict=True)]
            means = {name: total / max(sums["trained"], 1) for name, total in sums.items() if "/" in name}
            updates.append(means | logged | self.learner.update(gradient, count))
            del gradient  # as large as the model
        return metrics | {name: float(np.mean([each.get(name, 0) for each in updates])) for name in updates[-1]}

    def compare(self, witness: Model, groups: Sequence[Sequence[Sample]], version: int) -> dict[str, float]:
        """Checks samples of earlier weights against `witness`, a `rounded` copy of those. One pass of them will do."""
        packed = self._packer(groups)[0]
        logprobs = fetch(self._score(witness, put(packed, row_sharding(self._mesh))))
        return self._check_gap(np.abs(logprobs - packed.sampler_logprobs)[_sampled(packed)].mean(), version)

    def _prepare(self, groups: Sequence[Sequence[Sample]]) -> list[PolicyBatch]:
        prepared = []
        for packed in self._packer(groups):
            unknown = np.full(packed.tokens.shape, np.nan, np.float32)
            old = packed.sampler_logprobs if self._config.rl.max_staleness else unknown
            batch, old = put((packed, old), row_sharding(self._mesh))
            prepared.append(
                PolicyBatch(batch, None if self.reference is None else self._score(self.reference, batch), old)
            )
        return prepared

    def _score(self, model: Model, batch: Batch) -> Float[Array, "B T"]:
        with jax.set_mesh(self._mesh):
            return self.reference_program(model, batch)

    def _mask_second_moment(self, batches: list[PolicyBatch]) -> tuple[list[PolicyBatch], dict[str, float]]:
        """A pass of its own, since which tokens go depends on all of the step's."""
        model = self.rounded(self.learner.model)
        parts = [
            (self._score(model, b.batch), b.old_logprobs, b.batch.advantages, b.batch.loss_weights) for b in batches
        ]
        now, old, advantages, weights = map(np.stack, zip(*fetch(parts), strict=True))
        dropped = second_moment_mask(now - old, np.where(weights > 0, advantages, 0), self._config.rl.second_moment)
        kept = put(list(np.where(dropped, 0, advantages)), row_sharding(self._mesh))
        masked = [b._replace(batch=b.batch._replace(advantages=a)) for b, a in zip(batches, kept, strict=True)]
        return masked, {"policy/masked_fraction": dropped.sum() / max(1, (weights > 0).sum())}

    def _check_gap(self, gap: float, version: int) -> dict[str, float]:
        if not gap <= self._gap_limit:
            raise RunError(
                f"sampler and trainer disagree on the weights of step {version}, so the run stops before the update. "
                f"policy/logprob_gap is {gap:.3g}, above rl.max_logprob_gap={self._gap_limit:g}. "
                "Check that the sampler got the latest weights. To find a kernel or layout at fault, run one step "
                "with model.kernels=xla, then with model.compute_dtype=float32, then on a simpler rollout.mesh"
            )
        return {"policy/logprob_gap": float(gap)}


def score(model: Model, batch: Batch, temperature: float, replay: bool = False) -> tuple[Array, Array, Routing | None]:
    """The log-prob and entropy at each sampled token."""
    hidden, routing = model.hidden_states(batch, replay=replay)
    logprobs, entropy = token_logprobs(
        hidden, model.head, batch.targets, _sampled(batch), temperature, model.execution.remat, model.execution.kernels
    )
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
        "policy/entropy": sums["entropy"] / sums["sampled"],
        "trainer/tokens": sums["live"],
        "trainer/row_fill": sums["live"] / room,
    }
    if "load" in sums:
        metrics["moe/peak_load"] = sums["load"].max() / sums["load"].mean()
    if "agreement" in sums:
        metrics["moe/routing_agreement"] = sums["agreement"] / sums["sampled"]
    return {name: float(value) for name, value in metrics.items()}
