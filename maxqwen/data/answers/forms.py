"""Answers that are more than one value: a clock time, a choice with its text, and a list."""

import re
from typing import NamedTuple

from maxqwen.data.answers import notation
from maxqwen.data.answers.numbers import read_number
from maxqwen.data.answers.values import MAX_ANSWER_CHARS

_CLOCK = re.compile(
    r"(?<![\d:.])(?P<hour>[01]?\d|2[0-4])(?:(?::|\.(?=\d\d ?[ap]\.?m))(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?)?"
    r"(?P<oclock> o'clock)?(?: ?(?P<half>[ap])\.? ?m\b\.?| in the (?P<part>morning|afternoon|evening))?(?![\d:])"
    r"|(?:\b12(?::00)? )?\b(?P<word>noon|midnight)\b",
    re.IGNORECASE,
)
_HALF_DAY = 12 * 3600
_CHOICE = re.compile(
    r"(?i:(?:the )?(?:correct )?(?:option|choice)(?: is)?:? )?"
    r"(?:[(\[] ?(?P<enclosed>[A-Ja-j]) ?[)\]][.:]?(?: |$|(?=\d))"
    r"|(?P<marked>[A-J]|[a-j](?!:))(?:\) ?|[.:] )"
    r"|(?P<bare>[A-J])(?:$| [-—] (?=[A-Za-z]{3})| (?=\([^()]*\)$)))(?P<text>.*)"
)
_CHOICE_LAST = re.compile(r"(?P<text>.*\w) \((?i:option |choice )?(?P<letter>[A-E])\)")
_NOT_ITS_TEXT = re.compile(
    r"\([A-Ja-j]\)|(?<![\w(])[A-J](?:\)|[.:] )|(?:^|\b(?:or|and) |[,/] ?)(?:option )?[A-J]$"  # another choice
    r"|^(?:[+*/=^<>]|- |\\(?:times|cdot)|is(?: not|n't| wrong| incorrect)|or\b)|\b[Nn]ot$"
)
_SEPARATOR = r"(?:[,;] ?)?(?:\\text ?\{ ?(?:and|or) ?\}|\b(?:and|or)\b)|[,;]"
_LIST_TOKEN = re.compile(rf"(?<![\d.])[1-9]\d{{0,2}}(?:,\d{{3}})+(?!\d)|(?P<separator>{_SEPARATOR})|\\[lr]angle|.")
_DEPTHS = dict.fromkeys(("(", "[", "{", r"\langle"), 1) | dict.fromkeys((")", "]", "}", r"\rangle"), -1)


class Clock(NamedTuple):
    """A time of day, or what is written like one."""

    seconds: int  # since midnight
    is_certain: bool  # It says which half of the day it is in.

    def can_be(self, other: "Clock") -> bool:
        """Whether both can name one time. As with a unit, one of them may leave out its am or pm."""
        if self.is_certain == other.is_certain:
            return self.seconds == other.seconds
        certain, vague = (self, other) if self.is_certain else (other, self)
        return certain.seconds == vague.seconds or (
            3600 <= vague.seconds < _HALF_DAY + 3600 and certain.seconds % _HALF_DAY == vague.seconds % _HALF_DAY
        )


class Choice(NamedTuple):
    """One of a question's lettered answers."""

    letter: str
    text: str  # Empty if the letter stands alone.


def read_clock(plain: str) -> Clock | None:
    """The one time that `plain` gives: `14:30`, `2 pm` or `She leaves at noon`."""
    match = _CLOCK.search(plain)
    if match is None or not any(match.group("minute", "oclock", "half", "part", "word")):
        return None
    sentence = read_number(f"{plain[: match.start()]}1{plain[match.end() :]}", lenient=True)
    if sentence is None or sentence.number != 1:
        return None
    if match["word"]:
        return Clock(_HALF_DAY * (match["word"].lower() == "noon"), True)
    seconds = 3600 * int(match["hour"]) + 60 * int(match["minute"] or 0) + int(match["second"] or 0)
    if half := (match["half"] or match["part"] or "").lower():
        return Clock(seconds % _HALF_DAY + _HALF_DAY * (half not in ("a", "morning")), True)
    return Clock(seconds, False)


def read_choice(plain: str, *, is_gold: bool = False) -> Choice | None:
    """The one choice that `plain` makes: `C`, `(C) 7`, `C. Paris` or `7 (C)`."""
    if is_gold and re.match(r"[A-J]\. [a-z]", plain):  # E. coli
        return None
    if match := _CHOICE.fullmatch(plain):
        choice = Choice((match["enclosed"] or match["marked"] or match["bare"]).upper(), match["text"].strip())
    elif not is_gold and (match := _CHOICE_LAST.fullmatch(plain)):
        choice = Choice(match["letter"], match["text"])
    else:
        return None
    return None if _NOT_ITS_TEXT.search(choice.text) else choice


def list_items(text: str) -> list[str]:
    """The values of `3, -7` or `x = 3 or x = -7`. A tuple, an interval and 1,000 are one each."""
    latex = re.sub(r"^\\text\{([^{}]*)\}$", r"\1", notation.tidy(text))
    items = []
    start = 0
    depth = 0
    for token in _LIST_TOKEN.finditer(latex):
        if token["separator"] and not depth:
            items.append(latex[start : token.start()].strip())
            start = token.end()
        depth += _DEPTHS.get(token[0], 0)
    return [*items, latex[start:].strip()]


def lists_several(text: str) -> bool:
    """Whether a text is several values, which a reply may also give one by one."""
    return len(text) <= MAX_ANSWER_CHARS and (len(list_items(text)) > 1 or r"\pm" in notation.tidy(text))
