"""What RL and SFT do around each step: evaluate, log and save when due, and save before a signal or a fault ends it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from absl import logging

from maxqwen.config.schema import Config
from maxqwen.distributed import hosts
from maxqwen.distributed.compilation import CompilationCounter
from maxqwen.errors import Cancelled, RunError, Stopped
from maxqwen.train.learner import Learner
from maxqwen.train.recorder import Run
from maxqwen.train.report import Report


class Training(Protocol):
    learner: Learner | None  # None on a host that only samples
    progress: Any  # JSON that says where the last step left the data
    stop: threading.Event  # A signal sets it. Long work that has changed no weight then raises Cancelled.
    shared_faults: tuple[type[Exception], ...]  # those that every host raises at the same point

    def step(self, step: int) -> Report: ...

    def evaluate(self) -> Report: ...


class _Finished(NamedTuple):
    step: int
    updates: int | None
    progress: Any
    unevaluated: Report | None  # until the step is in the logs, with its evaluation if one is due


class Loop:
    def __init__(self, config: Config, run: Run, training: Training) -> None:
        self._config, self._run, self._training = config, run, training
        self._compilations = CompilationCounter()
        self._saved = run.done
        self._unsaved: _Finished | None = None

    def take_steps(self) -> Stopped | None:
        """Returns what to raise if a signal ended them, once the caller has stopped its threads."""
        run = self._run
        with self._compilations, _stop_on_signal(self._training.stop):
            try:
                if not run.done:
                    run.log(0, self._training.evaluate())
                    self._compilations.pop()
                elif run.unevaluated:
                    self._evaluate_and_log(run.done, run.unevaluated, owed=run.was_last)
                for step in range(run.done + 1, self._config.steps + 1):
                    check_stop(self._training.stop)
                    self._take(step)
                check_stop(self._training.stop)
            except Cancelled:
                self._save(self._config.checkpoint.keep)
                saved = f"step {self._saved} is saved" if self._saved else "no step had finished"
                return Stopped(f"stopped by a signal; {saved}, and the same command continues")
            except Exception as error:
                self._save_before(error)
                raise
        return None

    def _take(self, step: int) -> None:
        report = self._training.step(step)
        self._unsaved = finished = _Finished(step, self._updates(), self._training.progress, report)
        self._evaluate_and_log(step, report)
        self._unsaved = finished._replace(unevaluated=None)
        if self._is_due(step, self._config.checkpoint.every):
            self._save(self._config.checkpoint.keep)

    def _evaluate_and_log(self, step: int, report: Report, owed: bool = False) -> None:
        try:
            if owed or self._is_due(step, self._config.eval.every):
                check_stop(self._training.stop)
                report = report.joined(self._training.evaluate())
        finally:
            self._run.log(step, report.joined(Report({"compilations": self._compilations.pop()}, {})))

    def _is_due(self, step: int, every: int) -> bool:
        return step == self._config.steps or (every > 0 and step % every == 0)

    def _save(self, keep: int | None) -> None:
        finished, self._unsaved = self._unsaved, None
        if not finished:
            return
        if learner := self._training.learner:
            self._run.save(finished.step, learner.state(), finished.progress, finished.unevaluated, keep)
        hosts.gather(None)  # A host that left now would die of a late SIGTERM, and end the save with it.
        self._saved = finished.step
        self._compilations.pop()  # The checksums' program is no step's.

    def _save_before(self, error: Exception) -> None:
        """Saves the last finished step, if the weights are still that step's and no host would be waited for."""
        together = hosts.count() == 1 or isinstance(error, self._training.shared_faults)
        try:
            if together and self._unsaved and self._updates() == self._unsaved.updates:
                # These weights may be what went wrong, so they do not replace the last ones that were due.
                self._save(keep=None)
        except (RuntimeError, ValueError) as second:  # Also jax's, for arrays that a failed update has consumed.
            if isinstance(second, RunError):
                error.add_note(f"Then {second}")
        if self._saved:
            error.add_note(f"Step {self._saved} is saved, and the same command continues from there.")

    def _updates(self) -> int | None:
        return int(self._training.learner.moments.count) if self._training.learner else None


def check_stop(stop: threading.Event) -> None:
    """For all hosts together, since a signal may reach only one."""
    if any(hosts.gather(stop.is_set())):
        raise Cancelled


@contextmanager
def _stop_on_signal(stop: threading.Event) -> Iterator[None]:
    """The first SIGTERM or Ctrl-C only sets `stop`. A second one acts at once."""
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(*_: object) -> None:
        restore()
        stop.set()
        logging.warning("Saving and stopping. Send the signal again to stop without saving.")

    for number in previous:
        signal.signal(number, note)
    try:
        yield
    finally:
        restore()
