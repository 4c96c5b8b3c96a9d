"""The sizes that a run's programs would have on a number of chips. Nothing here touches a device."""

import math
from dataclasses import dataclass

from maxqwen.distributed.mesh import batch_shards
from maxqwen.engine.runner import prefill_rows
from maxqwen.model import Model
from maxqwen.train.memory import Bytes, resident_bytes
from maxqwen.train.placement import Placement, place
from maxqwen.train.workload import Workload


@dataclass(frozen=True)
class RunLayout:
    """A workload on abstract meshes. The sizes are those on one chip."""

    workload: Workload
    model: Model
    meshes: Placement
    pass_tokens: int  # in one pass of the trainer
    shares_prompts: bool
    slots: int = 0
    prefill_rows: int = 0

    @property
    def resident(self) -> tuple[Bytes, Bytes]:
        """What stays on a chip of the trainer, and on one of the sampler."""
        return resident_bytes(self.model, self.workload, self.meshes)


def lay_out(workload: Workload, model: Model, chips: int) -> RunLayout:
    """Places the workload as a run would, and so refuses the same meshes."""
    meshes = place(workload, model, chips)
    batch = workload.example_batch(model.architecture, batch_shards(meshes.trainer))
    tokens = batch.tokens.size + (batch.prefixes.tokens.size if batch.prefixes else 0)
    tokens //= batch_shards(meshes.trainer) * meshes.trainer.shape["context"]
    if not workload.sampler:
        return RunLayout(workload, model, meshes, tokens, bool(batch.prefixes))
    shards = batch_shards(meshes.sampler)
    slots = math.ceil(workload.sampler.capacity.slots / shards)
    rows = prefill_rows(slots * shards, shards) // shards
    return RunLayout(workload, model, meshes, tokens, bool(batch.prefixes), slots, rows)
