"""Which model `maxqwen eval` is meant to score, and how it says which one it did."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from absl import logging

from maxqwen.config.reader import read_config, read_request, recipes_dir, validate
from maxqwen.config.schema import Config, ModelConfig
from maxqwen.config.sources import with_settings
from maxqwen.storage import bucket
from maxqwen.train.run_folder import run_path
from maxqwen.train.saved import SavedModel

_SIGNS_OF_WEIGHTS = ("export/config.json", "adapter/adapter_config.json", "checkpoints/*/run/metadata")


def config_to_score(source: str, overrides: Sequence[str]) -> Config:
    """The settings, with `model.path` at the run if `source` is a run's folder or config and no other is named."""
    run = _run_of(source)
    file = source if run is None else str(run / "config.yml")
    request = read_request(Config, file, overrides)
    config, named = validate(Config, request), request.given.overridden
    if run is None:
        if "model.path" not in named:
            _warn_if_trained(config)
        return config
    if "model.path" not in named:  # Not output_dir, which is out of date if the folder was moved.
        config = with_settings(config, "model", path=str(run))
    elif config.model.path == read_config(Config, file).model.path:
        return config
    of_any_model = {"revision": None, "init": "pretrained"}  # The run's own are those of its base.
    return with_settings(config, "model", **{k: v for k, v in of_any_model.items() if f"model.{k}" not in named})


def describe_weights(model: ModelConfig, saved: SavedModel, step: int) -> str:
    """Words for what `model` turned out to be. `step` is that of a checkpoint, or 0."""
    source = saved.origin.source
    base = f"{source.name} at {source.commit}" if source.commit else source.name
    if step:
        return f"the checkpoint of step {step} in {model.path}"
    if saved.lora:
        return f"the adapter in {model.path}, on {base}"
    if model.init == "random" and not _holds_weights(run_path(model.path)):
        return f"random weights (model.init=random) in the shape of {base}"
    return f"the weights in {base}"


@bucket.errors()
def _run_of(source: str) -> Path | None:
    if "/" not in source and (recipes_dir() / f"{source}.yml").exists():
        return None  # A run's folder may be called like its recipe, and does not hide it.
    path = run_path(source)
    folder = path.parent if path.name == "config.yml" else path
    is_run = (folder / "config.yml").exists() and ((folder / "metrics.jsonl").exists() or _holds_weights(folder))
    return folder if is_run else None


def _holds_weights(folder: Path) -> bool:
    return any(any(folder.glob(sign)) for sign in _SIGNS_OF_WEIGHTS)


def _warn_if_trained(config: Config) -> None:
    with suppress(OSError), bucket.errors():  # Scoring the base needs no access to output_dir.
        if _holds_weights(run_path(config.output_dir)):
            message = "This scores the base model, %s, and not the run trained in %s. For that: maxqwen eval %s"
            logging.warning(message, config.model.path, config.output_dir, shlex.quote(config.output_dir))
