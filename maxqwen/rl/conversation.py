"""An episode's messages, and the tokens that the model really saw and wrote."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxqwen.chat import Renderer, unquote
from maxqwen.chat.quoting import open_reasoning
from maxqwen.chat.reasoning import opens_reasoning
from maxqwen.chat.reply import Message, Reply
from maxqwen.data.batch import Sample
from maxqwen.engine import Completion


class Prompt(NamedTuple):
    """What the model is given for one turn."""

    rendered: str  # as `Renderer.render` marks it
    tokens: tuple[int, ...]

    @property
    def text(self) -> str:
        """As people read it."""
        return unquote(self.rendered)

    @property
    def reasoning_prefilled(self) -> bool:
        """Whether the template left `<think>` open."""
        return opens_reasoning(self.rendered)


class Conversation:
    """Sampled tokens are never encoded again while the template only adds to the text so far.

    Once it rewrites that text, as Qwen's drops the reasoning before a new user message, a new sample starts.
    """

    def __init__(
        self, messages: Sequence[Message], first: Prompt, render: Callable[[Any], str], tokenizer: Renderer
    ) -> None:
        self.messages, self.prompt = list(messages), first
        self._render, self._tokenizer = render, tokenizer
        self.samples: list[Sample] = []  # with a loss weight of 1 on each sampled token, and no advantages yet
        self._text, self._continues = first.rendered, False

    def record(self, completion: Completion) -> Reply:
        """Adds the model's turn to the samples and the messages."""
        earlier = self.samples.pop() if self._continues else None
        self.samples.append(_sample(self.prompt.tokens, completion, earlier))
        tokens = completion.tokens
        said = tokens[:-1] if tokens[-1] in self._tokenizer.stop_ids else tokens
        rendered = self.prompt.rendered
        prefilled = self.prompt.reasoning_prefilled
        start = rendered.rfind("<think>") if prefilled else len(rendered)
        content = open_reasoning(self._tokenizer.quoter.text(rendered[start:]) + self._tokenizer.quote_sampled(said))
        self._text = rendered[:start] + content + self._tokenizer.decode(tokens[len(said) :])
        self.messages.append({"role": "assistant", "content": content})
        return Reply(self._tokenizer.decode(said), completion.truncated, prefilled)

    def observe(self, messages: Sequence[Message]) -> None:
        self.messages += messages
        text = self._render(self.messages)
        self._continues = text.startswith(self._text)
        kept, new = (self.samples[-1].tokens.tolist(), text[len(self._text) :]) if self._continues else ([], text)
        self.prompt = Prompt(text, (*kept, *self._tokenizer.encode(new)))


def _sample(prompt: Sequence[int], completion: Completion, earlier: Sample | None) -> Sample:
    tokens = np.array([*prompt, *completion.tokens], np.int32)
    logprobs, versions = np.zeros(len(tokens), np.float32), np.full(len(tokens), -1, np.int32)
    logprobs[len(prompt) :], versions[len(prompt) :] = completion.logprobs, completion.version
    # The last token was never an input, so any experts can stand in for its own.
    experts = np.concatenate([*completion.experts, completion.experts[-1][-1:]]) if completion.experts else None
    if earlier:
        known = len(earlier.tokens)
        logprobs[:known], versions[:known] = earlier.sampler_logprobs, earlier.versions
        if experts is not None and earlier.experts is not None:
            experts[: known - 1] = earlier.experts[:-1]
    return Sample(tokens, (versions >= 0).astype(np.float32), logprobs, np.zeros_like(logprobs), versions, experts)
