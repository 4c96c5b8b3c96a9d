"""The task: what the model is asked, and what a reply earns."""

from dataclasses import dataclass
from typing import Protocol

from maxqwen.config.schema import RewardConfig
from maxqwen.data import Problem
from maxqwen.grading import Grade, grade


@dataclass(frozen=True)
class Reply:
    text: str
    truncated: bool
    reasoning_prefilled: bool


@dataclass(frozen=True)
class Score:
    rewards: dict[str, float]  # logged one by one, and summed
    grade: Grade


class Environment(Protocol):
    def messages(self, problem: Problem) -> list[dict[str, str]]: ...

    def score(self, problem: Problem, reply: Reply) -> Score: ...


@dataclass(frozen=True)
class MathEnvironment:
    instruction: str
    config: RewardConfig

    def messages(self, problem: Problem) -> list[dict[str, str]]:
        return [{"role": "user", "content": "\n\n".join(filter(None, [problem.question, self.instruction]))}]

    def score(self, problem: Problem, reply: Reply) -> Score:
        # A reply that was cut off has no last answer: its "18" may be the start of "180".
        result = Grade(correct=False, formatted=False, answer=None)
        if not reply.truncated:
            prefilled, tags = reply.reasoning_prefilled, self.config.require_tags
            result = grade(reply.text, problem.answer, reasoning_prefilled=prefilled, require_tags=tags)
        rewards = {"correct": self.config.correct * result.correct, "format": self.config.format * result.formatted}
        return Score(rewards, result)
