"""Writes each step to every place where a run reports it."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from maxqwen.errors import RunError
from maxqwen.storage import bucket, files, lease
from maxqwen.train.loggers.events import EventLog
from maxqwen.train.loggers.journal import Journal, lines_up_to
from maxqwen.train.loggers.progress import show_progress
from maxqwen.train.report import numbers, plain

# A bucket takes about one write a second to an object, and a step waits for each.
FLUSH_SECONDS = 30.0


class RunLog:
    """A run's logs. Entering it drops whatever was logged after `resume_step`, or everything when that is None.

    Log a step and `flush` before saving its checkpoint: a resumed run does not log that step again.
    """

    def __init__(self, output_dir: str | os.PathLike[str], *, total_steps: int, resume_step: int | None) -> None:
        self._folder = files.user_path(output_dir)
        self._total_steps = total_steps
        self._last_step = -1 if resume_step is None else resume_step

    def __enter__(self) -> Self:
        with self._writing(), contextlib.ExitStack() as stack:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._metrics = stack.enter_context(contextlib.closing(self._journal("metrics.jsonl")))
            self._samples = stack.enter_context(contextlib.closing(self._journal("samples.jsonl")))
            events = EventLog(self._folder / "tensorboard", self._last_step)
            self._events = stack.enter_context(contextlib.closing(events))
            self._show = stack.enter_context(show_progress(max(self._last_step, 0), self._total_steps))
            self._open = stack.pop_all()
        self._flushed = time.monotonic()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # What stopped the run matters more than the last lines of its log.
        with self._open, contextlib.suppress(RunError) if failure else contextlib.nullcontext():
            self.flush()

    def flush(self) -> None:
        """Makes what has been logged outlast the machine. A killed process alone loses nothing from a local file."""
        with self._writing():
            lease.confirm(self._folder)
            for log in (self._metrics, self._samples, self._events):
                log.flush()
        self._flushed = time.monotonic()

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Logs one step. JSON has no NaN or infinity, so metrics.jsonl gets null for them."""
        values = numbers(values)
        with self._writing():
            self._metrics.append(_json_line(step, values))
            self._events.scalars(step, values)
        self._show(step, values)
        if time.monotonic() - self._flushed >= FLUSH_SECONDS:
            self.flush()

    def samples(self, step: int, samples: Sequence[Mapping[str, Any]], *, tag: str = "samples") -> None:
        """Logs one line a sample. TensorBoard shows the first few under `tag`, which is used once a step."""
        if samples:
            with self._writing():
                self._samples.append(b"".join(_json_line(step, sample) for sample in samples))
                self._events.samples(step, tag, plain(samples))

    def __call__(self, step: int, metrics: Mapping[str, float]) -> None:
        self.scalars(step, metrics)

    def episodes(self, step: int, tag: str, records: Sequence[Mapping[str, Any]]) -> None:
        """Logs one line an episode."""
        self.samples(step, records, tag=tag)

    def _journal(self, filename: str) -> Journal:
        path = self._folder / filename
        files.replace(path, lines_up_to(path, self._last_step) if self._last_step >= 0 else ())
        return Journal(path)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with bucket.errors():
                yield
        except OSError as error:
            raise RunError(
                f"the logs in {self._folder} cannot be written: {error.strerror or error}. "
                "Mend that and run the same command again"
            ) from None


def _json_line(step: int, values: Mapping[str, Any]) -> bytes:
    # Escaped to ASCII, so that no completion can put a line separator or a terminal's control code in the file.
    return json.dumps({"step": int(step)} | plain(values) | {"step": int(step)}, allow_nan=False).encode() + b"\n"
