"""Writes a model as a Hugging Face folder that has its source's names, shapes, dtypes and other files."""

import json
import math
import os
import shutil
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np
import safetensors
import safetensors.numpy

from maxqwen.chat import TOKENIZER_FILES
from maxqwen.hub import ModelSource
from maxqwen.layers.weight import named_weights
from maxqwen.model import Model
from maxqwen.weights.load import match_tensors
from maxqwen.weights.names import TIED_HEAD, Entry, name_table
from maxqwen.weights.shards import FLOAT_DTYPES, INDEX_FILE, SINGLE_FILE, Shards, Tensor

_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "LICENSE",
)
_FILE_BYTES = 4 * 2**30


def export_model(
    model: Model, folder: Path, source: ModelSource, tokenizer: ModelSource, shards: Shards | None
) -> None:
    """`shards` is None for a model that began at random, which is written in bf16. The folder appears whole."""
    partial, replaced = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "replaced"))
    for leftover in (partial, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(parents=True)
    for origin, names in ((source, _MODEL_FILES), (tokenizer, TOKENIZER_FILES)):
        for name in set(names) & set(origin.files):
            (partial / name).write_bytes(origin.fetch(name).read_bytes())
    _write_weights(model, partial, shards)
    if folder.exists():
        # What the user put beside an earlier export stays.
        ours = {path.name for path in partial.iterdir()}
        shutil.copytree(folder, partial, True, lambda at, _: ours if at == str(folder) else (), dirs_exist_ok=True)
        folder.rename(replaced)
    partial.rename(folder)
    shutil.rmtree(replaced, ignore_errors=True)


def _write_weights(model: Model, folder: Path, shards: Shards | None) -> None:
    table = match_tensors(model, shards.tensors, shards.name) if shards else name_table(model)
    tensors = shards.tensors if shards else _new_tensors(table)
    entries = {name: entry for entry in table for name in entry.tensors}
    weights = named_weights(model)
    files = defaultdict(list)
    for name, tensor in tensors.items():
        files[tensor.file].append(name)
    total_bytes = 0
    for file, names in files.items():
        values: dict[str, np.ndarray] = {}
        for name in names:
            if name in values:
                continue
            if entry := entries.get(name):
                weight = weights[entry.weight]
                trained = entry.split(jax.device_get(weight if entry.period is None else weight[entry.period]))
            elif name == TIED_HEAD:
                trained = {name: jax.device_get(model.head)}
            else:
                assert shards
                values[name] = shards.read(name)
                continue
            for part, value in trained.items():
                if tensors[part].file == file:
                    values[part] = np.ascontiguousarray(value, FLOAT_DTYPES[tensors[part].dtype])
        total_bytes += sum(value.nbytes for value in values.values())
        _save(values, folder / file)
    if list(files) != [SINGLE_FILE]:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": {n: t.file for n, t in tensors.items()}}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True))


def _save(values: dict[str, np.ndarray], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        safetensors.numpy.save_file(values, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from None
    # safetensors leaves its files readable by their owner alone.
    os.chmod(path, path.parent.stat().st_mode & 0o666)


def _new_tensors(table: list[Entry]) -> dict[str, Tensor]:
    sizes = np.array([2 * math.prod(entry.shape) for entry in table])
    _, numbers = np.unique((sizes.cumsum() - sizes) // _FILE_BYTES, return_inverse=True)
    count = numbers[-1] + 1
    files = [f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else SINGLE_FILE for number in numbers]
    return {entry.name: Tensor(file, entry.shape, "BF16") for entry, file in zip(table, files, strict=True)}
