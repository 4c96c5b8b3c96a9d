"""What a user's task is written against. docs/environments.md is the guide."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from maxqwen.chat.reply import Message, Reply


@dataclass(frozen=True)
class StepResult:
    messages: Sequence[Message] = ()  # what the model sees next: user or tool messages
    rewards: Mapping[str, float] = field(default_factory=dict)  # added up over turns, and logged by name
    done: bool = True
    info: Mapping[str, Any] = field(default_factory=dict)  # shown with the samples, and no part of the reward


class Environment(Protocol):
    """Each episode gets an instance of its own. Either method may be `async`."""

    def reset(self, task: Any) -> Sequence[Message]: ...

    def step(self, reply: Reply) -> StepResult: ...
