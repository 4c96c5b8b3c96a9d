"""What DPO computes on the devices: its loss, and batches in which no pair is divided."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from jax.sharding import Mesh

from maxqwen.config.architecture import Architecture
from maxqwen.config.schema import DPOConfig
from maxqwen.data.batch import Batch, Sample, first_fit, lay_out
from maxqwen.data.sharing import SharedPacking, Tree
from maxqwen.dpo.loss import REPLY, preference_batch_loss
from maxqwen.dpo.pairs import Pair
from maxqwen.errors import UserError
from maxqwen.model import Model
from maxqwen.sft.stream import most_per_row
from maxqwen.train.learner import Learner
from maxqwen.train.optimizer import Optimizer
from maxqwen.train.workload import Workload


@dataclass(frozen=True, kw_only=True)
class DPOWorkload(Workload):
    """A step scores its pairs with the reference, and then takes their gradient."""

    dpo: DPOConfig

    name = "DPO"
    row_length_setting = "twice dpo.sequence_length"
    fixed_settings = ("seed", "data.thinking", "dpo.beta", "dpo.plain_text")

    @property
    def row_length(self) -> int:
        """Room for the longest pair, even if its prompt is not shared."""
        return 2 * self.dpo.sequence_length

    def batches(self, pairs: Sequence[Pair], shards: int) -> list[Batch]:
        """Host batches for up to a step's pairs, on a mesh that splits rows into that many shards."""
        pairs = [
            [_numbered(sample, 2 * at + side) for side, sample in enumerate(pair)] for at, pair in enumerate(pairs)
        ]
        length = self.dpo.sequence_length
        rows = min(self.passes.rows_per_device, math.ceil(self.dpo.pairs_per_step / shards))
        if self.share_prompts is False:
            most = most_per_row(self.row_length)
            sizes = [sum(len(sample.tokens) - 1 for sample in pair) for pair in pairs]
            packed = [_samples([pairs[at] for at in row]) for row in first_fit(sizes, self.row_length, most // 2)]
            return lay_out(packed, shards * rows, self.row_length, most, self.image_packing(shards))
        packing = SharedPacking(shards, 2 * rows, length, most_per_row(length), images=self.image_packing(shards))
        sizes = [sum(map(packing.size, packing.trees(pair))) for pair in pairs]
        groups = first_fit(sizes, packing.length, math.ceil(len(pairs) / shards))
        return packing.lay_out([tree for group in groups for tree in _trees(packing, [pairs[at] for at in group])])

    def example_batch(self, architecture: Architecture, shards: int) -> Batch:
        """The shortest pair, packed as a step's are."""
        sample = Sample(np.zeros(2, np.int32), np.arange(2.0))
        [batch] = self.batches([[sample, sample]], shards)
        return batch.with_signals(reference_logprobs=np.zeros(batch.tokens.shape, np.float32))

    def learner(self, shapes: Model, mesh: Mesh, optimizer: Optimizer) -> Learner:
        """A learner with DPO's loss."""
        return Learner(shapes, mesh, partial(preference_batch_loss, self.dpo), optimizer)

    def step_tokens(self, shares_prompts: bool) -> tuple[float, float]:
        """Every pair is taken to fill a row."""
        return self.dpo.pairs_per_step * self.row_length, self.dpo.sequence_length

    @property
    def has_reference(self) -> bool:
        """The loss compares with the model that the run started from."""
        return True

    @property
    def scored_weights(self) -> Literal["rounded", "frozen"]:
        """The reference, which under LoRA is the frozen weights."""
        return "frozen" if self.lora.rank else "rounded"

    def check(self, devices: int) -> None:
        """Refuses rows that are split by token."""
        if self.mesh.context != 1:
            raise UserError("DPO does not split rows over mesh.context; set that to 1")


def _numbered(sample: Sample, reply: int) -> Sample:
    return replace(sample, signals={REPLY: np.full(len(sample.tokens), reply)})


def _samples(pairs: Sequence[Pair]) -> list[Sample]:
    return [sample for pair in pairs for sample in pair]


def _trees(packing: SharedPacking, pairs: Sequence[Pair]) -> list[Tree]:
    """One tree, unless the pairs have more forks than a row has room for. Then it is split between two pairs."""
    trees = packing.trees(_samples(pairs))
    if len(trees) == 1:
        return trees
    half = len(pairs) // 2
    assert half, "a row has room for any one pair"
    return _trees(packing, pairs[:half]) + _trees(packing, pairs[half:])
