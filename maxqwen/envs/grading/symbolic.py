"""Asks a worker process whether two expressions are equal.

A process can be stopped at a deadline from any thread. A signal reaches only the main one, and a thread cannot be
stopped at all.
"""

import atexit
import contextlib
import json
import os
import selectors
import subprocess
import sys
import threading
from pathlib import Path

from maxqwen.errors import RunError

_CPU_SECONDS = 2.0  # The worker gives up by itself. CPU time, so that a busy machine does not change a reward.
_WALL_SECONDS = 10.0  # The worker is killed.
_START_SECONDS = 120.0
_CACHED_VERDICTS = 4096


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._verdicts: dict[tuple[str, str, float], bool | None] = {}

    def ask(self, question: tuple[str, str, float]) -> bool | None:
        """Gives the worker's verdict on a reference, an answer and a tolerance, or None if it gave none in time."""
        with self._lock:
            if question not in self._verdicts:
                if len(self._verdicts) >= _CACHED_VERDICTS:
                    self._verdicts.clear()
                try:
                    self._verdicts[question] = self._exchange(question)
                except (TimeoutError, EOFError, BrokenPipeError):
                    self.stop()
                    return None
                except BaseException:  # After Ctrl-C the pending reply must not answer the next question.
                    self.stop()
                    raise
            return self._verdicts[question]

    def stop(self) -> None:
        """Ends the worker's process. The next question starts a new one."""
        process = self._process
        self._process = None
        if process is not None:
            process.kill()
            with contextlib.suppress(BrokenPipeError), process:  # Closes the pipes and waits.
                pass

    def _exchange(self, question: tuple[str, str, float]) -> bool | None:
        if self._process is None or self._process.poll() is not None:
            self._start()
        assert self._process is not None and self._process.stdin is not None
        self._process.stdin.write(json.dumps([*question, _CPU_SECONDS]).encode() + b"\n")
        self._process.stdin.flush()
        return self._reply(_WALL_SECONDS)

    def _start(self) -> None:
        self.stop()
        # A fresh interpreter running one file: no fork of a threaded parent, no second import of its main module.
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )
        try:
            self._reply(_START_SECONDS)
        except (TimeoutError, EOFError):
            raise RunError("the symbolic grader did not start. Check that `import math_verify` works") from None

    def _reply(self, seconds: float) -> bool | None:
        assert self._process is not None and self._process.stdout is not None
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            if not selector.select(seconds):
                raise TimeoutError
        line = self._process.stdout.readline()
        if not line:
            raise EOFError
        return json.loads(line)


_workers: dict[int, _Worker] = {}  # By process id, so that a forked child never shares its parent's pipes.


def equivalent(gold: str, answer: str, tolerance: float = 0) -> bool | None:
    """Whether two LaTeX expressions are equal, constants to a relative `tolerance`; None if the check fails."""
    return _workers.setdefault(os.getpid(), _Worker()).ask((gold, answer, tolerance))


@atexit.register
def _stop_worker() -> None:
    if worker := _workers.pop(os.getpid(), None):
        worker.stop()
