"""Finds tool calls and tool results that are written into a message's text, as in the Hermes format."""

import re

CALL_OPEN = "<tool_call>"
CALL_CLOSE = "</tool_call>"
RESULT_OPEN = "<tool_response>"
RESULT_CLOSE = "</tool_response>"
TOOL_TAGS = (CALL_OPEN, CALL_CLOSE, RESULT_OPEN, RESULT_CLOSE)

_GAP = r"(?:\s|\\n)*"  # Some data sets spell a line break with a backslash.
# A call is JSON, Qwen3.5's XML or Python. It may lack its closing tag, and its arguments may mention one.
_CALL = re.compile(
    rf"({CALL_OPEN})(?={_GAP}(?:\{{|\[\s*\{{|<function=)|\n?[\w.]+\().*?(?:(?:[}}\])>]{_GAP}|\n)({CALL_CLOSE})|\Z)",
    re.DOTALL,
)


def call_tags(text: str) -> list[tuple[int, int]]:
    """Returns the start and end of each tag around a tool call. A tag that a sentence mentions is not among them."""
    return [call.span(tag) for call in _CALL.finditer(text) for tag in (1, 2) if call[tag]]


def tagged_results(text: str) -> list[str]:
    """Returns the tool results in a text that holds nothing but results in their tags. Any other text has none."""
    text = text.strip()
    if not (text.startswith(RESULT_OPEN) and text.endswith(RESULT_CLOSE)):
        return []
    inside = text.removeprefix(RESULT_OPEN).removesuffix(RESULT_CLOSE)
    results = re.split(rf"{RESULT_CLOSE}\s*{RESULT_OPEN}", inside)
    return [result.removeprefix("\n").removesuffix("\n") for result in results]
