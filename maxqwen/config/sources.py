"""Pins the hub sources that a config names to commits, and makes its local paths absolute."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from maxqwen.config.schema import OWN_TEST_SPLIT, Config, DataConfig

# A source such as "python:train" stands for rows that a Python program passed to its trainer.
GIVEN_PREFIX = "python:"

# Each source that may be on the hub, and the key that pins it.
_PINS = (
    ("model", "path", "revision"),
    ("model", "tokenizer", "tokenizer_revision"),
    ("teacher", "path", "revision"),
    ("data", "train", "revision"),
    ("data", "eval", "eval_revision"),
)


def with_settings(config: Config, section: str, **settings: Any) -> Config:
    """Returns a copy of the config with these settings of one section replaced. They are not checked."""
    return config.model_copy(update={section: getattr(config, section).model_copy(update=settings)})


def with_task_settings(config: Config, name: str, **settings: Any) -> Config:
    """As `with_settings`, for one of the tasks."""
    return config.model_copy(update={"tasks": config.tasks | {name: config.tasks[name].model_copy(update=settings)}})


def map_sources(config: Config, rename: Callable[[str, str], str]) -> Config:
    """Replaces each path or hub id with `rename(its key, it)`."""

    def renamed(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: rename(key, source) for name, source in value.items()}
        return tuple(rename(key, source) for source in value) if isinstance(value, tuple) else rename(key, value)

    def code(key: str, value: str | None) -> str | None:
        file, _, name = (value or "").rpartition(":")
        return f"{rename(key, file)}:{name}" if file.endswith(".py") else value

    for section, setting, _ in _PINS:
        value = getattr(getattr(config, section), setting)
        is_replaced = config.tasks and (setting, value) == ("train", DataConfig().train)
        is_server = section == "teacher" and config.teacher.is_served
        if value and (setting, value) != ("eval", OWN_TEST_SPLIT) and not (is_replaced or is_server):
            config = with_settings(config, section, **{setting: renamed(f"{section}.{setting}", value)})
    config = with_settings(config, "environment", name=code("environment.name", config.environment.name))
    for name, task in config.tasks.items():
        sets = {key: getattr(task, key) for key in ("train", "eval")}
        new = {key: rename(f"tasks.{name}.{key}", at) for key, at in sets.items() if at not in (None, OWN_TEST_SPLIT)}
        codes = {key: code(f"tasks.{name}.{key}", getattr(task, key)) for key in ("environment", "generator")}
        config = with_task_settings(config, name, **new, **codes)
    return config


def _absolute_paths(config: Config) -> Config:
    """Makes local paths absolute, so that config.yml works from any directory. Hub ids must be pinned already."""
    pins = {f"{section}.{source}": getattr(getattr(config, section), pin) for section, source, pin in _PINS}
    for name, task in config.tasks.items():
        pins |= {f"tasks.{name}.train": task.revision, f"tasks.{name}.eval": task.eval_revision}

    def absolute(key: str, source: str) -> str:
        pin = pins.get(key)
        on_hub = source in pin if isinstance(pin, dict) else pin is not None
        is_path = not (on_hub or "://" in source or source.startswith(GIVEN_PREFIX))
        return str(Path(source).expanduser().absolute()) if is_path else source

    return map_sources(config, absolute)


def keep_pins(config: Config, earlier: Config) -> Config:
    """Pins each unpinned hub source to its commit in `earlier`, so that a run is unaffected by later uploads."""
    pins = earlier.data.eval_revision
    pins = pins if isinstance(pins, dict) else {source: pins for _, source in earlier.data.eval_sources if pins}
    kept = {source: pins[source] for _, source in config.data.eval_sources if source in pins}
    if kept and config.data.eval_revision is None and not isinstance(config.data.eval, str):
        config = with_settings(config, "data", eval_revision=kept)
    for section, source, revision in _PINS:
        now = getattr(config, section)
        then = getattr(earlier, section)
        if getattr(now, revision) is None and getattr(now, source) == getattr(then, source):
            config = with_settings(config, section, **{revision: getattr(then, revision)})
    for name in config.tasks.keys() & earlier.tasks.keys():
        now = config.tasks[name]
        then = earlier.tasks[name]
        if now.revision is None and now.train == then.train:
            config = with_task_settings(config, name, revision=then.revision)
        if now.eval_revision is None and (now.train, now.eval) == (then.train, then.eval):
            config = with_task_settings(config, name, eval_revision=then.eval_revision)
    return config


def eval_revision(data: DataConfig, source: str, train_commit: str | None) -> str | None:
    """Returns the revision of an evaluation set. An unpinned split of the training set gets that set's commit."""
    pinned = data.eval_revision.get(source) if isinstance(data.eval_revision, dict) else data.eval_revision
    one_set = len({each.removeprefix("hf://").split(":")[0] for each in (data.train, source)}) == 1
    return pinned or (train_commit if one_set else None)


def resolved(
    config: Config, model: str | None, tokenizer: str | None, train: str | None, evals: dict[str, str | None]
) -> Config:
    """Returns the config with its hub sources pinned to these commits and its local paths absolute."""
    tokenizer = tokenizer if config.model.tokenizer else None
    config = with_settings(config, "model", revision=model, tokenizer_revision=tokenizer)
    commits = {source: commit for source, commit in evals.items() if commit}
    pins = next(iter(commits.values()), None) if isinstance(config.data.eval, str) else commits or None
    return _absolute_paths(with_settings(config, "data", revision=train, eval_revision=pins))
