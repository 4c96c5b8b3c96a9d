"""Decides which models `maxqwen eval` is meant to score, and with which settings."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from maxqwen.config.reader import read_config, read_request, recipes_dir, validate
from maxqwen.config.schema import Config, ModelConfig
from maxqwen.config.sources import with_settings
from maxqwen.config.tasks import task_settings
from maxqwen.config.usage import refuse_unread
from maxqwen.errors import UserError
from maxqwen.storage import bucket
from maxqwen.storage.hub import hub_id
from maxqwen.train.lineage import COPY_FOLDER
from maxqwen.train.run_folder import read_run_config, run_path
from maxqwen.train.saved import SavedModel, checked_step, find_model, find_start, holds_weights, is_run

_log = logging.getLogger(__name__)

BASE = "base"  # in place of a model's name: the one that the scored model began from
# Where a run's folder holds models.
_PLACES_IN_RUN = ("checkpoints/*", "export", "adapter", "exports/*/export", "exports/*/adapter", COPY_FOLDER)


def config_to_score(source: str, overrides: Sequence[str], step: str | None = None) -> Config:
    """Returns the settings to evaluate with, whose `model.path` is the model to score.

    `source` is a config, or else a run's folder, its config.yml or a model inside it, which give the run's settings.
    """
    run, inside = _run_of(source) or (None, None)
    file = source if run is None else str(run / "config.yml")
    request = read_request(Config, file, overrides)
    config = validate(Config, request)
    refuse_unread("eval", request)
    named = request.given.overridden
    names_model = "model.path" in named
    if run is None and not names_model and step is None:
        _warn_if_trained(config)
    if run and not names_model:  # Not output_dir, which is out of date if the folder was moved.
        config = with_settings(config, "model", path=str(inside))
    if run and config.model.path != read_config(Config, file).model.path:
        of_any_model = {"revision": None, "init": "pretrained"}  # The run's own are those of its base.
        config = with_settings(config, "model", **{k: v for k, v in of_any_model.items() if f"model.{k}" not in named})
    if step is not None:
        if run is None and not names_model:
            raise UserError(f"--step needs a run's folder: maxqwen eval {shlex.quote(config.output_dir)} --step N")
        config = with_settings(config, "model", path=_checkpoint_path(config.model.path, step))
    return config


def model_to_compare(name: str, scored: SavedModel, seed: int) -> SavedModel:
    """Returns the model that `--against` names. It has its own tokenizer, whatever the scored model's is."""
    if name == BASE:
        return find_start(scored, _run_that_trained(scored))
    if not name:
        raise UserError(f"--against needs a saved model, or {BASE}")
    return find_model(ModelConfig(path=name), seed)


def run_on_own_sets(config: Config, scored: SavedModel) -> Path | None:
    """Returns the run that trained the model, if `config` scores it on any set of that run."""
    with suppress(UserError):  # An export can be scored even if its run's settings cannot be read.
        if run := _run_that_trained(scored):
            own = [each.data for each in task_settings(read_run_config(run)).values()]
            known = {data.train for data in own} | {source for data in own for _, source in data.eval_sources}
            asked = (source for each in task_settings(config).values() for _, source in each.data.eval_sources)
            return None if known.isdisjoint(asked) else run
    return None


def _run_that_trained(scored: SavedModel) -> Path | None:
    if scored.run:
        return scored.run
    source = scored.origin.source
    is_export = not scored.lora and not source.commit and Path(source.name).name == "export"
    found = _run_of(source.name) if is_export else None
    return found[0] if found else None


@bucket.errors()
def _checkpoint_path(path: str, step: str) -> str:
    if hub_id(path) or not is_run(run_path(path)):
        raise UserError(f"--step needs a run's folder, and {path} is not one")
    return str(run_path(path) / "checkpoints" / str(checked_step(step)))


@bucket.errors()
def _run_of(source: str) -> tuple[Path, Path] | None:
    """Returns the run's folder that `source` lies in, and the model that it means."""
    if "/" not in source and (recipes_dir() / f"{source}.yml").exists():
        return None  # A run's folder may be called like its recipe, and does not hide it.
    path = run_path(source)
    folder = path.parent if path.name == "config.yml" else path
    if is_run(folder):
        return folder, folder
    for place in _PLACES_IN_RUN:
        if path.match(place) and is_run(run := path.parents[place.count("/")]):
            return run, path
    return None


def _warn_if_trained(config: Config) -> None:
    with suppress(OSError), bucket.errors():  # Scoring the base needs no access to output_dir.
        if holds_weights(run_path(config.output_dir)):
            message = "This scores the base model, %s, and not the run trained in %s. For that: maxqwen eval %s"
            _log.warning(message, config.model.path, config.output_dir, shlex.quote(config.output_dir))
