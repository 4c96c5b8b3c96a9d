"""From a step's episodes to updated weights, unless the trainer disagrees with the sampler about their log-probs."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from maxqwen.config.schema import RLConfig
from maxqwen.data.batch import Batch, Sample
from maxqwen.distributed import hosts
from maxqwen.distributed.mesh import fetch, put, row_sharding
from maxqwen.engine.sync import snapshot
from maxqwen.errors import RunError
from maxqwen.model import Model
from maxqwen.rl.advantages import Advantage, training_samples, with_advantage
from maxqwen.rl.drafts import draft_loss
from maxqwen.rl.episodes import Check, Rollout
from maxqwen.rl.objectives import objective_loss, second_moment_mask
from maxqwen.train.learner import Learner
from maxqwen.train.loss import TokenLoss, loss_metrics, summed_loss
from maxqwen.train.optimizer import Optimizer
from maxqwen.train.scorer import Scorer, score

# Rounding alone gives about 0.01 in bf16 and 1e-6 in FP32.
_DEFAULT_GAP_LIMITS = {"bfloat16": 0.1, "float32": 1e-3}


class PolicyLearner(Learner):
    """A learner that takes a step's episodes. It differentiates `policy_batch_loss`.

    The loss of a token is the user's `loss`, if there is one, or else `objective_loss`.
    """

    reference: Model | None = None  # the model that the KL term compares with, if there is one
    teacher: Callable[[Batch], Array] | None = None  # gives a batch's log-probs under a teacher on these devices

    def __init__(
        self,
        shapes: Model,
        mesh: Mesh,
        optimizer: Optimizer,
        config: RLConfig,
        loss: TokenLoss | None,
        temperature: float,
        mtp_weight: float,
        teacher_weight: float,
    ) -> None:
        self._config = config
        self._teacher_weight = teacher_weight
        token_loss = loss or partial(objective_loss, config)
        batch_loss = partial(policy_batch_loss, token_loss, temperature, config.routing_replay, mtp_weight)
        super().__init__(shapes, mesh, batch_loss, optimizer)

    def prepare(
        self,
        scorer: Scorer,
        pack: Callable[[Sequence[Sequence[Sample]]], list[Batch]],
        *,
        advantage: Advantage | None = None,
        max_new_tokens: int,
        learns_only_from_advantages: bool = False,
    ) -> None:
        """Takes what `learn` needs. The scorer and the packer are settled only once a pass has been compiled."""
        self._scorer = scorer
        self._pack = pack
        self._advantage = advantage
        self._max_new_tokens = max_new_tokens
        self._learns_only_from_advantages = learns_only_from_advantages

    def learn(self, rollout: Rollout, version: int) -> dict[str, float]:
        """Updates the weights, which have had `version` steps, on a step's episodes. Returns the metrics."""
        if not hosts.holds(self.mesh):
            return {}
        # Only stale samples come with checks. Later steps' are made too, so that their snapshots can be freed.
        for check in rollout.due_checks:
            check.metrics = self.check_parity(check)
            check.snapshot = None
        if rollout.is_outage:
            return {}
        samples, count = training_samples(rollout.groups, self._config, self._max_new_tokens, self._advantage)
        if self._learns_only_from_advantages:
            samples = with_advantage(samples)
        metrics = self.update_policy(self.on_devices(self._pack(samples)), count, version)
        return (rollout.check.metrics if rollout.check else {}) | metrics

    def on_devices(self, batches: Sequence[Batch]) -> list[Batch]:
        """The batches on the mesh, with the signal `old_logprobs`, and the log-probs of any reference and teacher."""
        placed = []
        for batch in batches:
            if self.teacher:
                batch = batch.with_signals(teacher_logprobs=fetch(self.teacher(put(batch, row_sharding(self.mesh)))))
            if "teacher_logprobs" in batch.signals:
                batch = batch.with_signals(
                    advantages=batch.signals["advantages"] - self._teacher_weight * _teacher_kl(batch)
                )
            # Fresh samples get NaN, which the step's first update replaces with the log-probs that it computes anyway.
            # So that update's ratio is exactly 1, and nothing is clipped.
            unknown = np.full(batch.tokens.shape, np.nan, np.float32)
            old = batch.signals["sampler_logprobs"] if self._config.max_staleness else unknown
            batch = put(batch.with_signals(old_logprobs=old), row_sharding(self.mesh))
            if self.reference is not None:
                batch = batch.with_signals(reference_logprobs=self._scorer(self.reference, batch))
            placed.append(batch)
        return placed

    def update_policy(self, batches: list[Batch], count: int, version: int) -> dict[str, float]:
        """Makes a step's updates, with the summed loss divided by `count`. Fresh samples are checked on the way."""
        config = self._config
        updates = []
        for number in range(config.updates_per_step):
            inputs = batches
            logged: dict[str, float] = {}
            if config.objective == "m2po" and (number or config.max_staleness):
                inputs, logged = _mask_second_moment(self._scorer, snapshot(self.model), batches, config.second_moment)
            gradient = self.accumulate(inputs)
            logged |= loss_metrics(gradient.sums)
            if number == 0:
                metrics = _sampled_token_metrics(gradient.sums, sum(batch.tokens.size for batch in batches))
                if not config.max_staleness:
                    metrics |= _check_gap(gradient.sums["gap"] / gradient.sums["sampled"], self.dtype, config, version)
                olds = jax.device_put(gradient.outputs, row_sharding(self.mesh))
                batches = [batch.with_signals(old_logprobs=old) for batch, old in zip(batches, olds, strict=True)]
            updates.append(logged | self.update(gradient, count))
            del gradient  # It is as large as the model.
        return metrics | {name: float(np.mean([each.get(name, 0) for each in updates])) for name in updates[-1]}

    def check_parity(self, check: Check) -> dict[str, float]:
        """Compares one pass of stale samples with the trainer's log-probs under the weights that sampled them."""
        assert check.snapshot is not None
        batch = self._pack(check.samples)[0]
        logprobs = fetch(self._scorer(check.snapshot, put(batch, row_sharding(self.mesh))))
        gap = np.abs(logprobs - batch.signals["sampler_logprobs"])[batch.scored].mean()
        return _check_gap(gap, self.dtype, self._config, check.version)


