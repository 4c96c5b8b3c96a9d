"""Finds the model that an adapter or a run was trained on, by what it recorded of that model."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from absl import logging

from maxqwen.config.schema import ModelConfig
from maxqwen.errors import UserError
from maxqwen.storage import files
from maxqwen.storage.hub import hub_id, resolve_model
from maxqwen.weights.origin import RANDOM, SEED, WEIGHTS, Origin
from maxqwen.weights.shards import Shards


def find_base(config: ModelConfig, seed: int, recorded: Mapping[str, Any], owner: str | Path) -> Origin:
    """The model at `config.path`, or the earlier export that has taken its recorded weights away from there.

    Call `Origin.require` on it before its weights are used. That is left to the caller, since it may download them.
    """
    if weights := recorded.get(WEIGHTS):
        config = config.model_copy(update={"init": "random" if weights == RANDOM else "pretrained"})
    if shards := search_exports(config.path, weights, owner):
        config = config.model_copy(update={"path": shards.name})
    try:
        origin = Origin(config, recorded.get(SEED, seed))
    except UserError as error:
        raise UserError(f"{owner} needs the model that it was trained on. {error}") from None
    if shards:
        origin.read_from(shards)
    return origin


def search_exports(path: str, fingerprint: str | None, owner: str | Path) -> Shards | None:
    """If `path` is the export of a run that has gone on, whichever of that run's exports has these weights."""
    if fingerprint in (None, RANDOM) or not (earlier := _earlier_exports(path)):
        return None
    for folder in (path, *earlier):
        with suppress(UserError):  # An export that is gone or damaged is not the one.
            shards = Shards(resolve_model(folder))
            if shards.fingerprint_like(fingerprint) == fingerprint:
                if folder != path:
                    logging.warning("%s was trained on an earlier %s, so its base is read from %s", owner, path, folder)
                return shards
    return None


def _earlier_exports(path: str) -> list[str]:
    """The newest first."""
    if hub_id(path):
        return []
    folder = files.user_path(path)
    folder = folder if files.is_remote(folder) else folder.resolve()
    with files.reading(folder):
        found = [str(each) for each in folder.parent.glob("exports/*/export")] if folder.name == "export" else []
    return sorted(found, key=lambda name: (len(name), name), reverse=True)
