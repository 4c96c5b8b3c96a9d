"""The safetensors files of a model folder."""

import hashlib
import os
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from maxqwen.errors import UserError
from maxqwen.hub import ModelSource
from maxqwen.weights.names import Region

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
FLOAT_DTYPES = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}


@dataclass(frozen=True)
class Tensor:
    file: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it


class Shards:
    """Lists every tensor, and reads parts of them."""

    def __init__(self, source: ModelSource) -> None:
        self.name = source.name
        self.tensors: dict[str, Tensor] = {}
        self._paths = {file: os.fspath(source.fetch(file)) for file in _shard_files(source)}
        for file in self._paths:
            with self._open(file) as opened:
                for name in opened.keys():  # noqa: SIM118 (not a mapping)
                    if name in self.tensors:
                        raise UserError(f"{self.name}: {name} is in both {self.tensors[name].file} and {file}")
                    view = opened.get_slice(name)
                    self.tensors[name] = Tensor(file, tuple(view.get_shape()), view.get_dtype())

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        # Opened for each read: the pages of a file that stays mapped add up to a whole copy in memory.
        with self._open(self.tensors[name].file) as opened:
            return opened.get_tensor(name) if region is None else opened.get_slice(name)[region]

    def fingerprint(self) -> str:
        """Tells checkpoints apart by a few dozen samples of each file."""
        digest = hashlib.sha256()
        for path in self._paths.values():
            with open(path, "rb") as file:
                for offset in np.linspace(0, os.path.getsize(path), 64, endpoint=False, dtype=np.int64):
                    file.seek(int(offset))
                    digest.update(file.read(16384))
        return digest.hexdigest()[:16]

    def _open(self, file: str) -> Any:
        try:
            return safetensors.safe_open(self._paths[file], framework="numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise UserError(f"{self._paths[file]} is cut off or is not a safetensors file ({error})") from None


def _shard_files(source: ModelSource) -> list[str]:
    if INDEX_FILE in source.files:
        weight_map = source.read_json(INDEX_FILE).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
            raise UserError(f"{source.name}: {INDEX_FILE} has no weight_map from tensor names to file names")
        return sorted(set(weight_map.values()))
    if SINGLE_FILE not in source.files:
        raise UserError(
            f"{source.name} has neither {SINGLE_FILE} nor {INDEX_FILE}. Only safetensors weights are read; "
            "model.init=random needs none"
        )
    return [SINGLE_FILE]
