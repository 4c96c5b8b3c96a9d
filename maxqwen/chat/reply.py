"""A message, and a reply as users' code sees it."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from maxqwen.chat.reasoning import split_reasoning
from maxqwen.chat.tool_calls import Schema, ToolCall, split_calls
from maxqwen.errors import UserError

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
        tools: the JSON schemas of the tools that the model was offered, or None.
    """

    truncated: bool
    reasoning_prefilled: bool
    tools: Sequence[Schema] | None

    def __new__(
        cls,
        text: str,
        truncated: bool = False,
        reasoning_prefilled: bool = False,
        tools: Sequence[Schema] | None = None,
    ) -> Self:
        reply = super().__new__(cls, text)
        reply.truncated = truncated
        reply.reasoning_prefilled = reasoning_prefilled
        reply.tools = tools
        return reply

    @property
    def reasoning(self) -> str:
        """The model's reasoning, without its tags. It is empty if the model did not reason."""
        return split_reasoning(self, self.reasoning_prefilled)[0]

    @property
    def content(self) -> str:
        """The text that follows the reasoning, tool calls included. It is empty if the reasoning was never closed."""
        return (split_reasoning(self, self.reasoning_prefilled)[1] or "").strip()

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls in the content, in order. One that is malformed or cut off is not among them."""
        return [part for part in split_calls(self.content, self.tools) if isinstance(part, ToolCall)]

    @property
    def message(self) -> dict[str, str]:
        """The reply as an assistant's message, to append to a conversation that goes on."""
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", "content": self.content} | reasoning


def parse_reply(text: str, tools: Sequence[Schema] | None = None, reasoning_prefilled: bool = False) -> Reply:
    """Reads text that a model wrote elsewhere as a `Reply`, with its `reasoning`, `content` and `tool_calls`.

    Args:
        text: what the model wrote in one turn.
        tools: the JSON schemas that it was offered, which give the arguments of its calls their types.
        reasoning_prefilled: whether the prompt left `<think>` open, as Qwen3.5's does when thinking is on.
    """
    if not isinstance(text, str):
        raise UserError(f"parse_reply takes a reply's text, not {text!r:.60}")
    check_tools(tools)
    return Reply(text, reasoning_prefilled=reasoning_prefilled, tools=tools)


def check_tools(tools: Any) -> None:
    """Raises `UserError` unless `tools` is empty or a list of schemas."""
    if tools and not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
        raise UserError(f"tools must be a list of JSON schemas, each a dictionary, not {tools!r:.60}")
