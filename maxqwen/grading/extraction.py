"""Finds the one answer that a text gives. The reference plays no part, so a completion never gets two tries.

Time is linear in the text: each pattern passes over it once, and only bounded pieces are looked at more closely.
"""

import dataclasses
import re

from maxqwen.grading import notation
from maxqwen.grading.values import MAX_ANSWER_CHARS, read_value

_SPECIAL_TOKEN = re.compile(r"<\|[\w-]{1,32}\|>|</s>|<eos>|<end_of_turn>")
_THINK_TAG = re.compile(r"(</?think>)")
_ANSWER_TAG = re.compile(r"</?answer>")
_BRACE = re.compile(r"\\(?:boxed|fbox) {0,4}\{|\\boxed (?P<bare>[^\s${}]{1,64})|\\.|[{}]", re.DOTALL)
_MARKER = re.compile(
    r"(?P<hashes>(?<!#)####(?!#))"
    r"|(?:(?P<final>\bfinal |最终)|(?<![a-z]))(?:answer|答案)[*_} ]{0,4}"
    r"(?:(?P<verb>(?:is|would be|will be|should be)\b|是|为)(?:[*_} ]{0,4}[:：])?|[:：=]|(?(final)(?=\n)|(?!)))",
    re.IGNORECASE,
)
_MID_SENTENCE = re.compile(r"\b(?:our|my|your|this|that|the) \Z", re.IGNORECASE)  # "Check the answer: 4 + 5 = 9."
_HEADING = re.compile(r"\d+(?:\.\d+)*(?:[.):]\s+\S|\s+[A-Z][a-z]+|(?:st|nd|rd|th) \w)|\(?[A-Za-z]\)?$")
_NUMBERED_LIST = re.compile(r"\d+[.)] [^\n]+\n\s*\d+[.)] ")
_PLACEHOLDER = re.compile(r"\W*(?:and|(?:(?:your|the|final) )*(?:answer|number|result)(?: goes)?(?: here)?)\W*", re.I)
_SENTENCE_END = re.compile(r"\n|。|!(?=\s)|(?<!\b(?:sq|Mr|Ms|Dr))(?<!\bMrs)(?<!approx)\.[*_]*(?=\s)")
_DISPLAY_MATH = re.compile(r"\$\$.*?\$\$|\\\[.*?\\\]", re.DOTALL)
_LEAD_IN = re.compile(r"(?:[\s:#>]|[*_}]+(?=[\s:])|-\s)*")
_MAX_GOLD_WORDS = 6


@dataclasses.dataclass(frozen=True)
class _Marked:
    start: int
    end: int
    kind: str  # box, hashes, label ("Answer:") or verb ("the answer is").
    content: str = ""


def opens_reasoning(rendered_prompt: str) -> bool:
    """Whether the completion starts inside `<think>`. Tags that an earlier turn mentions do not count."""
    _, turn_mark, last_turn = rendered_prompt.rpartition("<|im_start|>")
    if turn_mark:
        return last_turn.rfind("<think>") > last_turn.rfind("</think>")
    return rendered_prompt.rstrip().endswith("<think>")


def final_answer(completion: str, *, reasoning_prefilled: bool) -> tuple[str | None, bool]:
    """The last answer outside the reasoning, and whether it is in tags that follow all reasoning."""
    parts = _outside_reasoning(_SPECIAL_TOKEN.sub("\n", completion), reasoning_prefilled)
    for index, part in enumerate(reversed(parts)):
        tagged, rest = _last_tag(part)
        firm, doubtful = _last_marked(rest)
        if firm is None and tagged is not None:
            return _last_marked(tagged)[0] or tagged, index == 0
        if firm or doubtful:
            return firm or doubtful, False
    return None, False


def gold_answer(text: str) -> str | None:
    """The reference answer in a GSM8K solution (`#### 18`), a boxed solution or a bare value; None if there is none."""
    text = text.strip()
    _, hashes, ending = text.rpartition("####")
    if hashes and "\n" not in ending.strip():
        text = ending.strip()
    text = _last_tag(text)[0] or text
    if boxes := [box for box in _boxes(text) if _has_content(box.content)]:
        text = boxes[-1].content
    elif stated := _last_marked(text)[0]:
        text = stated
    elif len(text) > MAX_ANSWER_CHARS or len(notation.words(text)) > _MAX_GOLD_WORDS or _is_working(text):
        return None
    return text.strip() if _has_content(text) else None


def _is_working(text: str) -> bool:
    return "<<" in text or r"\boxed" in text or ("\n" in text and bool(notation.words(text)))


