"""Tells reasoning from the rest of a reply, and a think tag that acts from one that a sentence mentions."""

import re

from maxqwen.chat.reply import split_reasoning

_TAG_OR_FENCE = re.compile(r"</?think>|```")
_QUOTE_BEFORE = re.compile(r"[`'\"“‘(\[]\Z")
_WORD_BEFORE = re.compile(r"[\w,] \Z")
_SENTENCE_GOES_ON = re.compile(r"[`'\"”’)\]},;:!?]|\.(?!\d)| [a-z]|</answer>")


def opens_reasoning(rendered_prompt: str) -> bool:
    """Whether the completion starts inside `<think>`. A tag that the prompt only mentions does not count."""
    last_turn = rendered_prompt.rpartition("<|im_start|>")[2]
    if last_turn.startswith("assistant\n"):
        return split_reasoning(last_turn.removeprefix("assistant\n"), prefilled=False)[1] is None
    prompt = rendered_prompt.rstrip()
    return prompt.endswith("<think>") and not _is_mentioned(prompt, len(prompt) - len("<think>"), len(prompt))


def outside_reasoning(text: str, prefilled: bool) -> list[str]:
    """The stretches that are not reasoning. There are none if the last reasoning is never closed.

    After the reasoning that opens a reply, a model may reason again, and an answer in there is no more final.
    """
    reply = split_reasoning(text, prefilled)[1]
    if reply is None:
        return []
    parts: list[str] = []
    start = 0
    inside = in_code = opener_mentioned = False
    for tag in _TAG_OR_FENCE.finditer(reply):
        if inside:
            inside, start = tag[0] != "</think>", tag.end()
        elif tag[0] == "```":
            in_code = not in_code
        elif in_code or _is_mentioned(reply, *tag.span()) or (opener_mentioned and tag[0] == "</think>"):
            opener_mentioned = tag[0] == "<think>"
        elif tag[0] == "<think>":
            parts.append(reply[start : tag.start()])
            inside = True
        else:  # It closes reasoning that nothing opened, so all before it was reasoning.
            parts, start = [], tag.end()
    return [] if inside else [*parts, reply[start:]]


def _is_mentioned(text: str, start: int, end: int) -> bool:
    before = text[max(start - 2, 0) : start]
    return bool(_QUOTE_BEFORE.search(before) or _WORD_BEFORE.search(before) or _SENTENCE_GOES_ON.match(text, end))
