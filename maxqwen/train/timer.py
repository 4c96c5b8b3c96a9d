"""Wall-clock time by phase."""

import contextlib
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
        seconds, self._seconds = self._seconds, {}
        return seconds
