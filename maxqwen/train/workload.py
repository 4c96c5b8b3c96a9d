"""What a kind of training computes on the devices. The placement, the programs and the plan all follow from it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import jax
import optax

from maxqwen.config.architecture import Architecture
from maxqwen.config.schema import Config, MeshAxes
from maxqwen.data.batch import Batch
from maxqwen.engine import Capacity
from maxqwen.model import Model


@dataclass(frozen=True)
class SamplerNeeds:
    """The rollout engine's part of a workload."""

    mesh: MeshAxes
    device_fraction: float  # 0 if it shares the trainer's devices
    capacity: Capacity
    is_remote: bool
    runs_ahead: bool  # whether it samples while the trainer updates
    shares_frozen_weights: bool
    weight_copies: int
    prompts: int  # in a step
    completions: int  # in a step
    prompt_tokens: float  # the mean


@dataclass(frozen=True)
class Workload(ABC):
    """The loss, the shapes and the memory of one kind of training. It knows no data, so any machine can plan it."""

    config: Config
    optimizer: optax.GradientTransformation | None = field(default=None, kw_only=True)  # in place of AdamW

    name: ClassVar[str]  # as people write it, such as RL
    row_length_setting: ClassVar[str]
    fixed_settings: ClassVar[tuple[str, ...]]  # those that must not change when a run resumes

    @property
    @abstractmethod
    def row_length(self) -> int:
        """The tokens in a packed row."""

    @abstractmethod
    def example_batch(self, architecture: Architecture, shards: int) -> Batch:
        """A batch with the shapes of every pass, on a mesh that splits rows into that many shards."""

    @abstractmethod
    def batch_loss(self, model: Model, batch: Batch) -> tuple[jax.Array, tuple[dict[str, jax.Array], object]]:
        """What the learner differentiates."""

    @abstractmethod
    def step_tokens(self, shares_prompts: bool) -> tuple[float, float]:
        """For the roofline: the tokens that a step trains on at most, and the length of a sequence."""

    @property
    @abstractmethod
    def scored_weights(self) -> Literal["master", "rounded", "frozen"] | None:
        """The weights that the scorer is called with, if it is used. Rounded ones are in the compute dtype."""

    @property
    def scoring(self) -> tuple[float, bool]:
        """The temperature of log-probs, and whether the sampler's experts are replayed."""
        return 1.0, False

    @property
    def updates_per_step(self) -> int:
        """How often the optimiser steps on one step's batches."""
        return 1

    @property
    def has_reference(self) -> bool:
        """Whether each step also scores its batches with the model that the run started from."""
        return False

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
    def takes_turns(self) -> bool:
        """Whether sampler and trainer share their devices, and never work at the same time."""
        return self.shares_devices and not (self.sampler and self.sampler.runs_ahead)

    def check(self, devices: int) -> None:  # noqa: B027
        """Refuses settings that cannot run on that many devices."""
