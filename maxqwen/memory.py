"""Refuses a run that cannot fit, from `config.json` alone. Activations come on top, so this is a lower bound."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.sharding import Mesh

from maxqwen.cache import empty_cache
from maxqwen.config.schema import Config
from maxqwen.errors import UserError
from maxqwen.layers.weight import map_weights, storage_dtype
from maxqwen.model import Model

_GIB = 2**30


def parameter_count(model: Model) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(model))


def check_fits_machine(model: Model, config: Config, devices: Sequence[Any]) -> None:
    """Even with everything split perfectly. It needs no mesh, so it comes before any complaint about one."""
    dtype = model.execution.dtype
    rounded = _bytes(map_weights(lambda _, w: w.get_value().update(dtype=storage_dtype(w, dtype)), model))
    needs = _needs(config, _bytes(model), rounded, rounded, _cache_bytes(model, config))
    available = _host_bytes() if devices[0].platform == "cpu" else sum(map(_device_bytes, devices))
    where = "this machine's memory is" if devices[0].platform == "cpu" else f"its {len(devices)} device(s) have"
    _refuse_above(available, needs, model, config, f"in all, and {where}")


def check_fits_devices(trainer: Model, sampler: Model, config: Config, trainer_mesh: Mesh, sampler_mesh: Mesh) -> None:
    """With the shardings that the two models' shapes carry."""
    if trainer_mesh.devices.flat[0].platform == "cpu":
        return  # CPU devices have no memory of their own.
    master = _bytes(trainer)
    cache = _cache_bytes(trainer, config) // sampler_mesh.size
    reference = master // 2 if trainer.execution.dtype == "bfloat16" else master
    training, sampling = _needs(config, master, reference, 0, 0), _needs(config, 0, 0, _bytes(sampler), cache)
    parts = [training, sampling] if config.rollout.device_fraction else [training + sampling]
    for needs in parts:
        _refuse_above(_device_bytes(jax.local_devices()[0]), needs, trainer, config, "on one device, which has")


def _needs(config: Config, master: int, reference: int, sampler: int, cache: int) -> Counter[str]:
    needs = {"weights, gradient and optimiser": 4 * master, "KL reference": reference if config.rl.kl_beta else 0}
    return +Counter(needs | {"sampler": sampler, "sampler's cache": cache})


def _refuse_above(available: float, needs: Counter[str], model: Model, config: Config, where: str) -> None:
    if needs.total() <= available:
        return
    parts = ", ".join(f"{name} {size / _GIB:,.1f}" for name, size in needs.items())
    remedies = ["more devices or another mesh", "a smaller model (the recipes qwen35_0.8b_gsm8k and quickstart)"]
    if needs.total() - needs["sampler's cache"] - needs["KL reference"] < available:
        remedies.insert(0, "fewer rollout.slots" + (", rl.kl_beta=0" if needs["KL reference"] else ""))
    raise UserError(
        f"{config.model.path} ({parameter_count(model) / 1e9:.2f}B parameters) needs at least "
        f"{needs.total() / _GIB:,.1f} GiB ({parts}) {where} {available / _GIB:,.1f} GiB. Try {', or '.join(remedies)}"
    )


def _cache_bytes(model: Model, config: Config) -> int:
    sizes = (config.slots, config.longest_sample, model.execution.dtype)
    return _bytes(jax.eval_shape(lambda: empty_cache(model.architecture, *sizes)))


def _bytes(shapes: Any) -> int:
    """Of one device's share, for shapes that have shardings."""
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize for x in leaves)


def _device_bytes(device: Any) -> float:
    # Another host's device gives no statistics, and is of the same kind as ours.
    local = device if device in jax.local_devices() else jax.local_devices()[0]
    return (local.memory_stats() or {}).get("bytes_limit") or math.inf


def _host_bytes() -> int:
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(psutil.virtual_memory().total, int(limit)) if limit.isdigit() else psutil.virtual_memory().total
