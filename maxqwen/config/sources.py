"""The settings that name something to read: pinned to hub commits, or made absolute."""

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


def absolute_paths(config: Config) -> Config:
    """So that the run's own config.yml works from any directory."""
    for section, source, revision in _PINS:
        settings = getattr(config, section)
        path = getattr(settings, source)
        if path and getattr(settings, revision) is None and "://" not in path:
            config = with_settings(config, section, **{source: str(Path(path).expanduser().absolute())})
    return config


def keep_pins(config: Config, earlier: Config) -> Config:
    """Unpinned hub sources stay at the commits that the run began with, even if the hub has moved on."""
    for section, source, revision in _PINS:
        now, then = getattr(config, section), getattr(earlier, section)
        if getattr(now, revision) is None and getattr(now, source) == getattr(then, source):
            config = with_settings(config, section, **{revision: getattr(then, revision)})
    return config
