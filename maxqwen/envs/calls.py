"""Runs users' code on threads, each call with a deadline."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from maxqwen.config.redaction import masked
from maxqwen.envs.factory import describe_failure


class Outcome(NamedTuple):
    """What a call returned, or why it failed."""

    value: Any
    failure: str | None


class _Call(NamedTuple):
    function: Callable[[], Any]
    then: Callable[[Outcome], None]


class Calls:
    """A pool of threads for users' code.

    A thread cannot be stopped, so a late one is left behind and no longer counts as a worker.
    With no workers, calls run at once on the caller's thread and may raise: that is for our own code.
    """

    def __init__(self, workers: int, timeout: float) -> None:
        self._workers = workers
        self._timeout = timeout
        self._waiting: deque[_Call] = deque()
        self._deadlines: dict[_Call, float] = {}
        self._finished: queue.SimpleQueue[tuple[_Call, Outcome]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_stopped = False
        self.pending = 0

    def add(self, function: Callable[[], Any], then: Callable[[Outcome], None]) -> None:
        """Starts the call when a worker is free. `then` gets its outcome, on the thread that polls."""
        if not self._workers:
            return then(Outcome(function(), None))
        self.pending += 1
        self._waiting.append(_Call(function, then))
        self._start_waiting()

    def poll(self, wait: float) -> None:
        """Hands over what has finished, after waiting up to `wait` seconds for the first."""
        for call, deadline in list(self._deadlines.items()):
            if deadline < time.monotonic():
                self._finish(call, Outcome(None, f"no answer within environment.timeout={self._timeout:g} seconds"))
        with contextlib.suppress(queue.Empty):
            while True:
                call, outcome = self._finished.get(timeout=wait)
                self.pending -= 1
                wait = 0
                call.then(outcome)

    def stop(self, wait: float) -> None:
        """Starts no more calls, and waits up to `wait` seconds for those that are running."""
        with self._lock:
            self._is_stopped = True
        deadline = time.monotonic() + wait
        while self._deadlines and time.monotonic() < deadline:
            time.sleep(0.01)

    def _start_waiting(self) -> None:
        with self._lock:
            while self._waiting and len(self._deadlines) < self._workers and not self._is_stopped:
                call = self._waiting.popleft()
                self._deadlines[call] = time.monotonic() + self._timeout
                threading.Thread(target=self._run, args=(call,), daemon=True).start()

    def _run(self, call: _Call) -> None:
        try:
            outcome = Outcome(call.function(), None)
        except BaseException as error:  # sys.exit() in a tool also costs just the episode
            outcome = Outcome(None, masked(describe_failure(error)))
        self._finish(call, outcome)

    def _finish(self, call: _Call, outcome: Outcome) -> None:
        with self._lock:
            if self._deadlines.pop(call, None) is not None:
                self._finished.put((call, outcome))
        self._start_waiting()
