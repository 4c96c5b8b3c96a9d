"""Append-only files of records, which a resumed run can cut back to a step."""

import io
import json
import os
from collections.abc import Iterator
from typing import IO

from absl import logging
from etils import epath

from maxqwen.errors import writing
from maxqwen.storage import bucket, files


class Journal:
    """A record reaches a local file before `append` returns, and a bucket at the next `flush`."""

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        with writing(path):
            self._file = None if files.is_remote(path) else open(path, "ab", buffering=0)  # noqa: SIM115
        self._unsent: list[bytes] = []

    def append(self, record: bytes) -> None:
        if self._file is None:
            self._unsent.append(record)
            return
        with writing(self._path):
            while record:
                record = record[self._file.write(record) :]

    def flush(self) -> None:
        # Not kept for a second try: an append that seemed to fail may have gone through.
        records, self._unsent = self._unsent, []
        with writing(self._path), bucket.errors():
            if self._file is not None:
                os.fsync(self._file.fileno())
            elif records:
                bucket.append(self._path, b"".join(records))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def open_records(path: epath.Path) -> IO[bytes]:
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
                logging.warning("%s:%d is damaged or half written, and is dropped.", path, number)
                continue
            if kept:
                yield line.rstrip(b"\n") + b"\n"
