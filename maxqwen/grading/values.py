"""Sorts an answer into what can be compared: an exact number, an expression, or only its spelling."""

import dataclasses
import itertools
import re
from fractions import Fraction

from maxqwen.grading import notation
from maxqwen.grading.numbers import is_unit, read_number

MAX_ANSWER_CHARS = 1000

_BOLD = re.compile(r"\*\*([^*]+)\*\*")
_FORMULA = re.compile(r"\$([^$]*[^$\s\\])\$(?!\d)|\\\((.+?)\\\)")
_CHOICE = re.compile(r"\(([A-Ja-j])\)|([A-J])\)?")
_BASE = re.compile(r"([0-9A-F]+)_\{?(\d+)\}?")
_VARIABLE = re.compile(r"\\?[A-Za-z]+(?:_\{?\w+\}?)? ?")
# Any of these makes a text several values, or a range of them, and so never equal to one number.
_SEVERAL = re.compile(r"[<>;]|,(?!\d{3}(?!\d))|\\(?:[lgn]eq?|pm|mp|in|cup|[lg]t)(?![a-z])|\\\\|! ?=|\b(?:or|and)\b")
_DEGREES = re.compile(r"\^ ?(?:\\circ|\{ ?\\circ ?\})")
_CONSTANT = re.compile(r"\\(?:text|mathrm) ?\{([dei])\}")
_CONJUNCTION = re.compile(r",? ?(?:\\text ?\{ ?(?:and|or) ?\}|\b(?:and|or)\b) ?")
_UNIT = re.compile(r"(?<=\S)(?: ?\\(?:text|mbox|mathrm)| (?=[a-z]{3,}(?: |$)|[ckm]m\b)).*")
_ADJACENT_NUMBERS = re.compile(r"(?<![\^_\w])(?<!frac )[\d.]+ [\d.]")


@dataclasses.dataclass(frozen=True)
class Value:
    spelling: str  # Equal for answers that differ only in dress.
    number: Fraction | None = None
    percent: bool = False
    digits_in_base: str | None = None  # "52" for 52_8.
    latex: str | None = None  # For the symbolic check. None for prose, whose letters would be read as a product.
    single: str | None = None  # The same, where the answer is one value: the right side of `x = 2^5`.


def read_value(text: str, *, is_gold: bool = False) -> Value:
    if len(text) > MAX_ANSWER_CHARS:
        return Value(text)
    plain, latex = notation.unwrap(text), notation.tidy(text)
    spelling = _spelling(plain)
    if base := _BASE.fullmatch(spelling):
        return Value(f"{base[1]}_{base[2]}", digits_in_base=base[1])
    result = _result(plain, is_gold)
    reading = read_number(result, lenient=not is_gold) if result else None
    if reading is None and not is_gold:
        reading = _bold_number(text)
    if reading is not None:
        number, percent = reading
        exact = rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
        return Value(spelling, number, percent, latex=exact, single=exact)
    if not is_gold and (inner := _set_apart(text)):
        return read_value(inner)
    return Value(spelling, latex=_expression(latex), single=_single(latex))


def _spelling(plain: str) -> str:
    if choice := _CHOICE.fullmatch(plain):
        return (choice[1] or choice[2]).upper()
    if notation.words(plain) and re.fullmatch(r"(?:[^\W\d]|[ '\-])+", plain):
        return plain.casefold()
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"(?<=\d), (?=\d)", ",\0", plain))


def _result(text: str, is_gold: bool = False) -> str | None:
    """What a calculation such as `4 * 9 = 36` arrives at. A reference is reduced only when it reads `x = 36`."""
    working, equals, result = text.rpartition("=")
    if equals and (_SEVERAL.search(working + equals) or (is_gold and not _VARIABLE.fullmatch(working))):
        return None
    exact, approximately, rounded = (part.strip() for part in result.partition(r"\approx"))
    if not approximately:
        return exact
    # "17.6 ≈ 18 buses" answers 18, while "1/3 ≈ 0.33" only illustrates a third.
    return exact if re.search(r"\d|\\pi", exact) and re.match(r"-?\d*\.\d", rounded) else rounded


def _bold_number(text: str) -> tuple[Fraction, bool] | None:
    """In "She sells 9 eggs for **$18**", the emphasis says which number is the answer."""
    bold = [part for part in _BOLD.findall(text) if re.search(r"\d", part)]
    if len(bold) != 1:
        return None
    # The other numbers are taken out, so that the sentence still has to pass as one that states a value.
    before, _, after = text.partition(f"**{bold[0]}**")
    if not notation.words(before) or re.search(r"\bor\b", text):
        return None
    before, after = (re.sub(r"\d[\d,.]*%?", "some", notation.unwrap(part)) for part in (before, after))
    return read_number(f"{before} {notation.unwrap(bold[0])} {after}".strip(), lenient=True)


def _set_apart(text: str) -> str | None:
    """The value that prose sets apart: a sentence's only formula, or a bare number on the line below the working."""
    working, _, last_line = text.strip().rpartition("\n")
    if notation.words(working) and working.rstrip().endswith((".", ":")) and re.fullmatch(r"\W?[\d,.]+", last_line):
        return last_line
    formula = _FORMULA.search(text)
    if formula is None:
        return None
    sentence = f"{text[: formula.start()]}1{text[formula.end() :]}"
    stands_alone = notation.words(sentence) and read_number(notation.unwrap(sentence), lenient=True) == (1, False)
    return formula[1] or formula[2] if stands_alone else None


def _expression(latex: str) -> str | None:
    """The mathematics without its units, or None if prose remains."""
    latex = _DEGREES.sub("", notation.without_filler(latex).partition(r"\approx")[0]).strip()
    latex = _CONJUNCTION.sub(", ", _CONSTANT.sub(r" \1 ", latex))
    unit = _UNIT.search(latex)
    if unit and is_unit(notation.unwrap(unit[0])):
        latex = latex[: unit.start()]
    if not latex or r"\text" in latex or notation.words(latex) or _ADJACENT_NUMBERS.search(latex):
        return None
    # The parser stops at a brace that closes nothing, and would read "18} + {3" as 18.
    depths = list(itertools.accumulate({"{": 1, "}": -1}.get(token, 0) for token in re.findall(r"\\.|.", latex)))
    return latex if min(depths) >= 0 == depths[-1] else None


def _single(latex: str) -> str | None:
    result = _result(latex)
    return _expression(result) if result and not _SEVERAL.search(result) else None
