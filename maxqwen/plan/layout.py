"""The sizes that a run's programs would have on a number of chips. Nothing here touches a device."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from jax.sharding import AbstractMesh

from maxqwen.config.schema import Config
from maxqwen.data.batch import Sample
from maxqwen.distributed import mesh
from maxqwen.engine.runner import prefill_rows
from maxqwen.model import Model
from maxqwen.rl.packing import choose_packer
from maxqwen.rl.placement import check_settings


@dataclass(frozen=True)
class RunLayout:
    config: Config
    model: Model
    prompt_tokens: float  # the mean
    trainer: AbstractMesh
    sampler: AbstractMesh
    pass_tokens: int  # that one chip holds in one pass of the trainer
    shares_prompts: bool
    slots: int  # on one chip
    prefill_rows: int  # on one chip

    @property
    def shares_chips(self) -> bool:
        return not self.config.rollout.device_fraction


def lay_out(config: Config, model: Model, chips: int, prompt_tokens: float) -> RunLayout:
    """Refuses the meshes that a run would refuse."""
    training, sampling = mesh.split_devices(range(chips), config.rollout.device_fraction)
    check_settings(config, chips)
    trainer = mesh.abstract_mesh(config.mesh, len(training))
    sampler = mesh.abstract_mesh(config.sampler_mesh, len(sampling), "rollout.mesh")
    mesh.check_divides(model.architecture, trainer, mesh.TRAINER_RULES)
    mesh.check_divides(model.architecture, sampler, mesh.SAMPLER_RULES, "rollout.mesh")
    mesh.check_row_divides(model.architecture, trainer, config.row_length, "trainer.row_length")
    mesh.check_replica_divides(trainer, sampler)
    with quietly():
        packer = choose_packer(config, mesh.batch_shards(trainer), prompt_tokens)
    batch = packer([[Sample(*[np.array([-1, 0])] * 5)] * config.rl.group_size])[0]
    tokens = (batch.tokens.size + (batch.prefixes.tokens.size if batch.prefixes else 0)) // mesh.batch_shards(trainer)
    tokens //= trainer.shape["context"]
    shards = mesh.batch_shards(sampler)
    slots = math.ceil(config.slots / shards)
    rows = prefill_rows(slots * shards, shards) // shards
    return RunLayout(config, model, prompt_tokens, trainer, sampler, tokens, bool(batch.prefixes), slots, rows)


@contextmanager
def quietly() -> Iterator[None]:
    """A run's parts announce their choices, which is noise when many are only being considered."""
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(before)
