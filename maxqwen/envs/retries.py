"""Calls a reward function again when the service behind it fails or hangs. It has no state, so that is safe."""

import asyncio
import contextlib
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass

from maxqwen.envs.failures import failure_from

_FIRST_WAIT_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 30.0
_LEAST_HANG_SECONDS = 2.0
_jitter = random.Random()  # Users may have seeded the global one.


@dataclass
class Retries:
    """How often one episode's reward may be called again, and how often it was."""

    limit: int = 0
    count: int = 0


# That of the episode whose task is running, so that an environment of ours can retry its reward too.
current: ContextVar[Retries] = ContextVar("retries")


async def retrying[T](attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeats an attempt that failed for a transient cause, with waits that double. One past its deadline is final."""
    retries = current.get(Retries())
    for number in range(retries.limit):
        try:
            return await attempt()
        except Exception as error:
            failure = failure_from(error)
            if not failure.is_transient or failure.cause == "timeout":
                raise
        retries.count += 1
        await asyncio.sleep(min(_FIRST_WAIT_SECONDS * 2**number, _LONGEST_WAIT_SECONDS) * _jitter.uniform(0.5, 1))
    return await attempt()


async def hedging[T](call: Callable[[], Awaitable[T]], workers: asyncio.Semaphore, durations: deque[float]) -> T:
    """Starts a second call beside one that takes three times as long as any in `durations`.

    The first result counts. If both calls fail, the earlier error does.
    """
    retries = current.get(Retries())

    has_second = False

    async def timed() -> T:
        start = time.monotonic()
        result = await call()
        durations.append(time.monotonic() - start)
        return result

    async def second() -> T:
        nonlocal has_second
        async with workers:
            has_second = True
            retries.count += 1
            return await timed()

    async with workers:
        start = time.monotonic()
        tasks = [asyncio.create_task(timed())]
        try:
            while True:
                done, _ = await asyncio.wait(tasks, timeout=_LEAST_HANG_SECONDS / 4, return_when="FIRST_COMPLETED")
                if done:
                    earlier = done.pop()
                    # A second call that has not begun may be waiting for this very worker.
                    if earlier.exception() and has_second:
                        with contextlib.suppress(Exception):
                            return await next(task for task in tasks if task is not earlier)
                    return earlier.result()
                hangs = durations and time.monotonic() - start > max(_LEAST_HANG_SECONDS, 3 * max(durations))
                if hangs and retries.limit and len(tasks) == 1:
                    tasks.append(asyncio.create_task(second()))
        finally:
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())  # Or asyncio would log it.
