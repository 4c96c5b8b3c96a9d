"""What SFT computes on the devices: its loss, and the shapes of its batches."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

import numpy as np
from jax.sharding import Mesh

from maxqwen.config.architecture import Architecture
from maxqwen.config.schema import SFTConfig
from maxqwen.data.batch import Batch, Sample, lay_out
from maxqwen.data.sharing import USUAL_ROOM, SharedPacking, sharing_pays
from maxqwen.model import Model
from maxqwen.sft.balance import with_step_totals
from maxqwen.sft.loss import cross_entropy, supervised_batch_loss
from maxqwen.sft.stream import Stream, most_per_row
from maxqwen.train.learner import Learner
from maxqwen.train.loss import TokenLoss
from maxqwen.train.optimizer import Optimizer
from maxqwen.train.workload import Workload


@dataclass(frozen=True, kw_only=True)
class SFTWorkload(Workload):
    """`validates` says whether the run has a set to evaluate on.

    `unshared_fraction` is the share of the training set's tokens that sharing would leave, and `span_room` is what
    `SharedPacking` needs for them.
    """

    sft: SFTConfig
    loss: TokenLoss = cross_entropy
    validates: bool = False
    unshared_fraction: float = 1
    span_room: float = USUAL_ROOM
    balance_weight: float = 0  # what `sft.balance_weight` comes to for this model and run
    saved_in_trees: bool | None = None  # how the run packed its rows before it was resumed

    name = "SFT"
    row_length_setting = "sft.sequence_length"
    fixed_settings = ("seed", "data.thinking", "sft.sequence_length", "sft.mtp_weight")

    def with_sets(self, train_set: Stream, *, validates: bool) -> Self:
        """The same workload, once the run's data is open."""
        fraction = train_set.unshared_fraction()
        return replace(self, validates=validates, unshared_fraction=fraction, span_room=train_set.span_room())

    @property
    def row_length(self) -> int:
        """`sft.sequence_length`."""
        return self.sft.sequence_length

    def rows_per_pass(self, shards: int) -> int:
        """As few passes as `trainer.rows_per_device` allows, with as little padding as they allow."""
        rows_per_shard = math.ceil(self.sft.rows_per_step / shards)
        passes = math.ceil(rows_per_shard / self.passes.rows_per_device)
        return shards * math.ceil(rows_per_shard / passes)

    @property
    def trains_mtp(self) -> bool:
        """It does if it has a weight in the loss."""
        return self.sft.mtp_weight > 0

    @property
    def in_trees(self) -> bool:
        """Whether rows are filled with a conversation's history counted once, which sets how much data a step takes.

        Unless the user says otherwise, a resumed run keeps its way, even on a mesh whose passes cannot share.
        """
        if self.saved_in_trees is not None and self.trainer.share_prompts is None:
            return self.saved_in_trees
        return sharing_pays(1, self.unshared_fraction, 1) if self.share_prompts is None else self.share_prompts

    def sharing(self, shards: int) -> SharedPacking | None:
        """How a pass holds a conversation's history once, if it does."""
        share = self.in_trees and self.share_prompts is not False
        rows = self.rows_per_pass(shards) // shards
        sizes = shards, rows, self.row_length, most_per_row(self.row_length)
        return SharedPacking(*sizes, span_room=self.span_room, images=self.image_packing(shards)) if share else None

    def example_batch(self, architecture: Architecture, shards: int) -> Batch:
        """The shortest sample, packed as a step's are."""
        sample = Sample(np.zeros(2, np.int32), np.arange(2.0))
        if sharing := self.sharing(shards):
            batches = sharing.pack([sample])
        else:
            sizes = self.rows_per_pass(shards), self.row_length, most_per_row(self.row_length)
            batches = lay_out([[sample]], *sizes, self.image_packing(shards))
        if architecture.moe and self.balance_weight:
            batches = with_step_totals(batches, np.zeros((1, architecture.moe.experts)))
        return batches[0]

    def counts_expert_load(self, shards: int) -> bool:
        """The balance loss needs it if a step has several passes."""
        return self.balance_weight > 0 and self.sft.rows_per_step > self.rows_per_pass(shards)

    def learner(self, shapes: Model, mesh: Mesh, optimizer: Optimizer) -> Learner:
        """A learner with the token loss, and the MTP layer's loss and the balance loss where they have a weight."""
        mtp_weight = self.sft.mtp_weight
        loss = partial(supervised_batch_loss, mtp_weight=mtp_weight, loss=self.loss, balance_weight=self.balance_weight)
        return Learner(shapes, mesh, loss, optimizer)

    def step_tokens(self, shares_prompts: bool) -> tuple[float, float]:
        """Every row is taken to be one conversation that fills it."""
        return self.sft.rows_per_step * self.row_length, self.row_length

    @property
    def scored_weights(self) -> Literal["master"] | None:
        """Validation scores with the weights in training."""
        return "master" if self.validates else None
