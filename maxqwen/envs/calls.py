"""Calls users' code from an episode's coroutine: on the loop or on a thread, and with a deadline."""

import asyncio
import contextvars
import functools
import inspect
import weakref
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import Future
from typing import Any

from maxqwen.envs import loop
from maxqwen.envs.failures import EpisodeFailure, Failure, failure_from, traceback_of

GRACE_SECONDS = 5  # for a call to end once it has been told to

_closing: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
_stopped: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()


async def invoke(function: Callable[..., Any], *arguments: Any, threads: list[Future[Any]] | None = None) -> Any:
    """Awaits an `async` function, and runs a plain one on a thread, which `threads` then holds."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    thread = loop.on_thread(functools.partial(contextvars.copy_context().run, function, *arguments))
    if threads is not None:
        threads[:] = [thread]
    value = await asyncio.wrap_future(thread)
    return await value if inspect.iscoroutine(value) else value


async def within[T](seconds: float, call: Awaitable[T]) -> T:
    """The call's result, or an `EpisodeFailure` if it raises or is late. A late call is cancelled.

    It runs in the caller's task, since a client that `reset` opens may insist that the same task closes it.
    """
    task = _this_task()
    cancellations = 0
    where = ""
    timer: asyncio.TimerHandle

    def cancel() -> None:  # More than once, since a bare `except` in a loop of retries swallows the first.
        nonlocal cancellations, timer
        cancellations += 1
        task.cancel()
        timer = task.get_loop().call_later(min(seconds, GRACE_SECONDS), cancel)

    timer = task.get_loop().call_later(seconds, cancel)
    loop.note_progress()
    try:
        result = await call
    except BaseException as error:  # sys.exit() in a tool also costs just the episode.
        if not cancellations:
            raise EpisodeFailure(failure_from(error)) from None
        where = traceback_of(error)
    finally:
        loop.note_progress()
        timer.cancel()
        for _ in range(cancellations):
            task.uncancel()
    if cancellations:
        message = f"no answer within environment.timeout={seconds:g} seconds"
        raise EpisodeFailure(Failure(message, "timeout", where, is_transient=True))
    return result


def begin_closing() -> bool:
    """From here on `stop` lets this task finish. Returns whether it has been stopped."""
    task = _this_task()
    _closing.add(task)
    while task.cancelling():  # Libraries read this count, and would cut their own closing short.
        task.uncancel()
    return task in _stopped


async def stop(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancels these episodes, and waits until they have closed their environments."""
    _stopped.update(tasks)
    while tasks:
        for task in tasks:
            if task not in _closing:
                task.cancel()
        _, tasks = await asyncio.wait(tasks, timeout=GRACE_SECONDS)


def _this_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task
    return task
