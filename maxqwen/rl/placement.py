"""Where a run lies on its devices and which programs it runs there, from shapes alone."""

from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import entry_points
from typing import Any

from jax.stages import Lowered

from maxqwen.config.schema import Config
from maxqwen.distributed import hosts
from maxqwen.distributed.mesh import (
    SAMPLER_RULES,
    TRAINER_RULES,
    batch_shards,
    build_mesh,
    check_divides,
    check_row_divides,
    split_devices,
)
from maxqwen.engine import Capacity, Engine
from maxqwen.engine.native import NativeEngine, sampler_shapes
from maxqwen.engine.sync import WeightSync, staging_mesh
from maxqwen.errors import UserError
from maxqwen.layers import lora
from maxqwen.model import Model, placed_for_training
from maxqwen.rl.packing import choose_packer
from maxqwen.rl.policy import Policy


class Placement:
    def __init__(self, config: Config, model: Model, devices: Sequence[Any]) -> None:
        trainer_devices, sampler_devices = split_devices(devices, config.rollout.device_fraction)
        _check_hosts(config, trainer_devices, sampler_devices)
        check_settings(config, len(devices))
        self.trainer_mesh = build_mesh(config.mesh, trainer_devices)
        self.sampler_mesh = build_mesh(config.sampler_mesh, sampler_devices, "rollout.mesh")
        check_divides(model.architecture, self.trainer_mesh, TRAINER_RULES)
        check_divides(model.architecture, self.sampler_mesh, SAMPLER_RULES, "rollout.mesh")
        check_row_divides(model.architecture, self.trainer_mesh, config.row_length, "trainer.row_length")
        self.staging_mesh = staging_mesh(self.trainer_mesh, self.sampler_mesh)
        self.trainer = placed_for_training(model, self.trainer_mesh)
        self.sampler = sampler_shapes(model.architecture, model.execution, self.sampler_mesh)


def check_settings(config: Config, devices: int) -> None:
    if config.model.quantization:
        raise UserError("model.quantization is for SFT; RL's sampler and trainer both compute in model.compute_dtype")
    if config.sft.mtp_weight:
        raise UserError("sft.mtp_weight is for SFT; RL exports the MTP layer as it found it")
    shared = not config.rollout.device_fraction and config.rollout.engine != "remote"
    if config.rl.max_staleness and shared and devices > 1:
        raise UserError(
            "rl.max_staleness needs a sampler with devices of its own, since two programs' collectives on one mesh can "
            "deadlock. Set rollout.device_fraction, or rollout.engine=remote"
        )


def _check_hosts(config: Config, trainer: Sequence[Any], sampler: Sequence[Any]) -> None:
    if hosts.count() == 1:
        return
    if config.rollout.engine != "native":
        raise UserError(f"rollout.engine={config.rollout.engine} needs a trainer in one process; this run has several")
    fraction = config.rollout.device_fraction
    if fraction and {device.process_index for device in trainer} & {device.process_index for device in sampler}:
        raise UserError(f"rollout.device_fraction={fraction} must give the sampler whole hosts, of the {hosts.count()}")


class Programs:
    """Allocates nothing on a device until it is given weights."""

    def __init__(
        self,
        config: Config,
        placement: Placement,
        mean_prompt_tokens: float,
        stop_ids: tuple[int, ...],
        decode: Callable[[Sequence[int]], str],
    ) -> None:
        self._shapes = shapes = placement.trainer
        rollout = config.rollout
        packer = choose_packer(config, batch_shards(placement.trainer_mesh), mean_prompt_tokens)
        self.policy = Policy(shapes, placement.trainer_mesh, config, packer)
        capacity = Capacity(config.slots, config.data.max_prompt_tokens, rollout.max_new_tokens, rollout.prefill_chunk)
        self.engine = _build_engine(
            config, shapes.architecture, shapes.execution, placement.sampler_mesh, capacity, stop_ids, decode
        )
        self.sync = WeightSync(placement.staging_mesh, self.engine)

    def lower(self) -> Iterator[tuple[str, Lowered]]:
        """Those that this host runs."""
        if hosts.holds(self.policy.learner.mesh):
            yield from self.policy.lower()
            yield "sync", self.sync.program.lower(lora.split(self._shapes)[0])
        if hosts.holds(self.engine.mesh):
            yield from self.engine.lower()


def _build_engine(config: Config, *arguments: Any) -> Engine:
    # The other engines are imported only when chosen, since their packages are optional.
    if config.rollout.engine == "vllm":
        [plugin] = entry_points(group="maxqwen.engines", name="vllm")
        return plugin.load()(*arguments)
    if config.rollout.engine == "remote":
        from maxqwen.engine.remote.engine import RemoteEngine

        return RemoteEngine(*arguments, rollout=config.rollout, sync=config.sync)  # type: ignore[misc]
    return NativeEngine(*arguments)
