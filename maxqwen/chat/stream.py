"""Turns a reply's tokens into text while they are sampled, with the reasoning apart from the content."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from maxqwen.chat.reasoning import THINK_CLOSE, THINK_OPEN
from maxqwen.chat.tool_calls import Schema, ToolCall, split_calls
from maxqwen.chat.tools import CALL_OPEN

type Field = Literal["reasoning_content", "content"]


class ReplyStream:
    """Gives out a reply's text in pieces, and holds back what may yet be part of a character, a tag or a stop string.

    It divides the text where `split_reasoning` does. The reasoning's tags, the line breaks around them, the stop string
    and the token that ends the turn are left out. A `raw` text has no reasoning, whatever its tags.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stop_ids: Sequence[int],
        prefilled: bool,
        stop: Sequence[str],
        raw: bool = False,
    ) -> None:
        self._decode = decode
        self._stop_ids = stop_ids
        self._stops = stop
        self._reasoning = prefilled
        self._after_tag = prefilled
        self._may_open = not raw
        self.stopped = False  # whether a stop string has come
        self._context = 0  # where the tokens of the last decoded piece start
        self._decoded = 0  # and where they end
        self._held = ""

    def advance(self, tokens: Sequence[int], finished: bool) -> list[tuple[Field, str]]:
        """Takes all the tokens so far, and returns the new pieces of text with the message's field that each is in."""
        self._held += self._new_text(tokens[:-1] if tokens and tokens[-1] in self._stop_ids else tokens, finished)
        return [(field, text) for field, text in self._release(finished) if text]

    def _new_text(self, tokens: Sequence[int], finished: bool) -> str:
        # Not tokenizers' DecodeStream, which cannot read SentencePiece or give up a last, broken character.
        # The tokens of the last piece come first, because some tokenizers drop the space that starts a text.
        known = self._decode(tokens[self._context : self._decoded])
        text = self._decode(tokens[self._context :])
        if len(text) <= len(known) or (text.endswith("\ufffd") and not finished):
            return ""
        self._context = self._decoded
        self._decoded = len(tokens)
        return text[len(known) :]

    def _release(self, finished: bool) -> Iterator[tuple[Field, str]]:
        if self._may_open:
            start = self._held.lstrip()
            if start.startswith(THINK_OPEN):
                self._held = start.removeprefix(THINK_OPEN)
                self._reasoning = True
                self._after_tag = True
            elif THINK_OPEN.startswith(start) and not finished:
                return
            self._may_open = False
        while not self.stopped:
            field: Field = "reasoning_content" if self._reasoning else "content"
            marks = (THINK_CLOSE,) if self._reasoning else self._stops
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
            self.stopped = not self._reasoning
            self._reasoning = False
            self._after_tag = True


class CallStream:
    """Takes the tool calls out of a reply's content while it is sampled.

    From the first tag of a call on, all is held back until the reply ends, since a value may mention any tag.
    """

    def __init__(self, tools: Sequence[Schema]) -> None:
        self._tools = tools
        self._content = ""
        self._given = 0

    def advance(self, text: str) -> str:
        """Takes the next piece of content, and returns what can be shown now."""
        self._content += text
        before, tag, _ = self._content[self._given :].partition(CALL_OPEN)
        shown = before[: len(before) - (0 if tag else _begun(before, [CALL_OPEN]))].rstrip()
        self._given += len(shown)
        return shown

    def finish(self) -> tuple[str, list[ToolCall]]:
        """Returns the rest of the text, which keeps any malformed call as it was written, and the calls."""
        parts = split_calls(self._content, self._tools)
        calls = [part for part in parts if isinstance(part, ToolCall)]
        text = "".join(part if isinstance(part, str) else part.text for part in parts if not isinstance(part, ToolCall))
        return (text.rstrip() if calls else text)[self._given :], calls


def _begun(text: str, marks: Sequence[str]) -> int:
    """The length of the longest end of `text` that begins a mark."""
    return max((size for mark in marks for size in range(len(mark)) if text.endswith(mark[:size])), default=0)
