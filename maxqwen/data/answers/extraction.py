"""Finds the one answer that a text gives. The reference's value plays no part, so a completion never gets two tries.

Time is linear in the text: each pattern passes over it once, and only bounded pieces are looked at more closely.
"""

import dataclasses
import re

from maxqwen.chat.reasoning import outside_reasoning
from maxqwen.data.answers import notation
from maxqwen.data.answers.forms import lists_several
from maxqwen.data.answers.values import MAX_ANSWER_CHARS, read_value

_SPECIAL_TOKEN = re.compile(r"<\|[\w-]{1,32}\|>|</s>|<eos>|<end_of_turn>")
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
_JOINS = re.compile(r"(?:[\s$,;*{}]|\\[()\[\],; ]|\\q?quad|\\text|and|or|和|或|[A-Za-z](?:_\{?\d\}?)? ?=){1,24}")
_MAX_GOLD_WORDS = 6


@dataclasses.dataclass(frozen=True)
class _Marked:
    start: int
    end: int
    kind: str  # tag, box, hashes, label ("Answer:") or verb ("the answer is").
    content: str = ""


def final_answer(completion: str, *, reasoning_prefilled: bool, several: bool = False) -> tuple[str | None, bool]:
    """The last answer outside the reasoning, and whether it is in tags that follow all reasoning.

    With `several`, values in boxes or tags of their own are gathered into one list.
    """
    parts = outside_reasoning(_SPECIAL_TOKEN.sub("\n", completion), reasoning_prefilled)
    for index, part in enumerate(reversed(parts)):
        tags = _tags(part)
        rest = part[tags[-1].end :] if tags else part
        firm, doubtful = _last_marked(rest, several)
        if firm is None and tags:
            tagged = _side_by_side(part, tags) if several else tags[-1:]
            return ", ".join(_last_marked(tag.content, several)[0] or tag.content for tag in tagged), index == 0
        if firm or doubtful:
            return firm or doubtful, False
    return None, False


def gold_answer(text: str, *, several: bool = False) -> str | None:
    """The reference answer in a GSM8K solution (`#### 18`), a boxed solution or a bare value; None if there is none.

    With `several`, boxes that end a solution side by side, as two roots do, give a list.
    """
    text = text.strip()
    _, hashes, ending = text.rpartition("####")
    if hashes and "\n" not in ending.strip():
        text = ending.strip()
    if tags := _tags(text):
        text = tags[-1].content
    if boxes := [box for box in _boxes(text) if _has_content(box.content)]:
        text = _listed(_side_by_side(text, boxes)) if several else boxes[-1].content
    elif stated := _last_marked(text)[0]:
        text = stated
    elif len(text) > MAX_ANSWER_CHARS or len(notation.words(text)) > _MAX_GOLD_WORDS or _is_working(text):
        return None
    return text.strip() if _has_content(text) else None


def _is_working(text: str) -> bool:
    return "<<" in text or r"\boxed" in text or ("\n" in text and bool(notation.words(text)))


def _has_content(text: str) -> bool:
    """False for the empty tags and placeholders with which models repeat their instructions."""
    plain = notation.unwrap(text[:MAX_ANSWER_CHARS])
    return any(character.isalnum() or character == "∅" for character in plain) and not _PLACEHOLDER.fullmatch(plain)


def _tags(text: str) -> list[_Marked]:
    """The closed, non-empty answer tags, in order."""
    tags = []
    opened = None
    for tag in _ANSWER_TAG.finditer(text):
        if tag[0] == "</answer>" and opened is not None:
            inside = text[opened.end() : tag.start()].strip()
            if _has_content(inside):
                tags.append(_Marked(opened.start(), tag.end(), "tag", inside))
        opened = tag if tag[0] == "<answer>" else None
    return tags


def _side_by_side(text: str, marks: list[_Marked]) -> list[_Marked]:
    """The last marks that only a comma, "and" or "or" parts."""
    first = len(marks) - 1
    while first and _JOINS.fullmatch(text, marks[first - 1].end, marks[first].start):
        first -= 1
    return marks[first:]


def _gathered(text: str) -> str:
    """The last box if it lists values itself; else the last boxes that stand side by side; else all, one for a case."""
    boxes = [box for box in _boxes(text) if _has_content(box.content)]
    last = _side_by_side(text, boxes)
    is_whole = len(last) > 1 or lists_several(boxes[-1].content)
    return _listed(last if is_whole else boxes)


def _listed(boxes: list[_Marked]) -> str:
    return ", ".join(dict.fromkeys(box.content for box in boxes))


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


def _last_marked(text: str, several: bool = False) -> tuple[str | None, str | None]:
    """The last firm answer; and failing that the last doubtful one, such as "The answer is yes" or "#### Summary"."""
    doubtful = None
    limit = len(text)
    for mark in reversed(_marks(text)):
        following = text[mark.end : min(limit, mark.end + MAX_ANSWER_CHARS + 1)]
        limit = mark.start
        if mark.kind == "box":
            answer = mark.content
            firm = True
        elif mark.kind == "hashes":
            answer, firm = _after_hashes(following)
        else:
            answer, firm = _statement(following, labelled=mark.kind == "label")
        if _has_content(answer):
            if firm:
                return _gathered(text[: mark.end]) if several and mark.kind == "box" else answer, None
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
