"""The settings that name something to read: pinned to hub commits, or made absolute."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from maxqwen.config.schema import Config

# Each source that may be on the hub, and the key that pins it.
_PINS = (
    ("model", "path", "revision"),
    ("model", "tokenizer", "tokenizer_revision"),
    ("data", "train", "revision"),
    ("data", "eval", "eval_revision"),
)


def with_settings(config: Config, section: str, **settings: Any) -> Config:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=settings)})


def map_sources(config: Config, rename: Callable[[str, str], str]) -> Config:
    """Replaces each path or hub id with `rename(its key, it)`."""

    def renamed(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: rename(key, source) for name, source in value.items()}
        return tuple(rename(key, source) for source in value) if isinstance(value, tuple) else rename(key, value)

    for section, setting, _ in _PINS:
        if value := getattr(getattr(config, section), setting):
            config = with_settings(config, section, **{setting: renamed(f"{section}.{setting}", value)})
    file, _, name = (config.environment.name or "").rpartition(":")
    if file.endswith(".py"):
        config = with_settings(config, "environment", name=f"{rename('environment.name', file)}:{name}")
    return config


def absolute_paths(config: Config) -> Config:
    """So that the run's own config.yml works from any directory. What is on the hub must be pinned already."""
    pins = {f"{section}.{source}": getattr(getattr(config, section), pin) for section, source, pin in _PINS}

    def absolute(key: str, source: str) -> str:
        pin = pins.get(key)
        on_hub = source in pin if isinstance(pin, dict) else pin is not None
        return source if on_hub or "://" in source else str(Path(source).expanduser().absolute())

    return map_sources(config, absolute)


def keep_pins(config: Config, earlier: Config) -> Config:
    """Unpinned hub sources stay at the commits that the run began with, even if the hub has moved on."""
    for section, source, revision in _PINS:
        now, then = getattr(config, section), getattr(earlier, section)
        if getattr(now, revision) is None and getattr(now, source) == getattr(then, source):
            config = with_settings(config, section, **{revision: getattr(then, revision)})
    return config
