"""Append-only files of records, which a resumed run can cut back to a step."""

import contextlib
import io
import json
import logging
import os
import time
from collections.abc import Iterator
from typing import IO

from etils import epath

from maxqwen.errors import RunError, writing
from maxqwen.storage import bucket, files, lease

_log = logging.getLogger(__name__)

# A bucket takes about one write a second to an object, and a step waits for each.
FLUSH_SECONDS = 30.0


class Journal:
    """An append-only file, which may be in a bucket."""

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        with writing(path):
            self._file = None if files.is_remote(path) else open(path, "ab", buffering=0)  # noqa: SIM115
        self._unsent: list[bytes] = []

    def append(self, record: bytes) -> None:
        """Adds a record. It reaches a local file before this returns, and a bucket at the next `flush`."""
        if self._file is None:
            self._unsent.append(record)
            return
        with writing(self._path):
            while record:
                record = record[self._file.write(record) :]

    def flush(self) -> None:
        """Makes the records outlast the machine."""
        records = self._unsent
        self._unsent = []  # Not kept for a second try: an append that seemed to fail may have gone through.
        with writing(self._path), bucket.errors():
            if self._file is not None:
                os.fsync(self._file.fileno())
            elif records:
                bucket.append(self._path, b"".join(records))

    def close(self) -> None:
        """Closes the file, without flushing it."""
        if self._file is not None:
            self._file.close()


class FileLogger:
    """The base of the loggers that write journals in the run's folder."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._journals: list[Journal] = []
        self._flushed = time.monotonic()

    def open_journal(self, path: epath.Path) -> Journal:
        """Opens a journal that is flushed and closed with this logger."""
        self._journals.append(Journal(path))
        return self._journals[-1]

    def flush(self) -> None:
        """Makes what has been logged outlast the machine. A killed process alone loses nothing from a local file."""
        with self.writing():
            lease.confirm(self._folder)
            for journal in self._journals:
                journal.flush()
        self._flushed = time.monotonic()

    def flush_if_due(self) -> None:
        """Flushes if the last flush was a while ago."""
        if time.monotonic() - self._flushed >= FLUSH_SECONDS:
            self.flush()

    def close(self) -> None:
        """Flushes the journals and closes them."""
        try:
            self.flush()
        finally:
            for journal in self._journals:
                journal.close()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turns a failure to write into a message that names the folder."""
        try:
            with bucket.errors():
                yield
        except OSError as error:
            raise RunError(
                f"the logs in {self._folder} cannot be written: {error.strerror or error}. "
                "Mend that and run the same command again"
            ) from None


def open_records(path: epath.Path) -> IO[bytes]:
    """Opens a journal's file for reading."""
    # gcsfs copies a whole block for each line that it reads.
    return io.BytesIO(path.read_bytes()) if files.is_remote(path) else path.open("rb")


def lines_up_to(path: epath.Path, last_step: int) -> Iterator[bytes]:
    """The whole lines of a JSONL log whose step is at most `last_step`."""
    if not path.exists():
        return
    with open_records(path) as file:
        for number, line in enumerate(file, start=1):
            try:
                kept = json.loads(line)["step"] <= last_step
            except (ValueError, KeyError, TypeError):
                _log.warning("%s:%d is damaged or half written, and is dropped.", path, number)
                continue
            if kept:
                yield line.rstrip(b"\n") + b"\n"
