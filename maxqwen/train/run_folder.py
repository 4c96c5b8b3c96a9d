"""A run's folder: one writer at a time, its config, the version of its format, and what it must never replace."""

import fcntl
import itertools
import json
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from maxqwen.config.history import HISTORY_FILE, History, read_history
from maxqwen.config.reader import dump_config, read_config
from maxqwen.config.schema import Config
from maxqwen.errors import UserError, writing
from maxqwen.storage import bucket, files, lease

_log = logging.getLogger(__name__)

FORMAT = 1  # of checkpoints
# A bucket cannot rename a folder, so Orbax writes a checkpoint in place and adds this last.
COMMIT_FILE = "commit_success.txt"
# A file that is there while the run has gone on past its export. It names the folder in exports/ that will take that.
_OUTDATED = ".export-outdated"
# Each folder that a finished run writes, and the file without which nothing loads it.
_EXPORTS = {"export": "config.json", "adapter": "adapter_config.json"}
_LOGS = ("tensorboard", "samples.jsonl", "metrics.jsonl")
_HEADER = "# The resolved settings of this run.\n"


class NewerFormat(UserError):
    """Unlike damage, this is no reason to move a checkpoint away."""


def run_path(output_dir: str) -> Path:
    """The folder as a path. A bucket's is etils', on which `resolve` and `absolute` must not be called."""
    return files.user_path(output_dir) if files.is_remote(output_dir) else Path(output_dir).expanduser()


@bucket.errors()
def has_checkpoints(folder: Path) -> bool:
    """Whether a save has ever begun there."""
    return any(folder.glob("checkpoints/*"))


def saved_steps(folder: Path) -> list[int]:
    """The steps of the whole checkpoints, in order."""
    checkpoints = files.user_path(folder / "checkpoints")
    with files.reading(checkpoints):
        return (
            sorted(int(path.name) for path in checkpoints.iterdir() if is_whole(path)) if checkpoints.exists() else []
        )


def is_whole(checkpoint: Path) -> bool:
    """Whether its save came to an end."""
    return checkpoint.name.isdecimal() and (not files.is_remote(checkpoint) or (checkpoint / COMMIT_FILE).exists())


def exclusive(folder: Path) -> AbstractContextManager[None]:
    """Holds the folder against other runs while the block lasts."""
    return lease.hold(folder) if files.is_remote(folder) else _file_lock(folder)


