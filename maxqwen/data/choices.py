"""The choices of a multiple-choice question, and which of them an answer means."""

import dataclasses
import functools
import re
import string
from typing import Any

from maxqwen.data.cells import Cells, fold, is_empty, nested, scalar_text
from maxqwen.errors import UserError

LETTERS = string.ascii_uppercase
_LISTS = ("choices", "options", "endings", "answer_choices", "answer_options", "question.choices")
_OWN_COLUMN = re.compile(r"(|op|option|choice|answer|ending|sol)([a-z]|\d{1,2})")
_LABELLED = re.compile(r"\s*\(?([A-Za-z])\s?[.):]\s*(.*)", re.DOTALL)
_FROM_ZERO = "a position counted from 0"
_FROM_ONE = "a position counted from 1"


@dataclasses.dataclass(frozen=True)
class Choices:
    """The choices of one question. `labels` are the row's own names for them, if it has any."""

    columns: list[str]
    texts: list[str]
    labels: list[str]
    are_numbers: bool = False
    are_shown: bool = True  # Otherwise the model sees no letters, and must give the right one's text.

    def reference(self, positions: list[int]) -> str:
        """The answer that a reply must give to pick the choices at these positions."""
        return ", ".join(LETTERS[at] if self.are_shown else self.texts[at] for at in positions)

    def lettered(self) -> str:
        """Lists the choices one on a line, from "A. "."""
        return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False))

    def are_lettered_in(self, question: str) -> bool:
        """Whether the question already lists the choices with their letters."""
        pairs = zip(LETTERS, self.texts, strict=False)
        squeezed = "".join(question.split())
        return all(any(letter + mark + "".join(text.split()) in squeezed for mark in ".):") for letter, text in pairs)

    def readings(self, answer: Any) -> dict[str, int]:
        """Each choice that the answer may mean, by the way of reading it, the likeliest first."""
        written = scalar_text(answer, "answer").strip()
        count = len(self.texts)
        letter = written.strip("().").upper()
        text = [each.strip().casefold() for each in self.texts]
        if labelled := _LABELLED.fullmatch(written):
            at = LETTERS.index(labelled[1].upper())
            letter = LETTERS[at] if text[at : at + 1] == [labelled[2].casefold()] else letter
        found = {"a letter": LETTERS.find(letter) if len(letter) == 1 else -1}
        found["its text"] = text.index(written.casefold()) if written.casefold() in text else -1
        if re.fullmatch(r"[0-9]{1,2}", written):
            positions = {_FROM_ZERO: int(written), _FROM_ONE: int(written) - 1}
            if isinstance(answer, str) and self.labels[:1] == ["1"]:
                positions = dict(reversed(positions.items()))
            if isinstance(answer, str) and written in self.labels and len(self.columns) == 1:
                return {"": self.labels.index(written)}
            is_like_the_choices = isinstance(answer, str) or self.are_numbers
            found = found | positions if is_like_the_choices else positions | found
        return {way: at for way, at in found.items() if 0 <= at < count}


class AnswerKey:
    """Learns from all rows how a set names the right choice: 2 may be the second, the third, or the one that says 2."""

    def __init__(self, ruled_out: frozenset[str] = frozenset()) -> None:
        self._avoided = ruled_out
        self._ruled_out: set[str] = set()
        self._chosen: set[str] = set()
        self._doubtful: set[str] = set()

    def position(self, choices: Choices, answer: Any) -> int | None:
        """The position of the choice that the answer means, or None if it means none."""
        readings = choices.readings(answer)
        if not readings or "" in readings:
            return readings.get("")
        way = next((each for each in readings if each not in self._avoided), next(iter(readings)))
        self._chosen.add(way)
        self._ruled_out |= {"a letter", "its text", _FROM_ZERO, _FROM_ONE} - readings.keys()
        if len(set(readings.values())) > 1:
            self._doubtful.add(way)
        return readings[way]

    def corrected(self) -> "AnswerKey | None":
        """The key to read the set again with, if later rows showed that earlier ones were misread."""
        return AnswerKey(frozenset(self._ruled_out)) if self._doubtful & self._ruled_out else None

    def described(self, spec: str) -> str:
        """Says how the answers that allow several readings were read. It is empty if there were none."""
        if {_FROM_ZERO, _FROM_ONE} <= self._chosen:
            raise UserError(f"{spec}: some answers count the choices from 0 and others from 1; write them as letters")
        return " or ".join(sorted(self._doubtful))


