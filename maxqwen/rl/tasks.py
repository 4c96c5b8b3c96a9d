"""How a problem becomes a prompt, and whether the engine can take it."""

import asyncio
import functools
import json
import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from maxqwen.chat import Renderer
from maxqwen.chat.reply import Message
from maxqwen.config.schema import DataConfig, EnvironmentConfig, RewardConfig
from maxqwen.data.columns import Problem
from maxqwen.envs import loop
from maxqwen.envs.factory import find_environment
from maxqwen.envs.failures import EpisodeFailure, fails_episode
from maxqwen.envs.guarded import GuardedEnvironment
from maxqwen.errors import UserError
from maxqwen.rl.conversation import Conversation, Prompt

_log = logging.getLogger(__name__)


class Tasks:
    """What a run's episodes share: their settings, and how their messages become prompts.

    `code` is the environment if it was given in Python, and not by its name.
    """

    def __init__(
        self,
        data: DataConfig,
        environment: EnvironmentConfig,
        reward: RewardConfig,
        renderer: Renderer,
        vocab_size: int,
        code: Callable[..., Any] | None = None,
    ) -> None:
        self.spec = find_environment(environment.name, data, reward, code)
        self.max_turns = 1 if self.spec.asks_questions else environment.max_turns
        self.config = environment
        self.durations: deque[float] = deque(maxlen=1024)
        self.workers = asyncio.Semaphore(environment.workers)
        self._data = data
        self._renderer = renderer
        self._vocab_size = vocab_size
        self._has_checked_tools = False
        # A group's episodes mostly open alike.
        self._opening = functools.lru_cache(maxsize=256)(self._render_opening)

    def conversation(self, messages: Sequence[Message], tools: Any) -> Conversation:
        """A new episode's conversation, which opens with these messages."""
        render = functools.partial(self._renderer.render, thinking=self._data.thinking, tools=tools)
        opening = self._opening(json.dumps([messages, tools]))
        return Conversation(messages, opening, render, self._renderer, self.max_turns, tools)

    def _render_opening(self, opening: str) -> Prompt:
        messages: list[Message]
        messages, tools = json.loads(opening)
        text = self._renderer.render(messages, thinking=self._data.thinking, tools=tools)
        if tools and not self._has_checked_tools:
            self._has_checked_tools = True
            if not self._renderer.shows("tools"):
                _log.warning("The chat template of %s does not show the task's tools.", self._renderer.name)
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
        try:
            if self.spec.asks_questions:  # This is done for every row, so it stays off the event loop.
                with fails_episode("template"):
                    prompt = self.conversation(problem.messages(self.spec.instruction), problem.tools).prompt
            else:
                prompt = loop.run(self._prompt_after_reset(problem), self.config.timeout)
        except EpisodeFailure as failure:
            raise UserError(f"{problem.origin}: {failure}") from None
        if fault := self.fault(prompt, any_length=True):
            raise UserError(f"{problem.origin}: {fault}")
        return prompt

    async def _prompt_after_reset(self, problem: Problem) -> Prompt:
        environment = GuardedEnvironment(self.spec, self.config, self.workers, self.durations)
        try:
            messages = await environment.reset(problem)
            with fails_episode("template"):
                return self.conversation(messages, environment.tools).prompt
        finally:
            await environment.close()
