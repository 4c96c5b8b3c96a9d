"""The calls of a user's environment. Each has a deadline, its result is checked, and a fault costs one episode."""

import asyncio
import copy
import json
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent import futures
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from maxqwen.chat.reply import Message, Reply
from maxqwen.envs import calls, retries
from maxqwen.envs.factory import EnvironmentSpec
from maxqwen.envs.failures import EpisodeFailure, fails_episode
from maxqwen.envs.protocol import StepResult

_log = logging.getLogger(__name__)

_RESERVED_NAMES = ("mean", "std", "uniform_groups")


type Threads = list[futures.Future[Any]]  # An episode's own, which holds the thread of its last call.


class Guards(NamedTuple):
    """What the calls of all a task's episodes share."""

    timeout: float
    workers: asyncio.Semaphore
    durations: deque[float]  # of the reward function's last calls


async def reset(guards: Guards, threads: Threads, make_and_reset: Callable[[], Any]) -> list[Message]:
    """An episode's first messages."""
    messages = await _call(guards, threads, make_and_reset)
    with fails_episode("invalid_result"):
        return _checked_messages(messages, "reset")


async def step(spec: EnvironmentSpec, guards: Guards, threads: Threads, environment: Any, reply: Reply) -> StepResult:
    """The environment's answer to a reply."""
    if spec.is_builtin:  # Our own code needs no thread, and an error in it should stop the run.
        return _checked_result(environment.step(reply))

    def judge() -> Awaitable[Any]:
        return calls.within(guards.timeout, environment.step(reply))

    if spec.asks_questions:
        result = await retries.retrying(lambda: retries.hedging(judge, guards.workers, guards.durations))
    else:
        result = await _call(guards, threads, environment.step, reply)
    with fails_episode("invalid_result"):
        return _checked_result(result)


async def close(guards: Guards, threads: Threads, environment: Any) -> None:
    """Calls the environment's `close`, if it has one."""
    if calls.begin_closing() and threads:  # A thread cannot be cancelled, and may still be using it.
        await asyncio.to_thread(futures.wait, threads, calls.GRACE_SECONDS)
    if hasattr(environment, "close"):
        try:
            await _call(guards, threads, environment.close)
        except EpisodeFailure as failure:
            _log.warning("An environment did not close: %s.", failure)


async def _call(guards: Guards, threads: Threads, function: Callable[..., Any], *arguments: Any) -> Any:
    async with guards.workers:
        return await calls.within(guards.timeout, calls.invoke(function, *arguments, threads=threads))


def _checked_result(result: Any) -> StepResult:
    """Refuses a result that could not be trained on or logged."""
    if not isinstance(result, StepResult):
        raise TypeError(f"step returned {type(result).__name__}, not maxqwen.StepResult")
    rewards = _checked_numbers(result.rewards, "reward", _RESERVED_NAMES)
    metrics = _checked_numbers(result.metrics, "metric")
    messages = [] if result.done else _checked_messages(result.messages, "a step that is not done")
    return StepResult(messages, rewards, bool(result.done), as_json(dict(result.info)), metrics)


def as_json(value: Any) -> Any:
    """A copy in JSON's own types, which can be logged and sent to other hosts. Other objects become text."""
    return json.loads(json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)))


def _checked_numbers(numbers: Mapping[str, float], kind: str, reserved: Sequence[str] = ()) -> dict[str, float]:
    for name, number in numbers.items():
        if not isinstance(name, str) or name in reserved:
            raise ValueError(f"a {kind} cannot be called {name!r}")
        if not isinstance(number, Real | np.bool_) or not math.isfinite(number):
            raise ValueError(f"the {kind} {name!r} is {number!r}, not a finite number")
    return {name: float(number) for name, number in numbers.items()}


def _checked_messages(messages: Any, source: str) -> list[Message]:
    is_list = isinstance(messages, Sequence) and len(messages) > 0
    if not is_list or not all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in messages):
        raise TypeError(f"{source} must give a list of messages with a role and a content, not {messages!r:.80}")
    return [copy.deepcopy(dict(message)) for message in messages]
