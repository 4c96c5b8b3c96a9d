"""What a logger is, and the guard that keeps a failing one from ending a run."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from maxqwen.config.redaction import printable

_log = logging.getLogger(__name__)

type Records = Sequence[Mapping[str, Any]]


@runtime_checkable
class Logger(Protocol):
    """A callback that also takes a step's episodes. For each step it gets the episodes first."""

    def __call__(self, step: int, metrics: Mapping[str, float]) -> None:
        """Logs a step's metrics."""

    def episodes(self, step: int, tag: str, records: Records) -> None:
        """Logs episodes under `tag`, which is used once a step."""

    def flush(self) -> None:
        """Makes what has been logged outlast the machine. It is called before each checkpoint."""

    def close(self) -> None:
        """Logs what is left, and releases the logger's files and processes."""


class Guarded:
    """A logger whose first failure, even one to open it, gives a warning and turns it off."""

    def __init__(self, name: str, open_logger: Callable[[], Logger]) -> None:
        self._name = name
        self._has_failed = False
        self._logger: Logger | None = None
        try:
            self._logger = open_logger()
        except Exception as error:
            self._fail(error)

    def __call__(self, step: int, metrics: Mapping[str, float]) -> None:
        self._try(lambda logger: logger(step, metrics))

    def episodes(self, step: int, tag: str, records: Records) -> None:
        """Passes the episodes on."""
        self._try(lambda logger: logger.episodes(step, tag, records))

    def flush(self) -> None:
        """Flushes the logger."""
        self._try(lambda logger: logger.flush())

    def close(self) -> None:
        """Closes the logger, also after it has failed."""
        self._try(lambda logger: logger.close(), after_failure=True)

    def _try(self, call: Callable[[Logger], None], *, after_failure: bool = False) -> None:
        if self._logger is not None and (after_failure or not self._has_failed):
            try:
                call(self._logger)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        if not self._has_failed:
            warn_of_failure(self._name, f"{type(error).__name__}: {error}")
        self._has_failed = True


def warn_of_failure(name: str, reason: str) -> None:
    """Says that a logger has failed, and that the run does not depend on it."""
    _log.warning(
        "Logging to %s failed, so it may lack steps. The run goes on, and metrics.jsonl has every step. %s",
        name,
        printable(reason)[:500],
    )
