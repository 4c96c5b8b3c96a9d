"""A model to sample from, as users have it: a model folder or hub id, a PEFT adapter, or a run's folder."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from absl import logging

from maxqwen.config.schema import LoRAConfig, ModelConfig
from maxqwen.distributed.mesh import SAMPLER_RULES
from maxqwen.layers import lora
from maxqwen.layers.weight import map_weights, named_weights, place
from maxqwen.model import Model
from maxqwen.storage import files
from maxqwen.storage.hub import ModelSource, hub_id, resolve_model
from maxqwen.train.identity import newest_identity
from maxqwen.train.run_folder import has_current_export, read_run_config, run_path
from maxqwen.weights.adapters import SETTINGS_FILE, SavedAdapter
from maxqwen.weights.base import find_base
from maxqwen.weights.origin import Origin


@dataclass(frozen=True)
class SavedModel:
    origin: Origin
    lora: LoRAConfig | None
    # Fills in shapes, and gives the step that the weights are from: 0 unless they are a checkpoint's.
    _read: Callable[[Model], tuple[Model, int]]

    def weights(self, shapes: Model) -> tuple[Model, int]:
        """`shapes` are an engine's."""
        execution, mesh = shapes.execution, jax.tree.leaves(shapes)[0].sharding.mesh
        model, step = self._read(place(Model(shapes.architecture, execution), mesh, SAMPLER_RULES, execution.dtype))
        return _unroll(model, shapes) if model.scanned else model, step


def find_model(config: ModelConfig, seed: int = 0) -> SavedModel:
    """A finished run gives its export, and any other its newest checkpoint.

    Adapters and checkpoints are checked against the model that they were trained on, once `weights` has fetched it.
    """
    source = resolve_model(config.path, config.revision)
    if "config.json" not in source.files and SETTINGS_FILE in source.files:
        return _find_adapter(source, config, seed)
    if "config.json" not in source.files and "config.yml" in source.files and not hub_id(config.path):
        return _find_in_run(run_path(config.path), config)
    origin = Origin(config, seed)
    return SavedModel(origin, None, partial(_whole_model, origin))


def _find_in_run(run: Path, config: ModelConfig) -> SavedModel:
    trained = read_run_config(run)
    if not has_current_export(run):
        from maxqwen.train.export import read_checkpoint  # Orbax takes seconds to import.

        origin = find_base(trained.model, trained.seed, newest_identity(run), run)
        return SavedModel(origin, trained.lora if trained.lora.rank else None, partial(read_checkpoint, run, origin))
    if not trained.lora.rank:
        whole = {"path": str(run / "export"), "init": "pretrained", "revision": None}
        return find_model(config.model_copy(update=whole))
    # Not the merged export, whose update a sampler in bf16 would round away. An adapter holds no tokenizer.
    with_tokenizer = config if config.tokenizer else trained.model
    adapter = {"path": str(run / "adapter"), "init": trained.model.init, "revision": None}
    return find_model(with_tokenizer.model_copy(update=adapter), trained.seed)


def _find_adapter(source: ModelSource, config: ModelConfig, seed: int) -> SavedModel:
    adapter = SavedAdapter(source)
    recorded = adapter.base_record() or _record_of_its_run(source)
    if not recorded:
        logging.info("%s holds no fingerprint of its base, so %s is taken on trust", source.name, adapter.base)
    base = config.model_copy(update={"path": adapter.base, "revision": adapter.revision})
    origin = find_base(base, seed, recorded, source.name)

    def read(shapes: Model) -> tuple[Model, int]:
        origin.require(recorded, source.name)
        adapters, frozen = lora.split(shapes)
        assert frozen is not None
        return lora.join(adapter.read(adapters, origin.names(shapes)), origin.weights(frozen)), 0

    return SavedModel(origin, adapter.config, read)


def _record_of_its_run(adapter: ModelSource) -> dict[str, Any]:
    """For an adapter that records nothing itself, but lies where a run puts it: `adapter` or `exports/*/adapter`."""
    if adapter.commit:
        return {}
    folder = run_path(adapter.name)
    folder = folder if files.is_remote(folder) else folder.resolve()
    if folder.name != "adapter":
        return {}
    return newest_identity(folder.parents[2] if folder.parent.parent.name == "exports" else folder.parent)


def _whole_model(origin: Origin, shapes: Model) -> tuple[Model, int]:
    if shapes.execution.dtype == "bfloat16" and origin.source.read_json("config.json").get("dtype") == "float32":
        logging.warning(
            "%s is in float32, and computing in bfloat16 rounds small updates away. To keep them, give "
            "--dtype float32 or model.compute_dtype=float32, or load a LoRA run's adapter",
            origin.source.name,
        )
    return origin.weights(shapes), 0


def _unroll(scanned: Model, shapes: Model) -> Model:
    """Frees each stack as it goes, where `Model.unrolled` would need room for two models."""
    weights, wanted, layers = named_weights(scanned), named_weights(shapes), {}
    for name, stack in weights.items():
        if name.startswith("layers."):
            _, position, rest = name.split(".", 2)
            for period, layer in enumerate(jax.jit(jnp.unstack, out_shardings=wanted[name].sharding)(stack)):
                layers[f"layers.{period * len(scanned.layers) + int(position)}.{rest}"] = layer.block_until_ready()
            stack.delete()
    return map_weights(lambda name, _: layers.get(name, weights.get(name)), shapes)
