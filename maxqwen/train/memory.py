"""What a run keeps on each device, from shapes alone. Activations come on top, so a refusal here is certain."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from maxqwen.config.schema import Config, MeshConfig
from maxqwen.distributed.devices import GIB, device_bytes, host_bytes
from maxqwen.distributed.mesh import SAMPLER_RULES, abstract_mesh, batch_shards
from maxqwen.errors import UserError
from maxqwen.layers import lora
from maxqwen.layers.cache import cache_specs, empty_cache, slot_length
from maxqwen.layers.weight import named_weights, place
from maxqwen.model import Model, placed_for_training

Bytes = Counter[str]  # by kind


def parameter_count(model: Model) -> int:
    """Adapters are not counted."""
    return sum(math.prod(weight.shape) for name, weight in named_weights(model).items() if not lora.is_adapter(name))


def resident_bytes(model: Model, config: Config, trainer: AbstractMesh, sampler: AbstractMesh) -> tuple[Bytes, Bytes]:
    """On one device of the trainer, and on one of the sampler."""
    dtype = model.execution.dtype
    master, frozen = _weight_bytes(model, trainer, "float32")
    overlaps, remote = config.rl.max_staleness > 0, config.rollout.engine == "remote"
    # Stale samples are checked against copies of the weights: those in use, the newest, and the last to be checked.
    copies = (config.rl.kl_beta > 0 and not frozen) + 3 * overlaps + config.masks_second_moment
    reference = copies * _weight_bytes(model, trainer, dtype)[0]
    engine, frozen_again = _weight_bytes(model, sampler, dtype, sampling=True)
    caches = 0 if remote else cache_bytes(model, sampler, config.slots, slot_length(config.longest_sample))
    training = Counter(weights=master, optimiser=2 * master, gradient=master, reference=reference, frozen=frozen)
    frozen_again *= not config.shares_frozen_weights
    # Beside those in use: the next weights, and the base of a delta.
    engine *= 1 + overlaps + (config.sync.mode == "delta")
    return training, Counter(engine=engine, caches=caches, frozen=frozen_again)


@lru_cache  # A plan's search for settings that fit asks about the same few meshes hundreds of times.
def _weight_bytes(model: Model, mesh: AbstractMesh, dtype: str, *, sampling: bool = False) -> tuple[int, int]:
    """Of what trains, and of what is frozen."""
    shapes = place(model, mesh, SAMPLER_RULES, dtype) if sampling else placed_for_training(model, mesh, dtype)
    trained, frozen = lora.split(shapes)
    return shard_bytes(trained), shard_bytes(frozen)


def shard_bytes(shapes: Model | None) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def cache_bytes(model: Model, mesh: AbstractMesh, rows: int, length: int) -> int:
    """One device's share."""
    return math.ceil(rows / batch_shards(mesh)) * _row_bytes(model, mesh.shape["tensor"], length)


@lru_cache
def _row_bytes(model: Model, tensor: int, length: int) -> int:
    mesh = abstract_mesh(MeshConfig(tensor=tensor), tensor)
    with jax.sharding.use_abstract_mesh(mesh):
        cache = jax.eval_shape(lambda: empty_cache(model.architecture, 1, length, model.execution.dtype))
    arrays = zip(jax.tree.leaves(cache), jax.tree.leaves(cache_specs(model.architecture)), strict=True)
    return sum(x.size * x.dtype.itemsize // (tensor if "tensor" in spec else 1) for x, spec in arrays)


def total_bytes(model: Model, config: Config) -> Bytes:
    """Over all devices, were nothing held twice."""
    whole = abstract_mesh(MeshConfig(), 1)
    training, sampling = resident_bytes(model, config, whole, whole)
    return training + sampling


def check_fits_machine(model: Model, config: Config, devices: Sequence[Any]) -> None:
    """It needs no mesh, so it comes before any complaint about one."""
    available = sum(map(device_bytes, devices)) if devices[0].platform != "cpu" else host_bytes() * jax.process_count()
    where = "this machine's memory is" if devices[0].platform == "cpu" else f"its {len(devices)} device(s) have"
    _refuse_above(available, total_bytes(model, config), model, config, f"in all, and {where}")


def check_fits_devices(model: Model, config: Config, trainer: Mesh, sampler: Mesh) -> None:
    device = trainer.devices.flat[0]
    if device.platform == "cpu":
        return  # CPU devices have no memory of their own.
    training, sampling = resident_bytes(model, config, trainer.abstract_mesh, sampler.abstract_mesh)
    for needs in [training, sampling] if config.rollout.device_fraction else [training + sampling]:
        _refuse_above(device_bytes(device), +needs, model, config, "on one device, which has")


def _refuse_above(available: float, needs: Bytes, model: Model, config: Config, where: str) -> None:
    if needs.total() <= available:
        return
    parts = ", ".join(f"{name} {size / GIB:,.1f}" for name, size in needs.items() if size)
    remedies = ["more devices or another mesh", "a smaller model (the recipes qwen35_0.8b_gsm8k and quickstart)"]
    if not config.lora.rank and needs["weights"] / 2 + needs["caches"] < available:
        remedies.insert(0, "adapters alone (lora.rank=16)")
    if needs.total() - needs["caches"] - needs["reference"] < available:
        remedies.insert(0, "fewer rollout.slots" + (", rl.kl_beta=0" if config.rl.kl_beta else ""))
    raise UserError(
        f"{config.model.path} ({parameter_count(model) / 1e9:.2f}B parameters) needs at least "
        f"{needs.total() / GIB:,.1f} GiB ({parts}) {where} {available / GIB:,.1f} GiB. Try {', or '.join(remedies)}. "
        "`maxqwen plan` finds settings and slices that fit"
    )
