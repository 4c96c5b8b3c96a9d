"""The environments of one turn, which score the reply to a row's question."""

import asyncio
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from maxqwen.chat.reply import Reply
from maxqwen.config.schema import RewardConfig
from maxqwen.data.columns import Problem
from maxqwen.envs.calls import invoke
from maxqwen.envs.factory import name_of
from maxqwen.envs.grading import Grade, grade
from maxqwen.envs.protocol import StepResult


class Maths:
    """The built-in task: it grades a reply against the row's answers."""

    def __init__(self, problem: Problem, config: RewardConfig) -> None:
        self._gold = problem.answer
        self._others = problem.other_answers
        self._config = config
        self.tools = problem.tools

    def step(self, reply: Reply) -> StepResult:
        """The rewards for the answer and for its form. A row without an answer, as a teacher allows, earns none."""
        if not self._gold:
            return StepResult()
        # A reply that was cut off has no last answer: its "18" may be the start of "180".
        result = Grade(correct=False, formatted=False, answer=None)
        config = self._config
        if not reply.truncated:
            prefilled = reply.reasoning_prefilled
            for gold in (self._gold, *self._others):
                latest = grade(reply, gold, reasoning_prefilled=prefilled, require_tags=config.require_tags)
                result = result if result.grader_failed and not latest.correct else latest
                if result.correct:
                    break
        rewards = {"correct": config.correct * result.correct, "format": config.format * result.formatted}
        return StepResult(rewards=rewards, info=vars(result) | {"gold": self._gold})


class Judged:
    """A user's reward function, as an environment of one turn."""

    def __init__(self, function: Callable[..., Any], problem: Problem) -> None:
        self._function = function
        self._problem = problem
        self.tools = problem.tools

    async def step(self, reply: Reply) -> StepResult:
        """What the function gives for the reply."""
        problem = self._problem
        # Decoding images would hold up the event loop.
        task = await asyncio.to_thread(problem.task) if problem.has_pictures else problem.task()
        rewards = await invoke(self._function, reply, task)
        if isinstance(rewards, StepResult):
            return dataclasses.replace(rewards, messages=(), done=True)
        name = name_of(self._function)
        return StepResult(rewards=rewards if isinstance(rewards, Mapping) else {name: rewards})
