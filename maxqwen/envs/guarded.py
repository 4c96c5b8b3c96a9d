"""An environment as an episode sees it: each call of a user's code has a deadline, and every result is checked."""

import asyncio
import copy
import json
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent import futures
from numbers import Real
from typing import Any

import numpy as np

from maxqwen.chat.reply import Message, Reply
from maxqwen.config.schema import EnvironmentConfig
from maxqwen.data.columns import Problem
from maxqwen.envs import calls, retries
from maxqwen.envs.factory import EnvironmentSpec
from maxqwen.envs.failures import EpisodeFailure, fails_episode
from maxqwen.envs.protocol import StepResult
from maxqwen.envs.questions import Judged, Maths

_log = logging.getLogger(__name__)

_RESERVED_NAMES = ("mean", "std", "uniform_groups")


class GuardedEnvironment:
    """One episode's environment. Whatever goes wrong in the user's code is raised as an `EpisodeFailure`."""

    def __init__(
        self, spec: EnvironmentSpec, config: EnvironmentConfig, workers: asyncio.Semaphore, durations: deque[float]
    ) -> None:
        """All episodes share the `workers`, and the `durations` of the reward function's last calls."""
        self.retries = retries.Retries(config.retries)
        self._spec = spec
        self._timeout = config.timeout
        self._workers = workers
        self._durations = durations
        self._environment: Any = None
        self._threads: list[futures.Future[Any]] = []

    @property
    def tools(self) -> Any:
        """The schemas that go to the chat template, if there are any."""
        return getattr(self._environment, "tools", None)

    async def reset(self, problem: Problem) -> Sequence[Message]:
        """Makes the environment, and returns the episode's first messages."""
        retries.current.set(self.retries)
        spec = self._spec
        if spec.asks_questions:
            self._environment = Maths(problem, spec.reward) if spec.is_builtin else Judged(spec.code, problem)
            return problem.messages(spec.instruction)

        def make_and_reset() -> Any:
            self._environment = spec.code()
            return self._environment.reset(problem.task())

        messages = await self._call(make_and_reset)
        with fails_episode("invalid_result"):
            return _checked_messages(messages, "reset")

    async def step(self, reply: Reply) -> StepResult:
        """The environment's answer to a reply."""
        if self._spec.is_builtin:  # Our own code needs no thread, and an error in it should stop the run.
            return _checked_result(self._environment.step(reply))
        if self._spec.asks_questions:
            result = await retries.retrying(lambda: self._judge(reply))
        else:
            result = await self._call(self._environment.step, reply)
        with fails_episode("invalid_result"):
            return _checked_result(result)

    async def close(self) -> None:
        """Calls the environment's `close`, if it has one, even if its reset failed."""
        if calls.begin_closing() and self._threads:  # A thread cannot be cancelled, and may still be using it.
            await asyncio.to_thread(futures.wait, self._threads, calls.GRACE_SECONDS)
        if hasattr(self._environment, "close"):
            try:
                await self._call(self._environment.close)
            except EpisodeFailure as failure:
                _log.warning("An environment did not close: %s.", failure)

    async def _judge(self, reply: Reply) -> Any:
        def call() -> Awaitable[Any]:
            return calls.within(self._timeout, self._environment.step(reply))

        return await retries.hedging(call, self._workers, self._durations)

    async def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        async with self._workers:
            return await calls.within(self._timeout, calls.invoke(function, *arguments, threads=self._threads))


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
