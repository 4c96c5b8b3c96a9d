"""A run's folder: one writer at a time, and a resume only of the run that it holds."""

import fcntl
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from maxqwen import files
from maxqwen.config.reader import dump_config, read_config
from maxqwen.config.schema import Config
from maxqwen.errors import UserError
from maxqwen.files import bucket, lease

_HEADER = "# The resolved settings of this run.\n"


def run_path(output_dir: str) -> Path:
    """For a bucket, etils' path of the same interface. Its `resolve` and `absolute` would make it a local one."""
    return files.user_path(output_dir) if files.is_remote(output_dir) else Path(output_dir).expanduser()


@bucket.errors()
def has_checkpoints(folder: Path) -> bool:
    return any(folder.glob("checkpoints/*"))


def exclusive(folder: Path) -> AbstractContextManager[None]:
    return lease.hold(folder) if files.is_remote(folder) else _file_lock(folder)


@contextmanager
def _file_lock(folder: Path) -> Iterator[None]:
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


@bucket.errors()
def check_unused(folder: Path) -> None:
    """A run with no checkpoint starts from nothing, which must not replace what someone may want."""
    if (folder / "export").exists():
        raise UserError(f"{folder} holds an export but no checkpoint to continue from; set another output_dir")
    if _is_file(folder / "config.yml") and (folder / "config.yml").read_bytes().startswith(_HEADER.encode()):
        return
    for name in ("config.yml", "metrics.jsonl", "samples.jsonl", "tensorboard"):
        if (folder / name).exists():
            raise UserError(f"{folder / name} was not written by a run, and would be replaced; set another output_dir")


@bucket.errors()
def write_config(folder: Path, config: Config) -> None:
    lease.confirm(folder)
    files.replace(folder / "config.yml", [(_HEADER + dump_config(config)).encode()])


@bucket.errors()
def read_run_config(folder: Path) -> Config:
    if not _is_file(folder / "config.yml"):
        raise UserError(f"{folder} is not a run's folder: it has no config.yml")
    return read_config(Config, str(folder / "config.yml"))


def check_same_run(folder: Path, saved: dict[str, Any], now: dict[str, Any]) -> None:
    if changes := [
        f"{key} was {was} and is {now.get(key, 'unset')}" for key, was in saved.items() if now.get(key) != was
    ]:
        raise UserError(
            f"{folder} holds a different run: {'; '.join(changes)}. Undo that to resume, or set another output_dir"
        )


def _is_file(path: Path) -> bool:
    return path.exists() and not path.is_dir()
