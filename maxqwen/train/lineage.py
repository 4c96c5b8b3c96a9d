"""What a run began from: the model at its `model.path`, or its own copy of a checkpoint or an adapter."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maxqwen.config.schema import ModelConfig
from maxqwen.errors import UserError
from maxqwen.storage import bucket, files
from maxqwen.storage.hub import resolve_model
from maxqwen.storage.json_file import read_json_object
from maxqwen.train.run_folder import read_run_config
from maxqwen.weights.adapters import SETTINGS_FILE, SavedAdapter
from maxqwen.weights.base import Base

COPY_FOLDER = "starting_model"
RECORD_FILE = "starting_model.json"


@dataclasses.dataclass(frozen=True)
class Lineage:
    """The record of where a run's `starting_model/` was copied from. A run from a model folder has neither."""

    description: str  # such as "the checkpoint of step 4 in runs/a"
    paths: list[str]  # `model.path` as it was given, and as the run's config.yml has it
    commit: str | None  # of an adapter on the hub
    lora: str  # the summary of the run's `lora` section
    is_adapter: bool  # The copy is an adapter that goes on training, and not a whole model.
    tokenizer: str | None  # if the source had its tokenizer apart from its model
    tokenizer_revision: str | None

    @property
    def last_file(self) -> str:
        """The file that is written last, without which the copy is unfinished."""
        return SETTINGS_FILE if self.is_adapter else "config.json"


@bucket.errors()
def read_lineage(run: Path) -> Lineage | None:
    """Returns the record in a run's folder, or None if the run holds no copy of its starting model."""
    if not (run / RECORD_FILE).exists():
        return None
    try:
        return Lineage(**read_json_object(files.user_path(run / RECORD_FILE)))
    except TypeError:
        raise UserError(f"{run / RECORD_FILE} has been changed, or is from a newer maxqwen than this one") from None


@bucket.errors()
def copied_model(run: Path, lineage: Lineage, config: ModelConfig) -> ModelConfig:
    """Returns `config` with the run's copy in place of the model that it names."""
    if not (run / COPY_FOLDER / lineage.last_file).exists():
        raise UserError(
            f"{run / COPY_FOLDER / lineage.last_file} is missing. That folder is the run's copy of "
            f"{lineage.description}, which it began from and still needs; put it back"
        )
    return with_tokenizer(local_model(config, run / COPY_FOLDER), lineage)


def run_model(run: Path) -> ModelConfig:
    """Returns the settings that name a run's starting model and its tokenizer."""
    config = read_run_config(run).model
    lineage = read_lineage(run)
    return copied_model(run, lineage, config) if lineage else config


def run_base(run: Path, identity: Mapping[str, Any], wanted: ModelConfig | None = None) -> Base:
    """Returns the model under a run's checkpoints, to be checked against the `identity` that one of them records.

    It has the run's tokenizer, unless `wanted` names another.
    """
    config = run_model(run)
    if wanted and wanted.tokenizer:
        config = with_tokenizer(config.model_copy(update={"tokenizer": None}), wanted)
    lineage = read_lineage(run)
    seed = read_run_config(run).seed
    if lineage and lineage.is_adapter:
        adapter = SavedAdapter(resolve_model(config.path))
        return Base(adapter.base_config(config), seed, adapter.base_record(), config.path)
    return Base(config, seed, identity, run)


def local_model(config: ModelConfig, folder: Path) -> ModelConfig:
    """Returns `config` with the trained weights in `folder` as its model."""
    return config.model_copy(update={"path": str(folder), "init": "pretrained", "revision": None})


def with_tokenizer(config: ModelConfig, other: ModelConfig | Lineage) -> ModelConfig:
    """Returns `config` with the tokenizer that `other` names, unless it names one itself."""
    if config.tokenizer:
        return config
    return config.model_copy(update={"tokenizer": other.tokenizer, "tokenizer_revision": other.tokenizer_revision})
