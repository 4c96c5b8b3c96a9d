"""Where a run reports: metrics.jsonl, samples.jsonl, TensorBoard and the progress display."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from maxqwen.config.schema import LogConfig
from maxqwen.train.loggers.run_log import RunLog


class Logger(Protocol):
    """A callback that also takes a step's episodes. For each step it gets the episodes first."""

    def __call__(self, step: int, metrics: Mapping[str, float]) -> None:
        """Logs a step's metrics."""

    def episodes(self, step: int, tag: str, records: Sequence[Mapping[str, Any]]) -> None:
        """Logs episodes under `tag`, which is used once a step."""

    def flush(self) -> None:
        """Makes what has been logged outlast the machine. It is called before each checkpoint."""


@contextmanager
def open_loggers(
    folder: Path, config: LogConfig, settings: Mapping[str, Any], *, total_steps: int, resume_step: int | None
) -> Iterator[list[Logger]]:
    """A run's loggers, which continue after `resume_step`. `settings` are all of the run's, by their dotted keys."""
    with RunLog(folder, total_steps=total_steps, resume_step=resume_step) as log:
        yield [log]
