"""Messages, and a reply as users' code sees it."""

from collections.abc import Mapping
from typing import Any, Self

Message = Mapping[str, Any]

THINK_TAGS = ("<think>", "</think>")


def split_reasoning(text: str, prefilled: bool) -> tuple[str, str | None]:
    """A reply's reasoning and what follows it, which is None if the reasoning never closes.

    Reasoning opens where the prompt left `<think>` open or the reply starts with it, and ends at the first `</think>`.
    Anywhere else, either tag is text that the reply mentions.
    """
    opening, closing = THINK_TAGS
    if not prefilled and not text.lstrip().startswith(opening):
        return "", text
    reasoning, closed, after = text.lstrip().removeprefix(opening).partition(closing)
    return reasoning.strip(), after if closed else None


class Reply(str):
    """What the model wrote in one turn, reasoning included, without the token that ended it."""

    truncated: bool  # by rollout.max_new_tokens
    reasoning_prefilled: bool  # the prompt left <think> open

    def __new__(cls, text: str, truncated: bool = False, reasoning_prefilled: bool = False) -> Self:
        reply = super().__new__(cls, text)
        reply.truncated, reply.reasoning_prefilled = truncated, reasoning_prefilled
        return reply

    @property
    def content(self) -> str:
        """What follows the reasoning. It is empty if the reasoning was never closed."""
        return (split_reasoning(self, self.reasoning_prefilled)[1] or "").strip()
