"""What a run keeps on each device, from shapes alone. Activations come on top, so a refusal here is certain."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
from jax.sharding import AbstractMesh

from maxqwen.config.schema import MeshConfig
from maxqwen.distributed.devices import GIB, device_bytes, host_bytes
from maxqwen.distributed.mesh import SAMPLER_RULES, abstract_mesh, exchange_shards, shard_bytes
from maxqwen.engine.sizes import choose_sizes
from maxqwen.errors import UserError
from maxqwen.layers import lora
from maxqwen.layers.weight import named_weights, place
from maxqwen.model import Model, placed_for_training
from maxqwen.train.optimizer import state_copies
from maxqwen.train.placement import Placement
from maxqwen.train.workload import Workload

Bytes = Counter[str]  # by kind
# Of a device's memory. The rest is left to the runtime and to fragmentation.
USABLE_FRACTION = 0.9
# Under LoRA on a GPU. The runtime has its memory outside jax's share, and frozen weights stay put and leave no gaps.
_USABLE_WITH_ADAPTERS = 0.93


@lru_cache
def parameter_count(model: Model) -> int:
    """The model's own parameters; adapters are not counted."""
    return sum(math.prod(weight.shape) for name, weight in named_weights(model).items() if not lora.is_adapter(name))


@lru_cache
def expert_parameters(model: Model) -> int:
    """The parameters of the routed experts."""
    return sum(
        weight.size
        for name, weight in named_weights(model).items()
        if ".experts." in name and not lora.is_adapter(name)
    )


def weights_used(model: Model, mesh: AbstractMesh, share_of_experts: float = 1) -> float:
    """The parameters that one chip multiplies by, once they are gathered."""
    experts = expert_parameters(model)
    routed = share_of_experts * experts / exchange_shards(mesh)
    return (parameter_count(model) - experts + routed) / mesh.shape["tensor"]


def resident_bytes(model: Model, workload: Workload, placement: Placement) -> tuple[Bytes, Bytes]:
    """On one device of the trainer, and on one of the sampler."""
    model = workload.with_tower(model)
    dtype = model.execution.dtype
    trainer = placement.trainer.abstract_mesh
    master, frozen = _weight_bytes(model, trainer, "float32")
    # Under LoRA the reference is the frozen weights.
    copies = (workload.has_reference and not model.execution.lora) + workload.snapshots
    reference = copies * _weight_bytes(model, trainer, dtype)[0]
    optimiser = 2 * master
    if workload.own_optimizer is not None:
        optimiser = int(state_copies(workload.own_optimizer, lora.split(model)[0]) * master)
    training = Counter(weights=master, optimiser=optimiser, gradient=master, reference=reference, frozen=frozen)
    if teacher := workload.teacher_shapes(model):
        training["teacher"] = sum(_weight_bytes(teacher, trainer, dtype))
    needs = workload.sampler
    if not needs or placement.sampler is None:
        return training, Counter()
    sampler = placement.sampler.abstract_mesh
    engine, frozen_again = _weight_bytes(model, sampler, dtype, sampling=True)
    return training, Counter(
        engine=engine * needs.weight_copies,
        caches=0 if needs.is_remote else choose_sizes(model, sampler, needs.capacity).pool_bytes,
        frozen=0 if needs.shares_frozen_weights else frozen_again,
    )


@lru_cache  # A plan's search for settings that fit asks about the same few meshes hundreds of times.
def _weight_bytes(model: Model, mesh: AbstractMesh, dtype: str, *, sampling: bool = False) -> tuple[int, int]:
    """Of what trains, and of what is frozen."""
    shapes = place(model, mesh, SAMPLER_RULES, dtype) if sampling else placed_for_training(model, mesh, dtype)
    trained, frozen = lora.split(shapes)
    return shard_bytes(trained), shard_bytes(frozen)


