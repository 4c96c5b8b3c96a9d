"""Reads a checkpoint into a model's shapes, one device's shard at a time."""

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import SingleDeviceSharding
from jax.typing import DTypeLike

from maxqwen.config.architecture import read_architecture
from maxqwen.errors import UserError
from maxqwen.hub import resolve_model
from maxqwen.layers.weight import map_weights, storage_dtype
from maxqwen.model import Execution, Model
from maxqwen.weights.names import CARRIED, TIED_HEAD, Entry, Region, name_table
from maxqwen.weights.shards import FLOAT_DTYPES, Shards, Tensor


def load_model(path_or_hub_id: str | os.PathLike[str], dtype: DTypeLike = "float32") -> Model:
    """Loads a Hugging Face folder or hub model onto the default device, to compute in float32 or bfloat16."""
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in ("float32", "bfloat16"):
        raise UserError(f"dtype must be float32 or bfloat16, not {name}")
    source = resolve_model(path_or_hub_id)
    model = Model(read_architecture(source.fetch("config.json")), Execution(name))
    sharding = SingleDeviceSharding(jax.local_devices()[0])
    shapes = map_weights(lambda _, w: w.get_value().update(dtype=storage_dtype(w, name), sharding=sharding), model)
    return read_weights(shapes, Shards(source))


def read_weights(shapes: Model, shards: Shards) -> Model:
    """`shapes` gives each weight's dtype and sharding. The host never holds more than one shard of one weight."""
    entries = defaultdict(list)
    for entry in match_tensors(shapes, shards.tensors, shards.name):
        entries[entry.weight].append(entry)
    if shapes.architecture.tied_embeddings and TIED_HEAD in shards.tensors:
        _check_tied(shards, entries["embed_tokens.weight"][0].name)

    def read(name: str, weight: nnx.Param) -> jax.Array:
        shape, dtype, sharding = (getattr(weight.get_value(), key) for key in ("shape", "dtype", "sharding"))
        stacked = entries[name][0].period is not None
        on_devices: dict[str, jax.Array] = {}
        arrays = []
        for device, region in sharding.addressable_devices_indices_map(shape).items():
            shard: Any = on_devices.get(str(region))
            if shard is None:
                shard = np.empty(sharding.shard_shape(shape), dtype)
                for entry in entries[name]:
                    shard[entry.period if stacked else ...] = _read_region(shards, entry, region[stacked:])
            arrays.append(jax.device_put(shard, device).block_until_ready())
            on_devices[str(region)] = arrays[-1]
        return jax.make_array_from_single_device_arrays(shape, sharding, arrays)

    return map_weights(read, shapes)


def match_tensors(model: Model, tensors: Mapping[str, Tensor], where: str) -> list[Entry]:
    """The name table, once every weight has its tensors and every tensor a purpose."""
    table = name_table(model, tensors)
    expected = {name: shape for entry in table for name, shape in entry.tensors.items()}
    spare = [name for name in tensors if name not in expected and name != TIED_HEAD and not CARRIED.fullmatch(name)]
    faults = [f"{name} is missing" for name in expected if name not in tensors]
    faults += [f"{name} has no place in the model" for name in spare]
    for name in sorted(expected.keys() & tensors.keys()):
        if tensors[name].shape != expected[name]:
            faults.append(f"{name} has shape {list(tensors[name].shape)}, not {list(expected[name])}")
        elif tensors[name].dtype not in FLOAT_DTYPES:
            faults.append(f"{name} is {tensors[name].dtype}, and quantised weights are not supported")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UserError(f"{where}: the weights do not fit config.json: {'; '.join(faults[:3])}{more}")
    return table


def _check_tied(shards: Shards, embedding: str) -> None:
    rows = (slice(min(1024, shards.tensors[embedding].shape[0])),)
    if not np.array_equal(shards.read(TIED_HEAD, rows), shards.read(embedding, rows)):
        raise UserError(f"{shards.name}: config.json sets tie_word_embeddings, but {TIED_HEAD} is not the embedding")


def _read_region(shards: Shards, entry: Entry, region: Region) -> np.ndarray:
    if entry.transposed:
        region = (*region[:-2], region[-1], region[-2])
    if entry.experts:
        experts = (np.concatenate([shards.read(name) for name in names]) for names in entry.experts[region[0]])
        stored = np.stack([expert[region[1:]] for expert in experts])
    elif entry.rows is not None:
        stored = shards.read(entry.name).reshape(len(entry.rows), -1)[entry.rows[region[0]], region[1]]
    else:
        stored = shards.read(entry.name, region)
    return stored.swapaxes(-1, -2) if entry.transposed else stored
