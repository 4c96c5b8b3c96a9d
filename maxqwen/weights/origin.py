"""The model that a run starts from, as `model.*` names it."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from maxqwen.config.architecture import read_architecture
from maxqwen.config.schema import ModelConfig
from maxqwen.distributed import hosts
from maxqwen.errors import UserError
from maxqwen.layers import lora
from maxqwen.model import Model
from maxqwen.storage import files
from maxqwen.storage.hub import resolve_model
from maxqwen.weights.adapters import SETTINGS_FILE, adapter_files
from maxqwen.weights.export import export_files, export_model
from maxqwen.weights.load import match_tensors, read_weights
from maxqwen.weights.names import Entry, name_table
from maxqwen.weights.random import random_weights
from maxqwen.weights.shards import Shards

# Keys of what runs and adapters record of their first model, and the fingerprint of weights that a seed gives.
WEIGHTS, SAMPLE, SEED = "the model's weights", "a sample of the model's weights", "seed"
RANDOM = "random"


class Origin:
    """Only `config.json` is fetched until weights are asked for."""

    # Whether `weights` gives adapters that were trained earlier, and not ones that have no effect yet.
    continues_adapter = False

    def __init__(self, config: ModelConfig, seed: int) -> None:
        self._config, self._seed = config, seed
        self.source = resolve_model(config.path, config.revision)
        self.tokenizer = resolve_model(config.tokenizer, config.tokenizer_revision) if config.tokenizer else self.source
        # A host that cannot reach the hub uses its cache, which may be older.
        for key, source in (("model.revision", self.source), ("model.tokenizer_revision", self.tokenizer)):
            hosts.check_same({source.name: source.commit or "a folder"}, f"Set {key} to one commit")
        self.architecture = read_architecture(self.source.fetch("config.json"))

    @cached_property
    def _shards(self) -> Shards | None:
        return Shards(self.source) if self._config.init == "pretrained" else None

    def read_from(self, shards: Shards) -> None:
        """Takes the weights from a folder that has been searched out for them."""
        self.source = shards.source
        self._shards = shards

    def keep_in(self, folder: Path) -> None:
        """Copies into a new run's folder what the run could not find again later. A model folder needs no copy."""

    def check(self, shapes: Model) -> None:
        """Fetches the weights' files and matches them to the model."""
        if self._shards:
            match_tensors(shapes, self._shards.tensors, self._shards.name)

    def describe(self) -> dict[str, Any]:
        """What a run or an adapter records of the model, as JSON. It reads every weight, once."""
        described: dict[str, Any] = {}
        if not self._shards:
            described = {WEIGHTS: RANDOM}
        elif self._vouches:
            described = {WEIGHTS: self._shards.fingerprint(), SAMPLE: self._shards.sample()}
        return described | self._architecture_facts() | {SEED: self._seed}

    def require(self, recorded: Mapping[str, Any], owner: str | Path) -> None:
        """Refuses to be the base of `owner`, an adapter or a run, if that has `recorded` another model."""
        now = self._architecture_facts()
        if WEIGHTS in recorded and self._vouches:
            now[WEIGHTS] = self._shards.fingerprint_like(recorded[WEIGHTS]) if self._shards else RANDOM
        differing = [key for key in now if recorded.get(key, now[key]) != now[key]]
        if changes := [f"{key} was {recorded[key]} and is {now[key]}" for key in differing]:
            raise UserError(
                f"{self.source.name} is not the model that {owner} was trained on: {'; '.join(changes[-3:])}. "
                "Put that model back there, or name its folder in the adapter's base_model_name_or_path or the "
                "run's config.yml"
            )

    @property
    def _vouches(self) -> bool:
        """Whether this host fingerprints the weights. A bucket or a hub commit is the same for all, so one does."""
        return hosts.leads() or not (self.source.commit or files.is_remote(self.source.name))

    def _architecture_facts(self) -> dict[str, str]:
        facts = flatten(dataclasses.asdict(self.architecture))
        return {f"the model's {name}": str(value) for name, value in facts.items()}

    def weights(self, shapes: Model) -> Model:
        """Adapters start at no effect."""
        adapters, frozen = lora.split(shapes)
        if not self._shards:
            return random_weights(shapes, self._seed)
        if frozen is None:
            return read_weights(shapes, self._shards)
        return lora.join(random_weights(adapters, self._seed), read_weights(frozen, self._shards))

    def names(self, model: Model) -> list[Entry]:
        return name_table(model, self._shards.tensors if self._shards else ())

    def export(self, model: Model, folder: Path, dtype: str | None = None) -> None:
        """Writes a Hugging Face folder, by default in the precision that `model` is evaluated in."""
        export_model(model, folder, self.source, self.tokenizer, self._shards, dtype)

    def export_adapter(self, model: Model, folder: Path, dtype: str | None = None) -> None:
        """Writes the adapters as PEFT loads them, by default in FP32, with a record of this model."""
        contents = adapter_files(model, self.names(model), self.source, self.describe(), dtype or "float32")
        export_files(contents, folder, last=SETTINGS_FILE)


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= {f"{key}.{k}": v for k, v in flatten(value).items()} if isinstance(value, Mapping) else {key: value}
    return flat