def _outside_reasoning(text: str, inside: bool) -> list[str]:
    """The stretches that are not reasoning. There are none if the last `<think>` is never closed."""
    first, *rest = _THINK_TAG.split(text)
    parts = [] if inside else [first]
    for tag, following in zip(rest[::2], rest[1::2], strict=True):
        if tag == "</think>":
            if not inside:  # It closes reasoning that nothing opened, so all before it was reasoning.
                parts.clear()
            parts.append(following)
        inside = tag == "<think>"
    return [] if inside else parts


def _has_content(text: str) -> bool:
    """False for the empty tags and placeholders with which models repeat their instructions."""
    plain = notation.unwrap(text[:MAX_ANSWER_CHARS])
    return any(character.isalnum() or character == "∅" for character in plain) and not _PLACEHOLDER.fullmatch(plain)


def _last_tag(text: str) -> tuple[str | None, str]:
    """The content of the last closed, non-empty answer tag, and the text after it."""
    content, end, opened = None, 0, None
    for tag in _ANSWER_TAG.finditer(text):
        if tag[0] == "</answer>" and opened is not None:
            inside = text[opened : tag.start()].strip()
            if _has_content(inside):
                content, end = inside, tag.end()
        opened = tag.end() if tag[0] == "<answer>" else None
    return content, text[end:]


def _boxes(text: str) -> list[_Marked]:
    """The closed boxes that are not inside another, in order."""
    spans: list[tuple[int, int, int, int]] = []
    stack: list[re.Match[str]] = []
    for token in _BRACE.finditer(text):
        if token["bare"]:
            spans.append((token.start(), token.end(), *token.span("bare")))
        elif token[0] == "}":
            opening = stack.pop() if stack else None
            if opening is not None and opening[0] != "{":
                while spans and spans[-1][0] > opening.start():
                    spans.pop()
                spans.append((opening.start(), token.end(), opening.end(), token.start()))
        elif token[0].endswith("{") and token[0] != "\\{":
            stack.append(token)
    return [_Marked(start, end, "box", text[first:last].strip()) for start, end, first, last in spans]


def _marks(text: str) -> list[_Marked]:
    marks = _boxes(text)
    for match in _MARKER.finditer(text):
        kind = "hashes" if match["hashes"] else "verb" if match["verb"] else "label"
        if (
            kind != "label"
            or match["final"]
            or not _MID_SENTENCE.search(text, max(match.start() - 9, 0), match.start())
        ):
            marks.append(_Marked(match.start(), match.end(), kind))
    outermost: list[_Marked] = []
    for mark in sorted(marks, key=lambda mark: mark.start):
        if not outermost or mark.start >= outermost[-1].end:
            outermost.append(mark)
    return outermost


def _last_marked(text: str) -> tuple[str | None, str | None]:
    """The last firm answer; and failing that the last doubtful one, such as "The answer is yes" or "#### Summary"."""
    doubtful = None
    limit = len(text)
    for mark in reversed(_marks(text)):
        following, limit = text[mark.end : min(limit, mark.end + MAX_ANSWER_CHARS + 1)], mark.start
        if mark.kind == "box":
            answer, firm = mark.content, True
        elif mark.kind == "hashes":
            answer, firm = _after_hashes(following)
        else:
            answer, firm = _statement(following, labelled=mark.kind == "label")
        if _has_content(answer):
            if firm:
                return answer, None
            doubtful = doubtful or answer
    return None, doubtful


def _after_hashes(following: str) -> tuple[str, bool]:
    """`####` is GSM8K's marker, and also a Markdown heading."""
    line, _, rest = following.strip().partition("\n")
    plain = notation.unwrap(line)
    if _HEADING.match(plain) and (rest or read_value(line).number is None):
        return "", False
    if notation.starts_with_value(plain):
        return line.strip(), True
    return "" if rest or re.search(r"\d", line) else line.strip(), False


def _statement(following: str, *, labelled: bool) -> tuple[str, bool]:
    lead_in = _LEAD_IN.match(following)
    following = following[lead_in.end() if lead_in else 0 :].partition("<answer>")[0]
    if _NUMBERED_LIST.match(following):
        return "", False
    display = _DISPLAY_MATH.match(following)
    sentence = (display[0] if display else _SENTENCE_END.split(following + " ", maxsplit=1)[0]).strip()
    plain = notation.unwrap(sentence)
    # After "Answer:" a whole sentence may give the value; after "the answer is" it is more often a remark.
    is_claim = labelled or plain.startswith("that ")
    firm = notation.starts_with_value(plain) or (is_claim and read_value(sentence).number is not None)
    return sentence, firm
