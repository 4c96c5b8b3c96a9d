"""Messages into a prompt, and a reply's tokens into text as they come, with its reasoning apart."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from maxqwen.chat import Renderer, unquote
from maxqwen.chat.reasoning import THINK_TAGS, opens_reasoning
from maxqwen.engine import Request, Sampling
from maxqwen.engine.native import NativeEngine
from maxqwen.errors import UserError

type Field = Literal["reasoning_content", "content"]

_OPEN, _CLOSE = THINK_TAGS
_MARGIN = 256  # more tokens than cutting a text inside a word can add


def chat_request(
    engine: NativeEngine,
    tokenizer: Renderer,
    messages: Sequence[Mapping[str, Any]],
    thinking: bool | None,
    sampling: Sampling,
    seed: tuple[int, ...],
    samples: int = 1,
) -> Request:
    """The request for the assistant's next turn, or a `UserError` if the engine cannot take it."""
    text = tokenizer.render(messages, thinking=thinking)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("the message is not valid UTF-8") from None
    limit = engine.capacity.max_prompt_tokens
    # A megabyte takes a second to tokenize, so a text is refused as soon as its start is far too long.
    start = 16 * (limit + _MARGIN)
    while start < len(text):
        if len(tokenizer.encode(text[:start])) > limit + _MARGIN:
            raise UserError(f"the prompt has {len(unquote(text)):,} characters, and --max-prompt-tokens is {limit:,}")
        start *= 2
    if not 1 <= len(prompt := tokenizer.encode(text)) <= limit:
        raise UserError(f"the prompt has {len(prompt):,} tokens, and --max-prompt-tokens is {limit:,}")
    if max(prompt) >= (vocab_size := engine.shapes.architecture.vocab_size):
        raise UserError(f"the tokenizer gives id {max(prompt)}, but the model's vocabulary has {vocab_size}")
    return Request(0, prompt, samples, sampling, seed, opens_reasoning(text))


class Reply:
    """Holds back whatever may yet turn out to be part of a character, a tag or a stop string.

    It parts the text where `split_reasoning` does. The reasoning's tags, the line breaks around them, the stop string
    and the token that ends the turn are left out.
    """

    def __init__(self, request: Request, decode: Callable[[Sequence[int]], str], stop_ids: Sequence[int]) -> None:
        self._decode, self._stop_ids, self._stops = decode, stop_ids, request.sampling.stop
        self._reasoning = self._after_tag = request.reasoning_prefilled
        self._context = self._decoded = 0
        self._held, self._stopped = "", False
        self._may_open = True

    def advance(self, tokens: Sequence[int], finished: bool) -> list[tuple[Field, str]]:
        """The new text, given all the tokens so far."""
        self._held += self._new_text(tokens[:-1] if tokens and tokens[-1] in self._stop_ids else tokens, finished)
        return [(field, text) for field, text in self._release(finished) if text]

    def _new_text(self, tokens: Sequence[int], finished: bool) -> str:
        # The tokens of the last call come first, because some tokenizers drop the space that starts a text.
        known, text = (self._decode(tokens[self._context : end]) for end in (self._decoded, len(tokens)))
        if len(text) <= len(known) or (text.endswith("\ufffd") and not finished):
            return ""
        self._context, self._decoded = self._decoded, len(tokens)
        return text[len(known) :]

    def _release(self, finished: bool) -> Iterator[tuple[Field, str]]:
        if self._may_open:
            start = self._held.lstrip()
            if start.startswith(_OPEN):
                self._held = start.removeprefix(_OPEN)
                self._reasoning = self._after_tag = True
            elif _OPEN.startswith(start) and not finished:
                return
            self._may_open = False
        while not self._stopped:
            field: Field = "reasoning_content" if self._reasoning else "content"
            marks = (_CLOSE,) if self._reasoning else self._stops
            mark = min((mark for mark in marks if mark in self._held), key=self._held.index, default=None)
            end = self._held.index(mark) if mark else len(self._held) - (0 if finished else _begun(self._held, marks))
            text = self._held[:end].rstrip("\n") if self._reasoning else self._held[:end]
            self._held = self._held[end + len(mark) if mark else len(text) :]
            if self._after_tag:
                text = text.lstrip("\n")
                self._after_tag = not text
            yield field, text
            if mark is None:
                return
            self._stopped = not self._reasoning
            self._reasoning = False
            self._after_tag = True


def _begun(text: str, marks: Sequence[str]) -> int:
    """The length of the longest end of `text` that begins a mark."""
    return max((size for mark in marks for size in range(len(mark)) if text.endswith(mark[:size])), default=0)