def policy_batch_loss(
    loss: TokenLoss, temperature: float, replay: bool, mtp_weight: float, model: Model, batch: Batch
) -> tuple[Array, tuple[dict[str, Array], Array]]:
    """The batch's summed loss, its sums for the metrics and the parity check, and its `old_logprobs`."""
    scores = score(model, batch, temperature, replay)
    old = batch.signals["old_logprobs"]
    old = jnp.where(jnp.isnan(old), jax.lax.stop_gradient(scores.logprobs), old)
    total, sums = summed_loss(loss, scores, batch.with_signals(old_logprobs=old))
    sums |= {
        "gap": jnp.where(batch.scored, jnp.abs(old - batch.signals["sampler_logprobs"]), 0).sum(),
        "entropy": scores.entropy.sum(),
        "sampled": batch.scored.sum(),
        "live": batch.layout.live.sum(),
    }
    if "teacher_logprobs" in batch.signals:
        sums["teacher_kl"] = _teacher_kl(batch).sum()
    if scores.routing and batch.experts is not None:
        same = jnp.sort(jnp.moveaxis(scores.routing.experts, 0, 2)) == jnp.sort(batch.experts)
        sums["agreement"] = jnp.where(batch.scored, same.all(-1).mean(-1), 0).sum()
    if mtp_weight:
        drafting, draft_sums = draft_loss(model, scores.hidden, batch, temperature)
        total += mtp_weight * drafting
        sums |= draft_sums
    return total, (sums, old)


def _teacher_kl(batch: Batch) -> Array:
    """Each sampled token's estimate of the KL divergence from the student to the teacher. Both are 0 elsewhere."""
    return batch.signals["sampler_logprobs"] - batch.signals["teacher_logprobs"]


def _mask_second_moment(
    scorer: Scorer, weights: Model, batches: list[Batch], limit: float
) -> tuple[list[Batch], dict[str, float]]:
    """M2PO takes a pass of its own, since which tokens it leaves out depends on all of the step's."""
    parts = [(scorer(weights, b), b.signals["old_logprobs"], b.signals["advantages"], b.loss_weights) for b in batches]
    now, old, advantages, loss_weights = map(np.stack, zip(*fetch(parts), strict=True))
    dropped = second_moment_mask(now - old, np.where(loss_weights > 0, advantages, 0), limit)
    kept = put(list(np.where(dropped, 0, advantages)), row_sharding(scorer.mesh))
    masked = [batch.with_signals(advantages=each) for batch, each in zip(batches, kept, strict=True)]
    return masked, {"policy/masked_fraction": dropped.sum() / max(1, (loss_weights > 0).sum())}


def _check_gap(gap: float, dtype: str, config: RLConfig, version: int) -> dict[str, float]:
    limit = config.max_logprob_gap or _DEFAULT_GAP_LIMITS[dtype]
    if not gap <= limit:
        raise RunError(
            f"sampler and trainer disagree on the weights of step {version}, so the run stops before the update. "
            f"policy/logprob_gap is {gap:.3g}, above rl.max_logprob_gap={limit:g}. "
            "Check that the sampler got the latest weights. To find a kernel or layout at fault, run one step "
            "with model.kernels=xla, then with model.compute_dtype=float32, then on a simpler rollout.mesh"
        )
    return {"policy/logprob_gap": float(gap)}


def _sampled_token_metrics(sums: dict[str, np.ndarray], room: int) -> dict[str, float]:
    metrics = {
        "policy/entropy": sums["entropy"] / sums["sampled"],
        "trainer/tokens": sums["live"],
        "trainer/row_fill": sums["live"] / room,
    }
    if "teacher_kl" in sums:
        metrics["policy/teacher_kl"] = sums["teacher_kl"] / sums["sampled"]
    if "agreement" in sums:
        metrics["moe/routing_agreement"] = sums["agreement"] / sums["sampled"]
    if sums.get("mtp_trained"):
        metrics["mtp/loss"] = sums["mtp_loss"] / sums["mtp_trained"]
    return {name: float(value) for name, value in metrics.items()}