def find_choices(cells: Cells) -> Choices | None:
    """Finds the row's choices, in one column that lists them or in a column for each."""
    for column in cells.filled(_LISTS):
        if listed := _listed(nested(cells[column])):
            return _choices([column], *listed)
    columns = _own_columns(cells.names)
    while columns and is_empty(cells[columns[-1][1]]):
        columns = columns[:-1]
    if len(columns) < 2:
        return None
    labels, names = map(list, zip(*columns, strict=True))
    return _choices(names, [cells[name] for name in names], labels)


def choices_as_text(cells: Cells) -> list[str]:
    """The columns whose choices are written out as one text."""
    return [column for column in cells.filled(_LISTS) if isinstance(nested(cells[column]), str)]


def _listed(cell: Any) -> tuple[list[Any], list[Any]] | None:
    if isinstance(cell, dict):
        if isinstance(cell.get("text"), list):
            return cell["text"], cell.get("label") or []
        filled = {str(key): value for key, value in cell.items() if not is_empty(value)}
        labels = sorted(filled, key=str.upper)
        return ([filled[key] for key in labels], labels) if all(len(key) == 1 for key in labels) else None
    if not isinstance(cell, list) or not cell:
        return None
    if not all(isinstance(each, dict) for each in cell):
        return cell, []
    texts = [each.get("text", each.get("value", each)) for each in cell]
    return texts, [each.get("label", each.get("key")) for each in cell]


@functools.lru_cache(maxsize=64)
def _own_columns(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """The label and name of columns such as A, B, C or option1, option2."""
    families: dict[str, dict[str, str]] = {}
    for name in names:
        if match := _OWN_COLUMN.fullmatch(fold(name)):
            families.setdefault(match[1], {})[match[2].upper()] = name
    for prefix, family in families.items():
        for labels in (list(LETTERS), list(map(str, range(26))), list(map(str, range(1, 27)))):
            count = next((at for at, label in enumerate(labels) if label not in family), len(labels))
            # Columns a and b are more likely a sum's operands, and answer1 and answer2 are two replies.
            is_bare = not prefix and not family.get("A", "").isupper()
            if count >= (4 if is_bare else 3 if prefix == "answer" else 2):
                return [(label, family[label]) for label in labels[:count]]
    return []


def _choices(columns: list[str], cells: list[Any], labels: list[Any]) -> Choices:
    if len(cells) > len(LETTERS):
        raise UserError(f"{columns[0]!r} has {len(cells)} choices, more than there are letters; set data.prompt")
    texts = [scalar_text(cell, columns[0]).strip() for cell in cells]
    labelled = [match for match in map(_LABELLED.fullmatch, texts) if match]
    if "".join(match[1].upper() for match in labelled) == LETTERS[: len(texts)]:
        texts = [match[2] for match in labelled]
    own = [str(label).upper() for label in labels]
    if own and sorted(own) == list(LETTERS[: len(texts)]):
        texts = [text for _, text in sorted(zip(own, texts, strict=True))]
    elif own and all(len(label) == 1 and label.isalpha() for label in own):
        raise UserError(f"the choices of {columns[0]!r} are labelled {', '.join(own)}; label them from A, with no gap")
    return Choices(columns, texts, own[: len(texts)], not any(isinstance(cell, str) for cell in cells))
