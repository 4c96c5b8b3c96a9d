"""The settings that a run trains with: those that it was given, or if it resumes, those that it saved."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maxqwen.config import resume
from maxqwen.config.history import History, read_history
from maxqwen.config.reader import ConfigSource, Overrides, Request, read_request, settings_of, validate
from maxqwen.config.resume import Provenance
from maxqwen.config.schema import Config
from maxqwen.config.sources import keep_pins, with_settings
from maxqwen.config.usage import refuse_unread
from maxqwen.distributed import hosts
from maxqwen.errors import UserError
from maxqwen.train import run_folder

_log = logging.getLogger(__name__)

type Source = ConfigSource | Config | Request


def settle(
    command: str, source: Source, overrides: Overrides | None = None, more: Mapping[str, Any] = {}
) -> tuple[Config, Provenance]:
    """The settings to train with. Those of a run that resumes are its saved ones, except those given anew.

    `more` are the overrides that stand for a trainer's arguments. A `Config` is taken as it is.
    """
    if isinstance(source, Request):
        return _settle(source)
    if not isinstance(source, Config):
        return _settle(_request(command, source, overrides, more))
    if overrides or more:
        return _settle(_request(command, source.model_dump(mode="json"), overrides, more))
    return source, Provenance()


def _request(command: str, source: ConfigSource, overrides: Overrides | None, more: Mapping[str, Any]) -> Request:
    if more and overrides and not isinstance(overrides, Mapping):
        overrides = [*overrides, *(f"{key}={json.dumps(value)}" for key, value in more.items())]
    elif more:
        overrides = {**dict(overrides or {}), **more}  # type: ignore[arg-type]
    request = read_request(Config, source, overrides or ())
    refuse_unread(command, request)
    return request


def _settle(request: Request) -> tuple[Config, Provenance]:
    folder, done = _find_run(request)
    if not done:
        return resume.start_settings(request)
    saved = run_folder.read_run_config(folder)
    config, provenance = resume.resume_settings(request, folder, saved, read_history(folder, saved), done)
    if provenance.kept:
        kept = resume.kept_settings(provenance.kept, settings_of(config))
        _log.info("%s keeps its saved settings: %s. To change one, give it as key=value", folder, kept)
    if provenance.unsure:
        _log.warning(
            "the run has no record of what %s said, so these are taken for overrides that it began with, and not for "
            "edits to the file: %s",
            *(request.given.file, ", ".join(provenance.unsure)),
        )
    return config, provenance


def with_earlier_pins(config: Config) -> Config:
    """A resumed run reads the hub commits that it began with."""
    folder = run_folder.run_path(config.output_dir)
    return keep_pins(config, run_folder.read_run_config(folder)) if run_folder.has_checkpoints(folder) else config


def with_absolute_model(config: Config) -> Config:
    """The export reads the model's folder again, and by then the program may have changed directory."""
    paths = {"path": config.model.path, "tokenizer": config.model.tokenizer}
    local = {key: Path(path).absolute() for key, path in paths.items() if path and Path(path).is_dir()}
    return with_settings(config, "model", **{key: str(path) for key, path in local.items()})


def settle_for_dry_run(command: str, source: ConfigSource, overrides: Overrides) -> Config:
    """`settle` for a dry run. It also says what a resume would change, and refuses settings that could not act."""
    request = _request(command, source, overrides, {})
    try:
        folder, done = _find_run(request)
    except UserError as error:  # The machine that trains may reach a bucket that this one cannot.
        _log.warning("the dry run cannot tell whether a run would resume, and shows a new one: %s", error)
        return validate(Config, request)
    config, provenance = _settle(request)
    if done:
        history = read_history(folder, run_folder.read_run_config(folder))
        check_resume(folder, config, provenance, history, done)
        changes = resume.changed_settings(history.at(done), settings_of(config))
        _log.info("%s would resume after step %d. New settings: %s", folder, done, changes or "none")
    return config


def _find_run(request: Request) -> tuple[Path, int]:
    """The folder that a command names, and the step of its newest checkpoint or 0."""
    if not (output_dir := request.settings.get("output_dir")):
        return Path(), 0
    folder = run_folder.run_path(output_dir)
    return folder, max(run_folder.saved_steps(folder), default=0)


def check_resume(folder: Path, config: Config, provenance: Provenance, history: History, done: int) -> None:
    """Refuses settings that could not act on a run which has taken `done` steps."""
    if done > config.steps:
        raise UserError(f"{folder} is already at step {done}, past steps={config.steps}")
    if done == config.steps:
        resume.check_can_act(
            folder, config, provenance, history, work_is_left=not run_folder.has_current_export(folder)
        )


def check_hosts_agree(config: Config) -> None:
    """Refuses hosts with different settings. Paths may resolve differently, so it takes the config as given."""
    if any(other != config.model_dump(mode="json") for other in hosts.gather(config.model_dump(mode="json"))):
        raise UserError("the hosts were started with different settings; give each the same config and overrides")
