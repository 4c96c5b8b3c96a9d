"""Append-only files of records, which a resumed run can cut back to a step."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

from absl import logging
from etils import epath

from maxqwen import files


class Journal:
    """Each `append` reaches the file before it returns, so a killed run has logged every step that it saved."""

    def __init__(self, path: epath.Path) -> None:
        self._remote = path if files.is_remote(path) else None
        self._file: IO[bytes]
        if self._remote is None:
            self._file = open(path, "ab", buffering=0)  # noqa: SIM115
            return
        # An object in a bucket cannot grow, so a local copy does, and replaces it.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        if path.exists():
            with path.open("rb") as existing:
                shutil.copyfileobj(existing, self._file)

    def append(self, record: bytes) -> None:
        while record:
            record = record[self._file.write(record) :]
        if self._remote is not None:
            self._file.seek(0)
            self._remote.write_bytes(self._file.read())

    def close(self) -> None:
        self._file.close()


def replace_records(path: epath.Path, records: Iterable[bytes]) -> None:
    """Replaces the file in one move, so that a kill leaves either the old or the new one."""
    draft = path.parent / ".draft"  # TensorBoard would read any name with "tfevents" in it.
    with draft.open("wb") as file:
        for record in records:
            file.write(record)
        if not files.is_remote(path):
            file.flush()
            os.fsync(file.fileno())
    draft.replace(path)


def lines_up_to(path: epath.Path, last_step: int) -> Iterator[bytes]:
    """The whole lines of a JSONL log whose step is at most `last_step`."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                kept = json.loads(line)["step"] <= last_step
            except (ValueError, KeyError, TypeError):
                logging.warning("%s:%d is damaged or half written, and is dropped.", path, number)
                continue
            if kept:
                yield line.rstrip(b"\n") + b"\n"
