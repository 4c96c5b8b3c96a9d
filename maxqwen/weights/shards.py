"""The safetensors files of a model folder."""

import os
from dataclasses import dataclass

import numpy as np

from maxqwen.distributed import hosts
from maxqwen.errors import UserError
from maxqwen.storage import files
from maxqwen.storage.hub import ModelSource
from maxqwen.weights import fingerprint
from maxqwen.weights.names import Region
from maxqwen.weights.tensor_file import BucketFile, LocalFile, RemoteFile

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Tensor:
    """Where a tensor is stored, with its shape and dtype."""

    file: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it


class Shards:
    """All weight files of one model. It lists their tensors, and reads parts of them."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.name = source.name
        self._fingerprint = ""
        self._sample = ""
        self.tensors: dict[str, Tensor] = {}
        self._files = {file: _open(source, file) for file in _shard_files(source)}
        self.are_remote = any(isinstance(file, RemoteFile) for file in self._files.values())
        for file, content in self._files.items():
            for name, shape, dtype in content.listing():
                if name in self.tensors:
                    raise UserError(f"{self.name}: {name} is in both {self.tensors[name].file} and {file}")
                self.tensors[name] = Tensor(file, shape, dtype)

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        """Reads a tensor, or a region of it. A remote file sends whole rows, so only the first axis saves traffic."""
        return self._files[self.tensors[name].file].read(name, region)

    def fingerprint(self) -> str:
        """Returns a fingerprint of every byte of every tensor. It is taken once, at the first call."""
        self._fingerprint = self._fingerprint or fingerprint.of_every_byte(self._files.values())
        return self._fingerprint

    def sample(self) -> str:
        """Returns the fingerprint that some stored runs hold in place of the whole one."""
        self._sample = self._sample or fingerprint.of_a_sample(self._files.values())
        return self._sample

    def fingerprint_like(self, stored: str) -> str:
        """Returns the fingerprint of the kind that can be compared with `stored`."""
        return self.sample() if fingerprint.is_sample(stored) else self.fingerprint()


def _open(source: ModelSource, name: str) -> LocalFile | RemoteFile:
    # A lone host needs every byte, so it downloads the file and has it in the cache for the next run.
    if hosts.count() > 1 and (on_hub := source.in_parts(name)):
        return RemoteFile(on_hub)
    path = os.fspath(source.fetch(name))
    return RemoteFile(BucketFile(path)) if files.is_remote(path) else LocalFile(path)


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
