"""Your task. Each episode gets a new instance: `reset` opens it, and `step` answers each of the model's replies."""

from typing import Any

from maxqwen import Reply, StepResult, grade


class Task:
    def reset(self, task: dict[str, Any]) -> list[dict[str, str]]:
        """`task` is one row of the data file, whatever its columns."""
        self.question, self.answer = task["question"], task["answer"]
        return [{"role": "user", "content": self.question}]

    def step(self, reply: Reply) -> StepResult:
        """`reply` is a string; `reply.content` is the part after the reasoning. Rewards add up over the turns."""
        result = grade(reply, self.answer, reasoning_prefilled=reply.reasoning_prefilled)
        if result.correct and not reply.truncated:
            return StepResult(rewards={"correct": 1})
        # The bundled model cannot read a tool's result, so it is asked again too. environment.max_turns ends this.
        messages = [{"role": "tool", "content": "Wrong."}, {"role": "user", "content": self.question}]
        return StepResult(messages, rewards={"retry": -0.25}, done=False)
