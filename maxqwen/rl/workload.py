"""What RL computes on the devices: its loss, the shapes of its batches, and its sampler."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from jax.sharding import Mesh

from maxqwen.config.architecture import Architecture
from maxqwen.config.schema import RLConfig, RolloutConfig, SyncConfig, TeacherConfig, shares_frozen_weights
from maxqwen.config.tasks import TaskSettings
from maxqwen.data.batch import Batch, Sample, pack
from maxqwen.engine import Capacity, Sampling
from maxqwen.errors import UserError
from maxqwen.model import Model
from maxqwen.rl.packing import Packer, choose_packer
from maxqwen.rl.teacher import Teacher
from maxqwen.rl.update import PolicyLearner
from maxqwen.train.loss import TokenLoss, reads_signal
from maxqwen.train.optimizer import Optimizer
from maxqwen.train.workload import SamplerNeeds, Workload

# A retired problem's turns are skipped one by one, so this bounds the turns that pass before a light task's.
_MOST_WEIGHT_RATIO = 100


@dataclass(frozen=True, kw_only=True)
class RLWorkload(Workload):
    """`loss` replaces the objective's. Prompts are taken to average half their limit until `prompt_tokens` is known."""

    rl: RLConfig
    rollout: RolloutConfig
    sync: SyncConfig
    teacher: TeacherConfig
    tasks: Collection[TaskSettings]
    loss: TokenLoss | None = None
    prompt_tokens: float | None = None
    local_teacher: Teacher | None = None  # the model at `teacher.path`, unless a server holds it

    name = "RL"
    row_length_setting = "trainer.row_length"
    fixed_settings = (
        *("seed", "data.instruction", "data.thinking", "reward.correct", "reward.format", "reward.require_tags"),
        *("rl.objective", "rl.clip", "rl.clip_high", "rl.kl_beta", "rl.importance_cap", "rl.second_moment"),
        *("rl.overlong_tokens", "rl.mask_truncated", "rl.prompts_per_step", "rl.updates_per_step"),
    )

    def __post_init__(self) -> None:
        if self.vision and (engine := self.rollout.engine) != "native":
            raise UserError(f"this run has images, and rollout.engine={engine} takes none. Set rollout.engine=native")
        if self.vision and self.teacher.is_served:
            raise UserError(
                f"this run has images, and the server at teacher.path={self.teacher.path} would score replies without "
                "seeing them. Name the teacher's model folder instead"
            )
        if self.vision and self.local_teacher:
            self.local_teacher.tower_for(self.vision)

    @property
    def row_length(self) -> int:
        """The setting, or the longest possible sample rounded up to a multiple of 64."""
        return self.trainer.row_length or -(-(_prompt_limit(self.tasks) + self.rollout.max_new_tokens) // 64) * 64

    @property
    def slots(self) -> int:
        """The number of sequences that the sampler decodes at once."""
        return self.rollout.slots or min(self.rl.prompts_per_step * self.rl.group_size, 256)

    @property
    def draft_loss_weight(self) -> float:
        """`rl.mtp_weight`, or 0 if there is no layer to train. Under LoRA it is frozen, and gets no adapters."""
        return self.rl.mtp_weight if self.rollout.draft_tokens and not self.lora.rank else 0

    @property
    def sampling(self) -> Sampling:
        """How training samples."""
        rollout = self.rollout
        return Sampling(rollout.max_new_tokens, rollout.temperature, rollout.top_k, rollout.top_p, rollout.stop)

    def packer(self, shards: int) -> Packer:
        """How a step's samples become batches, on a mesh that splits rows into that many shards."""
        return choose_packer(
            self.share_prompts,
            self.rl,
            shards,
            rows_per_device=self.passes.rows_per_device,
            prompt_limit=_prompt_limit(self.tasks),
            completion_limit=self.rollout.max_new_tokens,
            row_length=self.row_length,
            mean_prompt=self.sampler.prompt_tokens,
            is_single_turn=_is_single_turn(self.tasks),
            images=self.image_packing(shards),
        )

    def example_batch(self, architecture: Architecture, shards: int) -> Batch:
        """A group of the shortest samples, packed as a step's are."""
        moe = architecture.moe
        experts = np.zeros((2, len(architecture.layer_types), moe.top_k), np.int16) if moe else None
        sample = _shortest_sample(self.has_reference, self.teacher.is_given, experts)
        return self.packer(shards).pack([[sample] * self.rl.group_size])[0]

    def learner(self, shapes: Model, mesh: Mesh, optimizer: Optimizer) -> PolicyLearner:
        """A learner with the user's loss, or else the objective's."""
        settings = self.rl, self.loss, self.rollout.temperature, self.draft_loss_weight, self.teacher.weight
        return PolicyLearner(shapes, mesh, optimizer, *settings)

    @property
    def learns_only_from_advantages(self) -> bool:
        """Whether an episode with no advantage has no gradient. Nothing is known of a user's loss."""
        return self.loss is None and not (self.rl.kl_beta or self.draft_loss_weight or self.teacher.is_given)

    def teacher_shapes(self, student: Model) -> Model | None:
        """The model at `teacher.path`, unless a server holds it."""
        return self.local_teacher.shapes(self.with_tower(student)) if self.local_teacher else None

    def step_tokens(self, shares_prompts: bool) -> tuple[float, float]:
        """Every completion is taken to reach its limit."""
        needs = self.sampler
        prompts = needs.prompts if shares_prompts else needs.completions
        limit = needs.capacity.max_new_tokens
        return prompts * needs.prompt_tokens + needs.completions * limit, needs.prompt_tokens + limit

    @property
    def scored_weights(self) -> Literal["rounded", "frozen"] | None:
        """The reference, which under LoRA is the frozen weights, or snapshots."""
        if self.has_reference and self.lora.rank:
            return "frozen"
        return "rounded" if self.has_reference or self.snapshots else None

    @property
    def scoring(self) -> tuple[float, bool]:
        """The trainer's log-probs are those of the distribution that was sampled."""
        return self.rollout.temperature, self.rl.routing_replay

    @property
    def trains_mtp(self) -> bool:
        """It does if the sampler drafts with it."""
        return self.draft_loss_weight > 0

    @property
    def updates_per_step(self) -> int:
        """`rl.updates_per_step`."""
        return self.rl.updates_per_step

    @cached_property
    def has_reference(self) -> bool:  # type: ignore[override]
        """Whether the loss reads `reference_logprobs`."""
        if self.loss is None:
            return self.rl.kl_beta > 0
        sample = _shortest_sample(True, self.teacher.is_given, None)
        return reads_signal(self.loss, "reference_logprobs", pack([sample], 1, 2)[0])

    @property
    def snapshots(self) -> int:
        """For the parity check of stale samples: the weights in use, the newest, and the last to be checked.

        The native engine's episodes outlast a load, so it also needs the version before the one in use.
        """
        rl = self.rl
        for_parity = 4 if self.rollout.engine == "native" else 3
        # M2PO's mask needs one more. It cannot act while the samples come from the current weights.
        masks = rl.objective == "m2po" and (rl.max_staleness > 0 or rl.updates_per_step > 1)
        return for_parity * (rl.max_staleness > 0) + masks

    @property
    def sampler(self) -> SamplerNeeds:
        """The engine, as the `rollout` settings describe it."""
        rollout = self.rollout
        runs_ahead = self.rl.max_staleness > 0
        shares_frozen = shares_frozen_weights(self.lora, rollout, self.mesh)
        completions = self.rl.prompts_per_step * self.rl.group_size
        return SamplerNeeds(
            rollout=rollout,
            sync=self.sync,
            # Weights bound for a server are only passing through, so they stay spread as the trainer's are.
            mesh=self.mesh if rollout.engine == "remote" or shares_frozen else rollout.mesh,
            capacity=capacity(rollout, self.tasks, self.slots, completions * (1 + runs_ahead)),
            runs_ahead=runs_ahead,
            shares_frozen_weights=shares_frozen,
            # Beside those in use: the next weights, and the base of a delta.
            weight_copies=1 + runs_ahead + (self.sync.mode == "delta"),
            prompts=self.rl.prompts_per_step,
            completions=completions,
            prompt_tokens=self.prompt_tokens or _prompt_limit(self.tasks) / 2,
            turns=[(task.most_turns, task.weight) for task in self.tasks],
        )

    def check(self, devices: int) -> None:
        """Refuses weights that lie too far apart, a teacher that is a sampler, and an overlap that could deadlock."""
        weights = [task.weight for task in self.tasks]
        if self.rl.retire_after and max(weights) > _MOST_WEIGHT_RATIO * min(weights):
            raise UserError(
                f"with rl.retire_after, a task's weight may be at most {_MOST_WEIGHT_RATIO} times another's, and the "
                f"weights go from {min(weights):g} to {max(weights):g}. Bring them closer, or set rl.retire_after=null"
            )
        if str(self.teacher.path).rstrip("/") in [url.rstrip("/") for url in self.rollout.servers]:
            raise UserError("teacher.path is one of rollout.servers, whose weights the run replaces with its own")
        if self.rl.max_staleness and self.shares_devices and not self.sampler.is_remote and devices > 1:
            raise UserError(
                "rl.max_staleness needs a sampler with devices of its own, since two programs' collectives on one mesh "
                "can deadlock. Set rollout.device_fraction, or rollout.engine=remote"
            )


def capacity(rollout: RolloutConfig, tasks: Collection[TaskSettings], slots: int, episodes: int) -> Capacity:
    """The sizes of an engine that plays up to that many episodes of these tasks at once."""
    limits = _prompt_limit(tasks), rollout.max_new_tokens
    parked = 0 if _is_single_turn(tasks) else episodes
    return Capacity(slots, *limits, rollout.prefill_chunk, parked, rollout.draft_tokens)


def _prompt_limit(tasks: Collection[TaskSettings]) -> int:
    return max(task.data.max_prompt_tokens for task in tasks)


def _is_single_turn(tasks: Collection[TaskSettings]) -> bool:
    return all(task.most_turns == 1 for task in tasks)


def _shortest_sample(has_reference: bool, has_teacher: bool, experts: np.ndarray | None) -> Sample:
    """One token of prompt and one of completion, with every signal that a pass gets."""
    names = ["sampler_logprobs", "advantages", "old_logprobs"]
    names += ["reference_logprobs"] * has_reference + ["teacher_logprobs"] * has_teacher
    signals = dict.fromkeys(names, np.zeros(2)) | {"versions": np.array([-1, 0])}
    return Sample(np.zeros(2, np.int32), np.arange(2.0), signals, experts)
