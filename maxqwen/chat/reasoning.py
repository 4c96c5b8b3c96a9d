"""Finds the reasoning in a model's text. No other module spells the think tags."""

import re

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
THINK_TAGS = (THINK_OPEN, THINK_CLOSE)

_TAG_OR_FENCE = re.compile(f"{THINK_OPEN}|{THINK_CLOSE}|```")
_QUOTE_BEFORE = re.compile(r"[`'\"“‘(\[]\Z")
_WORD_BEFORE = re.compile(r"[\w,] \Z")
_SENTENCE_GOES_ON = re.compile(r"[`'\"”’)\]},;:!?]|\.(?!\d)| [a-z]|</answer>")


def split_reasoning(text: str, prefilled: bool) -> tuple[str, str | None]:
    """Returns a reply's reasoning and what follows it, which is None if the reasoning never closes.

    Reasoning opens where the prompt left `<think>` open (`prefilled`) or the reply starts with it, and ends at the
    first `</think>`. Anywhere else, either tag is text that the reply mentions.
    """
    if not prefilled and not text.lstrip().startswith(THINK_OPEN):
        return "", text
    reasoning, closed, after = text.lstrip().removeprefix(THINK_OPEN).partition(THINK_CLOSE)
    return reasoning.strip(), after if closed else None


def join_reasoning(reasoning: str, content: str) -> str:
    """Writes a reply with its reasoning in think tags, spaced as Qwen spaces them."""
    return f"{THINK_OPEN}\n{reasoning}\n{THINK_CLOSE}\n\n{content}"


def opens_reasoning(rendered_prompt: str) -> bool:
    """Says whether the reply to a prompt starts inside `<think>`. A tag that is only mentioned does not count."""
    last_turn = rendered_prompt.rpartition("<|im_start|>")[2]
    if last_turn.startswith("assistant\n"):
        return split_reasoning(last_turn.removeprefix("assistant\n"), prefilled=False)[1] is None
    prompt = rendered_prompt.rstrip()
    return prompt.endswith(THINK_OPEN) and not _is_mentioned(prompt, len(prompt) - len(THINK_OPEN), len(prompt))


def outside_reasoning(text: str, prefilled: bool) -> list[str]:
    """Returns the parts of a reply that are not reasoning. There are none if its last reasoning is never closed.

    This is stricter than `split_reasoning`, for grading: a model may reason again later in its reply, and an answer in
    there is not final either.
    """
    reply = split_reasoning(text, prefilled)[1]
    if reply is None:
        return []
    parts: list[str] = []
    start = 0
    inside = False
    in_code = False
    opener_mentioned = False
    for tag in _TAG_OR_FENCE.finditer(reply):
        if inside:
            inside = tag[0] != THINK_CLOSE
            start = tag.end()
        elif tag[0] == "```":
            in_code = not in_code
        elif in_code or _is_mentioned(reply, *tag.span()) or (opener_mentioned and tag[0] == THINK_CLOSE):
            opener_mentioned = tag[0] == THINK_OPEN
        elif tag[0] == THINK_OPEN:
            parts.append(reply[start : tag.start()])
            inside = True
        else:  # It closes reasoning that nothing opened, so all before it was reasoning.
            parts = []
            start = tag.end()
    return [] if inside else [*parts, reply[start:]]


def _is_mentioned(text: str, start: int, end: int) -> bool:
    before = text[max(start - 2, 0) : start]
    return bool(_QUOTE_BEFORE.search(before) or _WORD_BEFORE.search(before) or _SENTENCE_GOES_ON.match(text, end))
