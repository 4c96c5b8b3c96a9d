"""Finds the reference answer in a row, as the text that the grader compares a reply with."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from maxqwen.chat.reasoning import split_reasoning
from maxqwen.data.answers.extraction import gold_answer
from maxqwen.data.backslashes import checked_text
from maxqwen.data.cells import SPREADSHEET_ERROR, Cells, fold, is_empty, nested, scalar_text, whole_as_whole
from maxqwen.data.choices import LETTERS, Choices
from maxqwen.data.tally import Tally, Unusable, no_answer
from maxqwen.errors import UserError

# Each of these lists answers of which any one is right.
ALTERNATIVES = (
    *("answers.text", "answers", "golden_answers", "possible_answers", "answer.aliases"),
    "reward_model.ground_truth.target",
)
# These name the right one of a row's choices.
KEYS = ("answer_key", "answer_index", "answer_idx", "correct_option", "correct", "cop")
_MISSING = re.compile(rf"nan|null|n/a|{SPREADSHEET_ERROR.pattern}", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?\d+(?:\.\d{3})*,(?:\d{1,2}|\d{4,})|-?0,\d+|-?\d{1,3}(?:\.\d{3})+,\d+")
_GROUPED_OR_DECIMAL = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}|-?\d{1,3}(?:\.\d{3}){2,}")
_ACCOUNTING_NEGATIVE = re.compile(r"\([$€£]?\d+(?:\.\d+)?\)|\d[\d,.]*-")
_ROUNDED = re.compile(r"-?\d\.\d{4,5}E\+(?:1[1-9]|[2-9]\d)")  # How Excel saves 12 digits or more.
_DATE = re.compile(r"\d{1,2}-(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)")
_BOX = re.compile(r"\\(?:boxed|fbox) {0,4}\{")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}")
_SENTENCE_END = re.compile(r"[.!?]\$*\s|\n\n")
_LINK = re.compile(r"\b(?:and|or)\b|[,;]|\\q?quad")
_CONCLUSION = re.compile(r"\b(?:answers?|final(?:ly)?|total|altogether|sum|product|actually|instead)\b", re.IGNORECASE)
_INFERENCE = re.compile(r"\b(?:so|then|thus|hence|therefore|gives?|giving)\b", re.IGNORECASE)
_ANOTHER = re.compile(r"\b(?:other|another|also|second|case)\b", re.IGNORECASE)


def is_missing(cell: Any) -> bool:
    """Whether the cell is empty, or holds a word for that such as `n/a`."""
    values = cell if isinstance(cell, list) else [cell]
    return all(is_empty(each) or (isinstance(each, str) and _MISSING.fullmatch(each.strip())) for each in values)


def listed(cell: Any) -> Any:
    """The list that a text spells out, if its items are in quotes: `[1, 2]` is an interval."""
    return nested(cell) if isinstance(cell, str) and re.match(r"""\s*\[\s*["'\]]""", cell) else cell


def answer_columns(cells: Cells, names: Sequence[str]) -> list[str]:
    """Those of `names` that the row has and that can hold an answer, which an object cannot."""
    return [column for column in cells.present(names) if not isinstance(cells[column], dict)]


def references(cell: Any, column: str, tally: Tally) -> list[str]:
    """The answers of which a reply must give one. Where it needs several values, they are one text, with commas."""
    cell = listed(cell)
    values = [each for each in cell if not is_missing(each)] if isinstance(cell, list) else [cell]
    texts = [checked_text(scalar_text(each, column), tally, is_value=True) for each in values]
    if isinstance(cell, list) and fold(column) in map(fold, ALTERNATIVES):
        return list(dict.fromkeys(text.strip() for text in texts))
    golds = list(dict.fromkeys(_gold(text.replace("\r\n", "\n").strip(), column) for text in texts))
    if len(golds) > 1 and any(map(_WORD.search, golds)):
        raise Unusable(
            "several answers",
            f"{column!r} lists {len(golds)} texts, of which a reply may need all or any one. "
            "For all, write them as one text with commas; for any, call the column 'answers'",
        )
    return [", ".join(golds)]


def chosen(cell: Any, column: str, choices: Choices, tally: Tally) -> str:
    """The letters of the right choices, or their texts if the model sees no letters."""
    values = cell if isinstance(cell, str) and cell.strip() in choices.texts else nested(cell)
    positions = []
    for value in values if isinstance(values, list) else [values]:
        if (position := tally.key.position(choices, value)) is not None:
            positions.append(position)
            continue
        [gold] = references(value, column, tally)
        letters = re.sub(r"[\s,]", "", gold)
        for part in letters if set(letters) <= set(LETTERS[: len(choices.texts)]) else [gold]:
            if (position := tally.key.position(choices, part)) is not None:
                positions.append(position)
            elif not choices.are_shown:
                return gold
            else:
                raise no_answer(f"{column!r} is {gold[:40]!r}, which is none of the {len(choices.texts)} choices")
    return choices.reference(positions)


def check_spreadsheet_habits(written: str, delimiter: str) -> None:
    """Refuses the answers that a spreadsheet may have written to mean something else."""
    # Spreadsheets that separate cells with semicolons are those that write 3.5 as "3,5".
    if _DECIMAL_COMMA.fullmatch(written) or (delimiter == ";" and _GROUPED_OR_DECIMAL.fullmatch(written)):
        doubt = "depends on the locale. Write decimals with a point, no thousands separator, and lists as `3, 5`"
    elif _ACCOUNTING_NEGATIVE.fullmatch(written):
        doubt = "may be a negative number. Write its minus sign in front"
    elif _ROUNDED.fullmatch(written):
        doubt = "may be a long number that a spreadsheet rounded. Format the column as text"
    elif _DATE.fullmatch(written):
        doubt = "may be a fraction that a spreadsheet turned into a date. Format the column as text"
    else:
        return
    raise UserError(f"the answer {written!r} {doubt}; or keep it as it is with \\boxed{{{written}}}")


def _gold(text: str, column: str) -> str:
    text = split_reasoning(text, False)[1] or text
    gold = gold_answer(text)
    if gold is None:
        raise no_answer(
            f"{column!r} is not a short value, and has no `#### value` or \\boxed{{value}}. It ends in {text[-40:]!r}"
        )
    boxes = _boxes(text)
    if len({value for _, value in boxes}) > 1 and boxes[-1][1] == gold and "####" not in text[text.rfind(gold) - 9 :]:
        gold = ", ".join(_final_values(boxes, column))
    return whole_as_whole(gold)


def _boxes(text: str) -> list[tuple[str, str]]:
    """Each box's value, after the text that leads up to it."""
    boxes = []
    end = 0
    starts = [match.start() for match in _BOX.finditer(text)]
    for start, stop in zip(starts, [*starts[1:], len(text)], strict=False):
        if (value := gold_answer(text[start:stop])) and value in text[start:stop]:
            boxes.append((text[end:start], value))
            end = text.index(value, text.index("{", start)) + len(value)
    return boxes


def _final_values(boxes: list[tuple[str, str]], column: str) -> list[str]:
    """Boxes side by side are all needed. Earlier ones are too, unless a conclusion is drawn from them."""
    values = [boxes[-1][1]]
    for (_, earlier), (lead, _) in reversed(list(itertools.pairwise(boxes))):
        sentence = _SENTENCE_END.split(lead)[-1]
        is_beside = sentence == lead and _LINK.search(lead) and not _INFERENCE.search(lead)
        if _CONCLUSION.search(sentence):
            break
        if not (is_beside or _ANOTHER.search(lead) or earlier in values):
            raise Unusable(
                "several answers",
                f"{column!r} boxes both {earlier[:40]} and {values[0][:40]}, and a reply may need both or only the "
                "last. Put all that it needs in one box, or end the solution with `#### value`",
            )
        values.insert(0, earlier)
    return list(dict.fromkeys(values))