def held_together(training: Bytes, sampling: Bytes, workload: Workload) -> Bytes:
    """The most that devices which do both hold at once. If the two take turns, so do the gradient and the caches."""
    both = training + sampling
    if workload.takes_turns:
        del both[min("caches", "gradient", key=both.__getitem__)]
    return both


def bytes_free_for_caches(model: Model, workload: Workload, placement: Placement, device: float) -> float:
    """What a device of the sampler, which has that many bytes, has left while it samples."""
    training, sampling = resident_bytes(model, workload, placement)
    free = device - sampling.total() + sampling["caches"]
    if not workload.shares_devices:
        return free
    if workload.takes_turns:
        return free - training.total() + training["gradient"]
    return (free - training.total()) / 3  # The rest is for the trainer's activations.


def bytes_free_for_passes(
    model: Model, workload: Workload, placement: Placement, platform: str, device: float
) -> float:
    """What a device of the trainer, which has that many bytes, can spare for the activations of a pass."""
    training, sampling = resident_bytes(model, workload, placement)
    usable = _USABLE_WITH_ADAPTERS if platform == "gpu" and model.execution.lora else USABLE_FRACTION
    free = usable * device - training.total()
    if not workload.shares_devices or math.isinf(device):
        return free
    caches = sampling.pop("caches", 0)
    if caches and not workload.takes_turns:
        free -= max(caches, bytes_free_for_caches(model, workload, placement, device))
    return free - sampling.total()


def total_bytes(model: Model, workload: Workload) -> Bytes:
    """Over all devices, if nothing were held twice."""
    whole = abstract_mesh(MeshConfig(), 1)
    training, sampling = resident_bytes(model, workload, Placement(whole, whole))
    return held_together(training, sampling, workload)


def check_fits_machine(model: Model, workload: Workload, devices: Sequence[Any]) -> None:
    """Refuses a run that no mesh could fit. It needs no mesh, so it comes before any complaint about one."""
    if devices[0].platform == "cpu":
        available: float = host_bytes() * jax.process_count()
        where = "in all, and this machine's memory is"
    else:
        available = sum(map(device_bytes, devices))
        where = f"in all, and its {len(devices)} device(s) have"
    _refuse_above(available, total_bytes(model, workload), model, workload, where)


def check_fits_devices(model: Model, workload: Workload, placement: Placement) -> None:
    """Refuses a run whose resident arrays do not fit one device of its meshes."""
    device = placement.trainer.devices.flat[0]
    if device.platform == "cpu":
        return  # CPU devices have no memory of their own.
    training, sampling = resident_bytes(model, workload, placement)
    for needs in [held_together(training, sampling, workload)] if workload.shares_devices else [training, sampling]:
        _refuse_above(device_bytes(device), +needs, model, workload, "on one device, which has")


def _refuse_above(available: float, needs: Bytes, model: Model, workload: Workload, where: str) -> None:
    if needs.total() <= available:
        return
    parts = ", ".join(f"{name} {size / GIB:,.1f}" for name, size in needs.items() if size)
    remedies = ["more devices or another mesh", "a smaller model (the recipes qwen35_0.8b_gsm8k and quickstart)"]
    if needs["teacher"] and needs.total() - needs["teacher"] < available:
        remedies.insert(0, "a smaller teacher")
    if not model.execution.lora and needs["weights"] / 2 + needs["caches"] + needs["teacher"] < available:
        remedies.insert(0, "adapters alone (lora.rank=16)")
    if workload.sampler and needs.total() - needs["caches"] - needs["reference"] < available:
        remedies.insert(0, "fewer rollout.slots" + (", rl.kl_beta=0" if workload.has_reference else ""))
    raise UserError(
        f"{workload.model.path} ({parameter_count(model) / 1e9:.2f}B parameters) needs at least "
        f"{needs.total() / GIB:,.1f} GiB ({parts}) {where} {available / GIB:,.1f} GiB. Try {', or '.join(remedies)}. "
        "`maxqwen plan` finds settings and slices that fit"
    )
