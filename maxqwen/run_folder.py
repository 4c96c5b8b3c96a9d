"""A run's folder: one writer at a time, and a resume only of the run that it holds."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from maxqwen.config.reader import dump_config, read_config
from maxqwen.config.schema import Config
from maxqwen.errors import UserError

_HEADER = "# The resolved settings of this run.\n"


def run_path(output_dir: str) -> Path:
    if "://" in output_dir:
        raise UserError(f"{output_dir}: a run's folder must be on a mounted file system")
    return Path(output_dir).expanduser()


def has_checkpoints(folder: Path) -> bool:
    return any(folder.glob("checkpoints/*"))


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise UserError(f"output_dir={folder} cannot be written: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another run is writing to {folder}; wait for it, or set another output_dir") from None
        yield


def check_unused(folder: Path) -> None:
    """A run with no checkpoint starts from nothing, which must not replace what someone may want."""
    if (folder / "export").exists():
        raise UserError(f"{folder} holds an export but no checkpoint to continue from; set another output_dir")
    if (folder / "config.yml").is_file() and (folder / "config.yml").read_bytes().startswith(_HEADER.encode()):
        return
    for name in ("config.yml", "metrics.jsonl", "samples.jsonl", "tensorboard"):
        if (folder / name).exists():
            raise UserError(f"{folder / name} was not written by a run, and would be replaced; set another output_dir")


def write_config(folder: Path, config: Config) -> None:
    partial = folder / ".config.yml.partial"
    partial.write_text(_HEADER + dump_config(config))
    partial.replace(folder / "config.yml")


def read_run_config(folder: Path) -> Config:
    if not (folder / "config.yml").is_file():
        raise UserError(f"{folder} is not a run's folder: it has no config.yml")
    return read_config(Config, str(folder / "config.yml"))


def check_same_run(folder: Path, saved: dict[str, Any], now: dict[str, Any]) -> None:
    if changes := [f"{key} was {value} and is {now[key]}" for key, value in saved.items() if now[key] != value]:
        raise UserError(
            f"{folder} holds a different run: {'; '.join(changes)}. Undo that to resume, or set another output_dir"
        )
