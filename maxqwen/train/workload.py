"""What a kind of training computes on the devices. The placement, the programs and the plan all follow from it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, NamedTuple

import jax
import optax
from jax.sharding import AbstractMesh, Mesh

from maxqwen.config.architecture import Architecture
from maxqwen.config.schema import (
    ImagesConfig,
    LoRAConfig,
    MeshAxes,
    MeshConfig,
    ModelConfig,
    OptimizerConfig,
    RolloutConfig,
    SyncConfig,
    TrainerConfig,
)
from maxqwen.config.vision import VisionShape
from maxqwen.data.batch import Batch
from maxqwen.data.image_packing import ImagePacking
from maxqwen.distributed.mesh import batch_shards
from maxqwen.engine import Capacity
from maxqwen.model import Model
from maxqwen.train.learner import Learner
from maxqwen.train.optimizer import Optimizer
from maxqwen.train.tower import with_tower


class Passes(NamedTuple):
    """The `trainer` settings that trade a pass's memory against its speed. The defaults are the quickest to compile."""

    rows_per_device: int = 4
    remat: str = "full"
    unroll_layers: bool = False

    def applied_to(self, model: Model) -> Model:
        """A model with the same weights, which trains with these settings."""
        model = jax.tree.map(lambda weight: weight, model)
        model.execution = replace(model.execution, remat=self.remat, unroll_layers=self.unroll_layers)
        return model

    def __str__(self) -> str:
        return " ".join(f"trainer.{name}={str(value).lower()}" for name, value in self._asdict().items())


@dataclass(frozen=True)
class SamplerNeeds:
    """The rollout engine's part of a workload."""

    rollout: RolloutConfig
    sync: SyncConfig
    mesh: MeshAxes
    capacity: Capacity
    runs_ahead: bool  # whether it samples while the trainer updates
    shares_frozen_weights: bool
    weight_copies: int
    prompts: int  # in a step
    completions: int  # in a step
    prompt_tokens: float  # the mean
    turns: list[tuple[int, float]]  # for each task, the most turns of an episode and the task's weight

    @property
    def device_fraction(self) -> float:
        """The share of the devices that only sample. It is 0 if the sampler shares the trainer's."""
        return self.rollout.device_fraction

    @property
    def is_remote(self) -> bool:
        """Whether servers do the sampling."""
        return self.rollout.engine == "remote"


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    """The loss, the shapes and the memory of one kind of training. It knows no data, so any machine can plan it."""

    model: ModelConfig
    images: ImagesConfig
    lora: LoRAConfig
    mesh: MeshConfig
    trainer: TrainerConfig
    optimizer: OptimizerConfig
    steps: int
    own_optimizer: optax.GradientTransformation | None = None  # the user's, in place of AdamW
    chosen: Passes = field(default=Passes())  # for the settings that `trainer` leaves null
    vision: VisionShape | None = None  # the tower, if the run has images

    name: ClassVar[str]  # as people write it, such as RL
    row_length_setting: ClassVar[str]
    fixed_settings: ClassVar[tuple[str, ...]]  # those that must not change when a run resumes

    def with_tower(self, model: Model) -> Model:
        """The shapes of the language model `model`, with the run's vision tower if it has one."""
        return with_tower(model, self.vision, trains=self.images.train_tower) if self.vision else model

    def image_packing(self, shards: int) -> ImagePacking | None:
        """How batches hold their images, on a mesh that splits rows into that many shards."""
        return ImagePacking(self.vision, shards) if self.vision else None

    @property
    @abstractmethod
    def row_length(self) -> int:
        """The tokens in a packed row."""

    @abstractmethod
    def example_batch(self, architecture: Architecture, shards: int) -> Batch:
        """A batch with the shapes of every pass, on a mesh that splits rows into that many shards."""

    @abstractmethod
    def learner(self, shapes: Model, mesh: Mesh, optimizer: Optimizer) -> Learner:
        """A learner with this kind of training's loss."""

    @abstractmethod
    def step_tokens(self, shares_prompts: bool) -> tuple[float, float]:
        """For the roofline: the tokens that a step trains on at most, and the length of a sequence."""

    @property
    @abstractmethod
    def scored_weights(self) -> Literal["master", "rounded", "frozen"] | None:
        """The weights that the scorer is called with, if it is used. Rounded ones are in the compute dtype."""

    @property
    def passes(self) -> Passes:
        """The user's settings for a pass, and the chosen ones where there are none."""
        return self.chosen._replace(**self.trainer.model_dump(include=set(Passes._fields), exclude_none=True))

    def pass_tokens(self, architecture: Architecture, mesh: Mesh | AbstractMesh) -> int:
        """The tokens of one pass on one device, padding included."""
        batch = self.example_batch(architecture, batch_shards(mesh))
        return batch.tokens.size // (batch_shards(mesh) * mesh.shape["context"])

    def shares_prefixes(self, architecture: Architecture, mesh: Mesh | AbstractMesh) -> bool:
        """Whether a pass holds once the tokens with which several samples begin."""
        return self.example_batch(architecture, batch_shards(mesh)).layout.paths is not None

    @property
    def scoring(self) -> tuple[float, bool]:
        """The temperature of log-probs, and whether the sampler's experts are replayed."""
        return 1.0, False

    @property
    def trains_mtp(self) -> bool:
        """Whether the loss runs the multi-token prediction layer."""
        return False

    @property
    def share_prompts(self) -> bool | None:
        """The setting, or False where rows must hold whole samples: for the MTP layer, or to be split by token."""
        return False if self.trains_mtp or self.mesh.context != 1 else self.trainer.share_prompts

    @property
    def updates_per_step(self) -> int:
        """How often the optimiser steps on one step's batches."""
        return 1

    @property
    def has_reference(self) -> bool:
        """Whether each step also scores its batches with the model that the run started from."""
        return False

    def teacher_shapes(self, student: Model) -> Model | None:
        """The other model that scores each step's batches on the trainer's devices, if there is one."""
        return None

    @property
    def snapshots(self) -> int:
        """How many other rounded copies of the trained weights may exist at once."""
        return 0

    @property
    def sampler(self) -> SamplerNeeds | None:
        """None for training that samples nothing."""
        return None

    @property
    def shares_devices(self) -> bool:
        """Whether every device runs every program."""
        return not (self.sampler and self.sampler.device_fraction)

    @property
    def makes_drafts(self) -> bool:
        """Whether the sampler needs the model's MTP layer."""
        return bool(self.sampler and self.sampler.capacity.draft_tokens)

    @property
    def has_mtp(self) -> bool:
        """Whether the model needs its MTP layer, to train it or to draft with it."""
        return self.trains_mtp or self.makes_drafts

    @property
    def takes_turns(self) -> bool:
        """Whether sampler and trainer share their devices, and never work at the same time."""
        return self.shares_devices and not (self.sampler and self.sampler.runs_ahead)

    def counts_expert_load(self, shards: int) -> bool:
        """Whether a step first asks the scorer how its batches load the experts, on a mesh with that many shards."""
        return False

    def check(self, devices: int) -> None:  # noqa: B027
        """Refuses settings that cannot run on that many devices."""
