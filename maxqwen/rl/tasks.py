"""How a problem becomes a prompt, and whether the engine can take it."""

import functools
import json
from collections.abc import Callable
from typing import Any

from maxqwen.chat import Renderer
from maxqwen.chat.reply import Message
from maxqwen.config.schema import DataConfig, EnvironmentConfig, RewardConfig
from maxqwen.data.columns import Problem
from maxqwen.envs.calls import Calls, Outcome
from maxqwen.envs.factory import Environments, close
from maxqwen.errors import UserError
from maxqwen.rl.conversation import Conversation, Prompt


class Tasks:
    """Starts episodes. `code` is the environment if it was given in Python, and not by its name."""

    def __init__(
        self,
        data: DataConfig,
        environment: EnvironmentConfig,
        reward: RewardConfig,
        renderer: Renderer,
        vocab_size: int,
        code: Callable[..., Any] | None = None,
    ) -> None:
        self.environments = Environments(environment.name, data, reward, code)
        self.max_turns = 1 if self.environments.asks_questions else environment.max_turns
        self._data = data
        self._config = environment
        self._renderer = renderer
        self._vocab_size = vocab_size
        # A group's episodes mostly open alike.
        self._opening = functools.lru_cache(maxsize=256)(self._render_opening)

    def calls(self) -> Calls:
        """A pool for the environments' calls. The built-in task needs no threads."""
        return Calls(0 if self.environments.is_builtin else self._config.workers, self._config.timeout)

    def start(self, problem: Problem, keep: Callable[[Any], object]) -> tuple[Any, Conversation]:
        """A new episode's environment and conversation. `keep` gets the environment before a reset that may fail."""
        environment, messages = self.environments.start(problem, keep)
        tools = getattr(environment, "tools", None)
        render = functools.partial(self._renderer.render, thinking=self._data.thinking, tools=tools)
        opening = self._opening(json.dumps([messages, tools]))
        return environment, Conversation(messages, opening, render, self._renderer, self.max_turns, tools)

    def _render_opening(self, opening: str) -> Prompt:
        messages: list[Message]
        messages, tools = json.loads(opening)
        text = self._renderer.render(messages, thinking=self._data.thinking, tools=tools)
        return Prompt(text, tuple(self._renderer.encode(text)))

    def is_too_long(self, prompt: Prompt) -> bool:
        """Whether it is over `data.max_prompt_tokens`."""
        return len(prompt.tokens) > self._data.max_prompt_tokens

    def fault(self, prompt: Prompt, *, any_length: bool = False) -> str | None:
        """Why the engine could not take this prompt."""
        if not prompt.tokens:
            return f"the chat template of {self._renderer.name} renders an empty prompt"
        if misfit := self._renderer.misfit(max(prompt.tokens), self._vocab_size):
            return misfit
        if self.is_too_long(prompt) and not any_length:
            return f"a prompt over data.max_prompt_tokens={self._data.max_prompt_tokens}"
        return None

    def first_prompt(self, problem: Problem) -> Prompt:
        """Starts an episode just to see its prompt."""

        def look() -> Prompt:
            made: list[Any] = []
            try:
                return self.start(problem, made.append)[1].prompt
            finally:
                if made and hasattr(made[0], "close"):
                    close(made[0])

        outcomes: list[Outcome] = []
        calls = Calls(0 if self.environments.asks_questions else 1, self._config.timeout)
        calls.add(look, outcomes.append)
        while not outcomes:
            calls.poll(0.02)
        if fault := outcomes[0].failure or self.fault(outcomes[0].value, any_length=True):
            raise UserError(f"{problem.origin}: {fault}")
        return outcomes[0].value
