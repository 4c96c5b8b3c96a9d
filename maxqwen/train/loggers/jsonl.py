"""The run's own record: metrics.jsonl and samples.jsonl."""

import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from maxqwen.storage import files
from maxqwen.train.loggers.journal import FileLogger, Journal, lines_up_to
from maxqwen.train.loggers.protocol import Records
from maxqwen.train.report import numbers, plain


class JsonlLogger(FileLogger):
    """Writes one line a step and one line an episode. It first drops the lines of the steps after `last_step`."""

    def __init__(self, folder: epath.Path, last_step: int) -> None:
        super().__init__(folder)
        with self.writing():
            folder.mkdir(parents=True, exist_ok=True)
            self._metrics = self._continue(folder / "metrics.jsonl", last_step)
            self._samples = self._continue(folder / "samples.jsonl", last_step)

    def __call__(self, step: int, metrics: Mapping[str, float]) -> None:
        with self.writing():
            self._metrics.append(_json_line(step, numbers(metrics)))
        self.flush_if_due()

    def episodes(self, step: int, tag: str, records: Records) -> None:
        """Logs one line an episode."""
        if records:
            with self.writing():
                self._samples.append(b"".join(_json_line(step, record) for record in records))

    def _continue(self, path: epath.Path, last_step: int) -> Journal:
        files.replace(path, lines_up_to(path, last_step) if last_step >= 0 else ())
        return self.open_journal(path)


def _json_line(step: int, values: Mapping[str, Any]) -> bytes:
    """JSON has no NaN or infinity, so the line has null for them."""
    # Escaped to ASCII, so that no completion can put a line separator or a terminal's control code in the file.
    return json.dumps({"step": int(step)} | plain(values) | {"step": int(step)}, allow_nan=False).encode() + b"\n"
