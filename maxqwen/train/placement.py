"""A run's model and where it lies on the devices, from shapes alone. A run and its plan both come here."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from maxqwen.config.architecture import Architecture
from maxqwen.config.schema import LoRAConfig, ModelConfig
from maxqwen.distributed import hosts, mesh
from maxqwen.errors import UserError
from maxqwen.layers import lora
from maxqwen.model import Execution, Model, resolve_dtype
from maxqwen.ops.backends import chosen_backends, describe_backends, describe_quantization
from maxqwen.train.tower import check_tower_divides
from maxqwen.train.workload import Workload

_log = logging.getLogger(__name__)


class Placement(NamedTuple):
    """The meshes of a run. They are abstract if it was placed on a number of devices, and not on real ones."""

    trainer: Any
    sampler: Any  # None if the workload samples nothing


def configured_model(
    settings: ModelConfig, adapters: LoRAConfig, architecture: Architecture, platform: str, *, mtp: bool = False
) -> Model:
    """The shapes of the model that a run trains, on no mesh yet. With `mtp` it has its MTP layer."""
    dtype = resolve_dtype(settings.compute_dtype, platform)
    in_use = adapters if adapters.rank else None
    execution = Execution(dtype, settings.kernels, lora=in_use, quantization=settings.quantization, mtp=mtp)
    model = Model(architecture, execution)
    if in_use and lora.split(model)[1] is None:
        raise UserError(f"lora.targets is {', '.join(adapters.targets)}, and this model has no such layers")
    return model


def workload_model(workload: Workload, architecture: Architecture, platform: str) -> Model:
    """`configured_model` for a workload."""
    return configured_model(workload.model, workload.lora, architecture, platform, mtp=workload.has_mtp)


def place(workload: Workload, model: Model, devices: Sequence[Any] | int) -> Placement:
    """Lays the workload's meshes over the devices, and checks that the model divides on them."""
    needs = workload.sampler
    is_abstract = isinstance(devices, int)
    everything = range(devices) if isinstance(devices, int) else devices
    training, sampling = mesh.split_devices(everything, needs.device_fraction if needs else 0)
    if needs and needs.device_fraction and not is_abstract:
        _check_whole_hosts(needs.device_fraction, training, sampling)
    workload.check(len(everything))

    def build(axes: Any, over: Sequence[Any], key: str) -> Any:
        return mesh.abstract_mesh(axes, len(over), key) if is_abstract else mesh.build_mesh(axes, over, key)

    architecture = model.architecture
    trainer = build(workload.mesh, training, "mesh")
    sampler = build(needs.mesh, sampling, "rollout.mesh") if needs else None
    mesh.check_divides(architecture, trainer, mesh.TRAINER_RULES)
    if teacher := workload.teacher_shapes(model):
        mesh.check_divides(teacher.architecture, trainer, mesh.TRAINER_RULES, owner="teacher")
    if sampler is not None:
        mesh.check_divides(architecture, sampler, mesh.SAMPLER_RULES, "rollout.mesh")
        mesh.check_replica_divides(trainer, sampler)
    mesh.check_row_divides(architecture, trainer, workload.row_length, workload.row_length_setting)
    placement = Placement(trainer, sampler)
    check_towers_divide(workload, model, placement)
    return placement


def check_towers_divide(workload: Workload, model: Model, placement: Placement) -> None:
    """Checks each vision tower on its meshes. A run may learn of its own only from the data, after it is placed."""
    if not (vision := workload.vision):
        return
    check_tower_divides(vision, placement.trainer, trains=workload.images.train_tower)
    if placement.sampler is not None:
        check_tower_divides(vision, placement.sampler, trains=False, key="rollout.mesh")
    if (teacher := workload.teacher_shapes(model)) and teacher.execution.vision:
        check_tower_divides(teacher.execution.vision, placement.trainer, trains=not teacher.execution.lora)


def _check_whole_hosts(fraction: float, training: Sequence[Any], sampling: Sequence[Any]) -> None:
    shared = {device.process_index for device in training} & {device.process_index for device in sampling}
    if shared and hosts.count() > 1:
        raise UserError(f"rollout.device_fraction={fraction} must give the sampler whole hosts, of the {hosts.count()}")


def announce(workload: Workload, model: Model, placement: Placement, parameters: int) -> None:
    """Logs the model, its meshes and its kernels."""
    settings = workload.model
    dtype = model.execution.dtype
    weights = "random weights" if settings.init == "random" else "parameters"
    _log.info("Model: %s, %s %s, %s", settings.path, f"{parameters:,}", weights, dtype)
    where = f"Trainer on {mesh.describe(placement.trainer)}"
    if needs := workload.sampler:
        local = f"{'the same' if workload.shares_devices else 'its own'} {mesh.describe(placement.sampler)}"
        where += f"; sampler on {', '.join(needs.rollout.servers) or local}"
    _log.info("%s", where)
    backends = chosen_backends(model.architecture, dtype, settings.kernels)
    _log.info("%s", describe_backends(backends))
    if workload.trainer.share_prompts and not workload.share_prompts:
        _log.warning("trainer.share_prompts does not apply: mesh.context and the MTP loss need rows of whole samples")
    if settings.quantization:
        _log.info("%s", describe_quantization(settings.quantization, backends))
