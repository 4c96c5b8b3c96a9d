"""Shows how far the loading of a large set has come."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Generator, Iterable, Iterator

from maxqwen.config.redaction import printable

_log = logging.getLogger(__name__)

# Nothing is shown before this many rows and seconds, so a small set loads in silence.
QUIET_ROWS = 1000
QUIET_SECONDS = 2.0
SECONDS_BETWEEN_LINES = 10.0


@contextlib.contextmanager
def with_progress[T](rows: Iterable[T], activity: str, total: int | None = None) -> Iterator[Iterator[T]]:
    """Gives the same rows, and counts them in a bar on a terminal, or in an occasional line of the log elsewhere."""
    with contextlib.closing(_counted(rows, activity, total)) as counted:  # An error's message must not meet the bar.
        yield counted


def _counted[T](rows: Iterable[T], activity: str, total: int | None) -> Generator[T]:
    due = time.monotonic() + QUIET_SECONDS
    numbered = enumerate(rows, 1)
    for done, row in numbered:
        yield row
        if done >= QUIET_ROWS and time.monotonic() >= due:
            if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
                yield from _under_a_bar(numbered, activity, done, total)
                return
            _log.info("%s: %s", activity, _count(done, total))
            due = time.monotonic() + SECONDS_BETWEEN_LINES


def _under_a_bar[T](numbered: Iterator[tuple[int, T]], activity: str, done: int, total: int | None) -> Iterator[T]:
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[count]}"),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task(printable(activity), total=total, completed=done, count=_count(done, total))
    with bar:
        for number, row in numbered:
            yield row
            bar.update(task, completed=number, count=_count(number, total))


def _count(done: int, total: int | None) -> str:
    return f"{done:,} rows" if total is None else f"{done:,} of {total:,} rows"
