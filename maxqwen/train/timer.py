"""Wall-clock time by phase."""

import contextlib
import threading
import time
from collections.abc import Iterator


class PhaseTimer:
    """Adds up the time in `with timer("rollout"):` blocks. Device work counts only if the block waits for it."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            name = f"time/{phase}"
            self._seconds[name] = self._seconds.get(name, 0.0) + time.perf_counter() - start

    def pop(self) -> dict[str, float]:
        """The seconds of the blocks that ended since the last call, as {"time/PHASE": seconds}."""
        seconds = self._seconds
        self._seconds = {}
        return seconds


class BusyClock:
    """Tells the time in `with clock.busy():` blocks from the rest. Another thread may read it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds = {True: 0.0, False: 0.0}
        self._is_busy = False
        self._since = time.perf_counter()

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Counts the block as work."""
        self._switch(is_busy=True)
        try:
            yield
        finally:
            self._switch(is_busy=False)

    def pop_idle_share(self) -> float:
        """The share of the time since the last call that was not work."""
        with self._lock:
            self._count()
            seconds = self._seconds
            self._seconds = {True: 0.0, False: 0.0}
        return seconds[False] / (sum(seconds.values()) or 1)

    def _switch(self, *, is_busy: bool) -> None:
        with self._lock:
            self._count()
            self._is_busy = is_busy

    def _count(self) -> None:
        now = time.perf_counter()
        self._seconds[self._is_busy] += now - self._since
        self._since = now