@contextmanager
def _file_lock(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise UserError(f"output_dir={folder} cannot be written: {error.strerror}") from None
    with lock:
        _take(lock, fcntl.LOCK_EX, folder)
        files.remove_abandoned_drafts(folder)
        files.remove_abandoned_drafts(folder / "tensorboard")
        yield


def check_free(output_dir: str) -> None:
    """Refuses a folder in use. Call it before the first use of a device, which the other run would also hold."""
    if not files.is_remote(output_dir):
        folder = run_path(output_dir)
        with suppress(OSError), (folder / ".lock").open() as lock:  # `exclusive` reports any other fault.
            _take(lock, fcntl.LOCK_SH, folder)


def _take(lock: IO[str], kind: int, folder: Path) -> None:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(
            f"another run is writing to {folder}; wait for it, close its trainer, or set another output_dir"
        ) from None


@bucket.errors()
def check_unused(folder: Path) -> None:
    """Refuses to start a new run where it would replace something that someone may want."""
    products = {"export": "an export", "adapter": "an adapter", "exports": "earlier exports"}
    products |= {"config.json": "a model", "adapter_config.json": "an adapter"}
    for name, product in products.items():
        if (folder / name).exists():
            raise UserError(
                f"{folder} holds {product} but no checkpoint to continue from ({folder / name}); set another output_dir"
            )
    if not (_is_file(folder / "config.yml") and (folder / "config.yml").read_bytes().startswith(_HEADER.encode())):
        for name in ("config.yml", HISTORY_FILE, *_LOGS):
            if (folder / name).exists():
                raise UserError(
                    f"{folder / name} was not written by a run, or that run's config.yml is gone, and it would be "
                    "replaced; set another output_dir"
                )
    elif (logged := last_logged_step(folder)) and _has_saved(folder, logged):
        raise UserError(
            f"{folder} holds the metrics of {logged} steps but no checkpoint to continue from; set another output_dir"
        )


def _has_saved(folder: Path, logged: int) -> bool:
    """Without a history: it logged the step of its first checkpoint, and was not killed in that save."""
    config = read_run_config(folder)
    if (folder / HISTORY_FILE).exists():
        return read_history(folder, config).has_saved
    first = min(config.checkpoint.every or config.steps, config.steps)
    return logged > first or (logged == first and not (folder / "checkpoints").exists())


@bucket.errors()
def last_logged_step(folder: Path) -> int:
    """The last step in metrics.jsonl, or 0. A kill may have cut off the last line."""
    path = folder / "metrics.jsonl"
    for line in reversed(path.read_bytes().splitlines() if _is_file(path) else ()):
        with suppress(ValueError, KeyError, TypeError):
            return int(json.loads(line)["step"])
    return 0


@bucket.errors()
def keep_attempt(folder: Path, config: Config) -> None:
    """Moves what a run left that ended before its first checkpoint into attempts/, before `config` starts there."""
    if not _is_file(folder / "config.yml"):
        return
    earlier = (folder / "config.yml").read_bytes()
    has_logged = _is_file(folder / "metrics.jsonl") and bool((folder / "metrics.jsonl").read_bytes())
    if earlier == _config_text(config) and not has_logged:
        return
    attempts = (folder / "attempts" / str(number) for number in itertools.count(1))
    attempt = next(each for each in attempts if not (each / "config.yml").exists())
    for name in (*_LOGS, "maxqwen.log"):
        _move(folder / name, attempt / name)
    _write(attempt / "config.yml", earlier)  # Last, so that after a kill the rest still goes to this folder.
    _log.info("An earlier start saved no checkpoint, so this one starts afresh. Its config and logs are in %s", attempt)


def write_config(folder: Path, config: Config) -> None:
    """Replaces config.yml in one move."""
    _write(folder / "config.yml", _config_text(config))


def write_history(folder: Path, history: History) -> None:
    """Writes the settings' history. Call it after `write_config`: a kill between them then looks like an edit."""
    _write(folder / HISTORY_FILE, json.dumps(history.model_dump(), indent=1).encode() + b"\n")


@bucket.errors()
def read_run_config(folder: Path) -> Config:
    """The settings in a run's config.yml."""
    if not _is_file(folder / "config.yml"):
        raise UserError(f"{folder} is not a run's folder: it has no config.yml")
    try:
        return read_config(Config, str(folder / "config.yml"))
    except UserError:
        for checkpoint in folder.glob("checkpoints/*"):  # A newer maxqwen explains a setting that this one lacks.
            with suppress(OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
                read_record(checkpoint)
        raise


@bucket.errors()
def has_current_export(folder: Path, name: str = "export") -> bool:
    """Whether `export` or `adapter` is whole, and holds the run's newest step."""
    return (folder / name / _EXPORTS[name]).exists() and not (folder / _OUTDATED).exists()


@bucket.errors()
def mark_export_outdated(folder: Path, step: int | None = None) -> None:
    """Says that the run goes on past its export and adapter, which are of `step`."""
    if any(has_current_export(folder, name) for name in _EXPORTS):
        _write(folder / _OUTDATED, _place_for_export(folder, step).encode())


@bucket.errors()
def keep_outdated_export(folder: Path) -> None:
    """Moves an outdated export and adapter into exports/. After a kill, the next call finishes the move."""
    if not (folder / _OUTDATED).exists():
        return
    if not (place := (folder / _OUTDATED).read_text()):
        place = _place_for_export(folder, None)
        _write(folder / _OUTDATED, place.encode())
    for name, last in _EXPORTS.items():
        if _move(folder / name, folder / "exports" / place / name, last):
            _log.info("The earlier %s is kept in %s", name, folder / "exports" / place / name)
    mark_export_current(folder)


@bucket.errors()
def mark_export_current(folder: Path) -> None:
    """Undoes `mark_export_outdated`."""
    (folder / _OUTDATED).unlink(missing_ok=True)


def read_record(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's JSON part, which every later format will keep in this place."""
    record = json.loads((checkpoint / "run" / "metadata").read_bytes())
    if record["format"] > FORMAT:
        raise NewerFormat(
            f"{checkpoint} has format {record['format']}, from a newer maxqwen than this one, which reads {FORMAT}. "
            "Upgrade maxqwen"
        )
    return record


def _place_for_export(folder: Path, step: int | None) -> str:
    """A step can be exported twice, by a run that went back to an older checkpoint."""
    first = f"step_{'unknown' if step is None else step}"
    names = itertools.chain([first], (f"{first}.{number}" for number in itertools.count(2)))
    return next(name for name in names if not (folder / "exports" / name).exists())


def _move(source: Path, destination: Path, last: str = "") -> bool:
    """Returns whether there was anything to move. Nothing loads a folder without its file `last`."""
    if not source.exists():
        return False
    lease.confirm(source)
    with writing(destination), bucket.errors():
        if not files.is_remote(source):
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.rename(destination)
            return True
        # A bucket cannot rename. The copy is whole before the first deletion, which makes the source unloadable.
        store = bucket.client()
        prefix = str(source).removeprefix("gs://")
        parts = sorted((name.removeprefix(prefix) for name in store.find(prefix)), key=lambda part: part == f"/{last}")
        for part in parts:
            store.merge(f"{destination}{part}", [prefix + part])  # The store copies the one object by itself.
        for part in reversed(parts):
            store.rm_file(prefix + part)
    return True


def _write(path: Path, content: bytes) -> None:
    lease.confirm(path)
    with writing(path), bucket.errors():
        if not files.is_remote(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(path, [content])


def _config_text(config: Config) -> bytes:
    return (_HEADER + dump_config(config)).encode()


def _is_file(path: Path) -> bool:
    return path.exists() and not path.is_dir()
