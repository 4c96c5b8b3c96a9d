"""A message, and a reply as users' code sees it."""

from collections.abc import Mapping
from typing import Any, Self

from maxqwen.chat.reasoning import split_reasoning

Message = Mapping[str, Any]


def text_of(content: Any) -> str | None:
    """Returns a message's content, which may be a list of parts, as one text. It is None unless all of it is text."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        return None
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else None for part in content]
    return "".join(texts) if all(isinstance(text, str) for text in texts) else None


class Reply(str):
    """A string that holds what the model wrote in one turn, reasoning included, without the token that ended the turn.

    Attributes:
        truncated: whether the limit on new tokens cut the reply off.
        reasoning_prefilled: whether the prompt left `<think>` open, so that the reply starts inside its reasoning.
    """

    truncated: bool
    reasoning_prefilled: bool

    def __new__(cls, text: str, truncated: bool = False, reasoning_prefilled: bool = False) -> Self:
        reply = super().__new__(cls, text)
        reply.truncated = truncated
        reply.reasoning_prefilled = reasoning_prefilled
        return reply

    @property
    def reasoning(self) -> str:
        """The model's reasoning, without its tags. It is empty if the model did not reason."""
        return split_reasoning(self, self.reasoning_prefilled)[0]

    @property
    def content(self) -> str:
        """The text that follows the reasoning. It is empty if the reasoning was never closed."""
        return (split_reasoning(self, self.reasoning_prefilled)[1] or "").strip()

    @property
    def message(self) -> dict[str, str]:
        """The reply as an assistant's message, to append to a conversation that goes on."""
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", "content": self.content} | reasoning
