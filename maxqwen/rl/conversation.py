"""An episode's messages, and the tokens that the model really saw and wrote."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from maxqwen.chat import Prompt, Renderer
from maxqwen.chat.reply import Message, Reply
from maxqwen.chat.rewrites import stable_length, tokens_before
from maxqwen.data.batch import Sample
from maxqwen.engine import Completion


class Conversation:
    """Keeps an episode's messages, its next prompt, and the training samples of the turns so far.

    Sampled tokens are never encoded again while the template only adds to the text so far. Once it rewrites that text,
    as Qwen's drops the reasoning before a new user message, a new sample starts.
    """

    def __init__(
        self,
        messages: Sequence[Message],
        first: Prompt,
        render: Callable[[Any], str],
        renderer: Renderer,
        max_turns: int = 1,
        tools: Any = None,
    ) -> None:
        self.messages = list(messages)
        self.prompt = first
        self.samples: list[Sample] = []  # with a loss weight of 1 on each sampled token, and no advantages yet
        self._render = render
        self._renderer = renderer
        self._tools = tools
        self._text = first.rendered  # all that the last sample's tokens spell
        self._continues = False  # whether the prompt extends the last sample
        self._turns_left = max_turns
        self._stable_length = 0  # of the text that the engine was last told to keep
        self.stable_tokens = self._new_stable_tokens()  # as a `Request` takes it

    @property
    def may_go_on(self) -> bool:
        """Whether another turn may follow the one that `prompt` asks for."""
        return self._turns_left > 1

    def record(self, completion: Completion) -> Reply:
        """Adds the model's turn to the samples and the messages, and returns it."""
        earlier = self.samples.pop() if self._continues else None
        self.samples.append(sample_of(self.prompt.tokens, completion, earlier))
        message, self._text = self._renderer.sampled_turn(self.prompt, completion.tokens)
        self.messages.append(message)
        self._turns_left -= 1
        return self._renderer.reply(
            completion.tokens, completion.truncated, self.prompt.reasoning_prefilled, self._tools
        )

    def observe(self, messages: Sequence[Message]) -> None:
        """Adds the environment's messages, and makes the prompt for the model's next turn."""
        self.messages += messages
        text = self._render(self.messages)
        self._continues = text.startswith(self._text)
        if self._continues:
            tokens = self.samples[-1].tokens.tolist() + self._renderer.encode(text[len(self._text) :])
        else:
            tokens = self._renderer.encode(text)
        self.prompt = Prompt(text, tuple(tokens))
        self.stable_tokens = self._new_stable_tokens()

    def _new_stable_tokens(self) -> int:
        """Where a later rewrite would part from the prompt. After a tool's result, that is mostly nothing new."""
        length = stable_length(self._renderer, self._render, self.messages, self.prompt) if self.may_go_on else 0
        if length in (0, self._stable_length):
            return 0
        self._stable_length = length
        return tokens_before(self._renderer, self.prompt, length)


def sample_of(prompt: Sequence[int], completion: Completion, earlier: Sample | None) -> Sample:
    """The prompt and its completion as a sample. If the prompt extends an `earlier` one, that keeps its signals."""
    tokens = np.array([*prompt, *completion.tokens], np.int32)
    logprobs = np.zeros(len(tokens), np.float32)
    versions = np.full(len(tokens), -1, np.int32)
    logprobs[len(prompt) :] = completion.logprobs
    versions[len(prompt) :] = completion.token_versions()
    # The last token was never an input, so any experts can stand in for its own.
    experts = np.concatenate([*completion.experts, completion.experts[-1][-1:]]) if completion.experts else None
    if earlier:
        known = len(earlier.tokens)
        logprobs[:known] = earlier.signals["sampler_logprobs"]
        versions[:known] = earlier.signals["versions"]
        if experts is not None and earlier.experts is not None:
            experts[: known - 1] = earlier.experts[:-1]
    signals = {"sampler_logprobs": logprobs, "versions": versions}
    return Sample(tokens, (versions >= 0).astype(np.float32), signals, experts)
