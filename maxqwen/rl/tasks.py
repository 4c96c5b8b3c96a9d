"""How a problem becomes a prompt, and whether the engine can take it."""

import functools
import json
from collections.abc import Callable
from typing import Any

from maxqwen.chat import Renderer
from maxqwen.chat.reply import Message
from maxqwen.config.schema import Config
from maxqwen.data.columns import Problem
from maxqwen.envs.calls import Calls, Outcome
from maxqwen.envs.factory import Environments, close
from maxqwen.errors import UserError
from maxqwen.rl.conversation import Conversation, Prompt


class Tasks:
    def __init__(self, config: Config, tokenizer: Renderer, vocab_size: int) -> None:
        self._config, self._data = config, config.data
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self.environments = Environments(config)
        # A group's episodes mostly open alike.
        self._opening = functools.lru_cache(maxsize=256)(self._render_opening)

    def start(self, problem: Problem, keep: Callable[[Any], object]) -> tuple[Any, Conversation]:
        environment, messages = self.environments.start(problem, keep)
        tools = getattr(environment, "tools", None)
        render = functools.partial(self._tokenizer.render, thinking=self._data.thinking, tools=tools)
        return environment, Conversation(
            messages, self._opening(json.dumps([messages, tools])), render, self._tokenizer
        )

    def _render_opening(self, opening: str) -> Prompt:
        messages: list[Message]
        messages, tools = json.loads(opening)
        text = self._tokenizer.render(messages, thinking=self._data.thinking, tools=tools)
        return Prompt(text, tuple(self._tokenizer.encode(text)))

    def is_too_long(self, prompt: Prompt) -> bool:
        return len(prompt.tokens) > self._data.max_prompt_tokens

    def fault(self, prompt: Prompt, *, any_length: bool = False) -> str | None:
        """Why the engine could not take this prompt."""
        if not prompt.tokens:
            return f"the chat template of {self._tokenizer.name} renders an empty prompt"
        if misfit := self._tokenizer.misfit(max(prompt.tokens), self._vocab_size):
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
        calls = Calls(0 if self.environments.asks_questions else 1, self._config.environment.timeout)
        calls.add(look, outcomes.append)
        while not outcomes:
            calls.poll(0.02)
        if fault := outcomes[0].failure or self.fault(outcomes[0].value, any_length=True):
            raise UserError(f"{problem.origin}: {fault}")
        return outcomes[0].value
