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
from maxqwen.distributed.mesh import SAMPLER_RULES, abstract_mesh, batch_shards
from maxqwen.errors import UserError
from maxqwen.layers import lora
from maxqwen.layers.cache import cache_specs, empty_cache, slot_length
from maxqwen.layers.weight import named_weights, place
from maxqwen.model import Model, placed_for_training
from maxqwen.train.optimizer import state_copies
from maxqwen.train.placement import Placement
from maxqwen.train.workload import Workload

Bytes = Counter[str]  # by kind


def parameter_count(model: Model) -> int:
    """The model's own parameters; adapters are not counted."""
    return sum(math.prod(weight.shape) for name, weight in named_weights(model).items() if not lora.is_adapter(name))


def resident_bytes(model: Model, workload: Workload, placement: Placement) -> tuple[Bytes, Bytes]:
    """On one device of the trainer, and on one of the sampler."""
    dtype = model.execution.dtype
    trainer = placement.trainer.abstract_mesh
    master, frozen = _weight_bytes(model, trainer, "float32")
    # Under LoRA the reference is the frozen weights.
    copies = (workload.has_reference and not frozen) + workload.snapshots
    reference = copies * _weight_bytes(model, trainer, dtype)[0]
    optimiser = 2 * master
    if workload.optimizer is not None:
        optimiser = int(state_copies(workload.optimizer, lora.split(model)[0]) * master)
    training = Counter(weights=master, optimiser=optimiser, gradient=master, reference=reference, frozen=frozen)
    needs = workload.sampler
    if not needs or placement.sampler is None:
        return training, Counter()
    sampler = placement.sampler.abstract_mesh
    engine, frozen_again = _weight_bytes(model, sampler, dtype, sampling=True)
    length = slot_length(needs.capacity.max_prompt_tokens + needs.capacity.max_new_tokens)
    return training, Counter(
        engine=engine * needs.weight_copies,
        caches=0 if needs.is_remote else cache_bytes(model, sampler, needs.capacity.slots, length),
        frozen=0 if needs.shares_frozen_weights else frozen_again,
    )


@lru_cache  # A plan's search for settings that fit asks about the same few meshes hundreds of times.
def _weight_bytes(model: Model, mesh: AbstractMesh, dtype: str, *, sampling: bool = False) -> tuple[int, int]:
    """Of what trains, and of what is frozen."""
    shapes = place(model, mesh, SAMPLER_RULES, dtype) if sampling else placed_for_training(model, mesh, dtype)
    trained, frozen = lora.split(shapes)
    return shard_bytes(trained), shard_bytes(frozen)


def shard_bytes(shapes: Model | None) -> int:
    """One device's share of the weights."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def cache_bytes(model: Model, mesh: AbstractMesh, rows: int, length: int) -> int:
    """One device's share of the caches for that many sequences."""
    return math.ceil(rows / batch_shards(mesh)) * _row_bytes(model, mesh.shape["tensor"], length)


@lru_cache
def _row_bytes(model: Model, tensor: int, length: int) -> int:
    mesh = abstract_mesh(MeshConfig(tensor=tensor), tensor)
    with jax.sharding.use_abstract_mesh(mesh):
        cache = jax.eval_shape(lambda: empty_cache(model.architecture, 1, length, model.execution.dtype))
    arrays = zip(jax.tree.leaves(cache), jax.tree.leaves(cache_specs(model.architecture)), strict=True)
    return sum(x.size * x.dtype.itemsize // (tensor if "tensor" in spec else 1) for x, spec in arrays)


def total_bytes(model: Model, workload: Workload) -> Bytes:
    """Over all devices, if nothing were held twice."""
    whole = abstract_mesh(MeshConfig(), 1)
    training, sampling = resident_bytes(model, workload, Placement(whole, whole))
    return training + sampling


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
    for needs in [training + sampling] if workload.shares_devices else [training, sampling]:
        _refuse_above(device_bytes(device), +needs, model, workload, "on one device, which has")


def _refuse_above(available: float, needs: Bytes, model: Model, workload: Workload, where: str) -> None:
    if needs.total() <= available:
        return
    parts = ", ".join(f"{name} {size / GIB:,.1f}" for name, size in needs.items() if size)
    remedies = ["more devices or another mesh", "a smaller model (the recipes qwen35_0.8b_gsm8k and quickstart)"]
    if not model.execution.lora and needs["weights"] / 2 + needs["caches"] < available:
        remedies.insert(0, "adapters alone (lora.rank=16)")
    if needs.total() - needs["caches"] - needs["reference"] < available:
        remedies.insert(0, "fewer rollout.slots" + (", rl.kl_beta=0" if workload.has_reference else ""))
    raise UserError(
        f"{workload.config.model.path} ({parameter_count(model) / 1e9:.2f}B parameters) needs at least "
        f"{needs.total() / GIB:,.1f} GiB ({parts}) {where} {available / GIB:,.1f} GiB. Try {', or '.join(remedies)}. "
        "`maxqwen plan` finds settings and slices that fit"
    )
