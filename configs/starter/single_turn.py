"""Your task. Each episode gets a new instance: `reset` opens it, and `step` scores the model's reply."""

from typing import Any

from maxqwen import Reply, StepResult, grade


class Task:
    def reset(self, task: dict[str, Any]) -> list[dict[str, str]]:
        """`task` is one row of the data file, whatever its columns."""
        self.answer = task["answer"]
        return [{"role": "user", "content": task["question"]}]

    def step(self, reply: Reply) -> StepResult:
        """`reply` is a string; `reply.content` is the part after the reasoning. Rewards are logged by name."""
        result = grade(reply, self.answer, reasoning_prefilled=reply.reasoning_prefilled)
        return StepResult(rewards={"correct": result.correct and not reply.truncated, "format": 0.1 * result.formatted})
