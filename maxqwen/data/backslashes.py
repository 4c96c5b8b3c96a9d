r"""Finds LaTeX whose backslashes were not doubled in JSON, so that `\frac` was read as a form feed and "rac"."""

import json
import re

from maxqwen.data.messages import Message
from maxqwen.data.tally import Tally, Unusable

# None of these is valid text or code. Published sets such as AIME25 have them, and cannot be mended by their users.
_CERTAIN = re.compile(
    r"\x08(?:oxed|eta|egin|inom|ar(?=\{)|mod|matrix|ig+[lr]|ullet|oldsymbol)(?![a-z])"
    r"|\x0c(?:rac(?= ?[{\d\\])|box(?=\{)|orall(?![a-z]))"
    r"|(?<=[^\n\t])\triangle(?![a-z])"
)
# A line may well start with "e" or "mid", so \ne and \nmid need an operand on each side.
_BETWEEN_OPERANDS = r"(?<=[\w)} ])\n(?:e|mid)(?= [\w\\-]|\d)"
# Code and tables hold real tabs and line breaks, so these count only where something else points to LaTeX.
_POSSIBLE = re.compile(
    r"(?:\t(?:imes|heta|anh?|au|op?|ext(?:bf|it|rm)?|frac|ilde)|\n(?:eq|u|abla|otin)|\x08(?:ar|f|ig|ot))(?![a-z])"
    rf"|{_BETWEEN_OPERANDS}"
)
_LIKELY = re.compile(
    r"\r(?:ight(?:arrow)?|ho|angle|floor|ceil)(?![a-z])"
    r"|(?:(?<=[\d)}=$(])|(?<=\S ))(?:\t(?:imes|heta|ext(?=\{)|frac)(?![a-z])|\neq(?= [\w\\-]|\d))"
)
_LINE_BREAK = rf"\n(?=eq|u\b|abla|otin)|{_BETWEEN_OPERANDS}"
_MATHS = re.compile(rf"(?<![\\$])\$(?:[^$\n]|{_LINE_BREAK}){{1,200}}\$(?!\w)|\\\(.{{1,200}}?\\\)|\\\[.{{1,200}}?\\\]")
_CONTROL = re.compile(rf"[\x08\x0c\r\t]|{_LINE_BREAK}")


def checked_text(text: str, tally: Tally, *, is_value: bool = False) -> str:
    """Restores what cannot be text. A tab or line break may be meant, so a doubt about one makes the row unusable."""
    if not _CONTROL.search(text):
        return text
    certain = _CERTAIN.findall(text)
    stretches = [text] if certain or (is_value and "\n" not in text) else _MATHS.findall(text)
    if doubtful := _LIKELY.findall(text) + [each for stretch in stretches for each in _POSSIBLE.findall(stretch)]:
        commands = [_as_typed(each) for each in dict.fromkeys(doubtful + certain)]
        raise Unusable(
            "single backslashes",
            f"single backslashes in {', '.join(commands[:12])} were read as control characters. "
            f"In JSON, write each backslash twice: \\{commands[0]}",
        )
    tally.restored.update(dict.fromkeys(map(_as_typed, certain)))
    return _CERTAIN.sub(lambda eaten: _as_typed(eaten[0]), text)


def check_messages(messages: list[Message], tally: Tally) -> None:
    """Applies `checked_text` to the messages in place. A tool's result is exempt, since it may hold anything."""
    for message in messages:
        for key in ("content", "reasoning_content"):
            if message["role"] != "tool" and isinstance(message.get(key), str):
                message[key] = checked_text(message[key], tally)


def _as_typed(eaten: str) -> str:
    return json.dumps(eaten).strip('"')
