"""Sorts an answer into what can be compared: an exact number, an expression, or only its spelling."""

import dataclasses
import itertools
import re
from fractions import Fraction

from maxqwen.data.answers import notation
from maxqwen.data.answers.numbers import Reading, is_unit, read_number
from maxqwen.data.answers.units import Unit, read_unit

MAX_ANSWER_CHARS = 1000

_BOLD = re.compile(r"\*\*([^*]+)\*\*")
_FORMULA = re.compile(r"\$([^$]*[^$\s\\])\$(?!\d)|\\\((.+?)\\\)")
_CHOICE = re.compile(r"\(([A-Ja-j])\)|([A-J])\)?")
_BASE = re.compile(r"([0-9A-F]+)_\{?(\d+)\}?")
_VARIABLE = re.compile(r"\\?[A-Za-z]+(?:_\{?\w+\}?)? ?")
_LETTER = r"(?:(?<![\\A-Za-z])[A-Za-z](?![A-Za-z])|\\(?:alpha|beta|gamma|theta|phi|lambda|omega))"
_NAME = re.compile(rf"({_LETTER}(?:_\{{?\w+\}}?)?) ?=")
_FUNCTION_VALUE = re.compile(r"[A-Za-z]'* ?\([^()]*\) ?")
# Any of these makes a text several values, or a range of them, and so never equal to one number.
_SEVERAL = re.compile(r"[<>;]|,(?!\d{3}(?!\d))|\\(?:[lgn]eq?|pm|mp|in|cup|[lg]t)(?![a-z])|\\\\|! ?=|\b(?:or|and)\b")
_DEGREES = re.compile(r"\^ ?(?:\\circ|\{ ?\\circ ?\})")
_CONSTANT = re.compile(r"\\(?:text|mathrm) ?\{([dei])\}")
_CONJUNCTION = re.compile(r",? ?(?:\\text ?\{ ?(?:and|or) ?\}|\b(?:and|or)\b) ?")
_UNIT = re.compile(r"(?<=\S)(?: ?\\(?:text|mbox|mathrm)| (?=[a-z]{3,}(?: |$)|[ckm]m\b)).*")
_PROSE = re.compile(r"(?:[AI]|[A-Z]\.) [a-z]")  # "A cat" and "E. coli" are no variable with a unit.
_ADJACENT_NUMBERS = re.compile(r"(?<![\^_\w])(?<!frac )[\d.]+ [\d.]")


@dataclasses.dataclass(frozen=True)
class Value:
    """An answer in each form in which it can be compared."""

    spelling: str  # Equal for answers that differ only in dress.
    number: Fraction | None = None
    percent: bool = False
    digits_in_base: str | None = None  # "52" for 52_8.
    latex: str | None = None  # For the symbolic check. None for prose, whose letters would be read as a product.
    single: str | None = None  # The same, where the answer is one value: the right side of `x = 2^5`.
    unit: Unit = ()
    equation: str | None = None  # The whole of it, where it is one equation with a variable.
    name: str | None = None  # The x of `x = 2^5`.


def read_value(text: str, *, is_gold: bool = False) -> Value:
    """Reads an answer as a value. A reference is read strictly, while a model's may be a sentence or a calculation."""
    if len(text) > MAX_ANSWER_CHARS:
        return Value(text)
    plain = notation.unwrap(text)
    latex = notation.tidy(text)
    spelling = _spelling(plain)
    if base := _BASE.fullmatch(spelling):
        return Value(f"{base[1]}_{base[2]}", digits_in_base=base[1])
    result = _result(plain, is_gold)
    reading = read_number(result, lenient=not is_gold) if result else None
    written = text.rpartition("=")[2]
    if reading is None and not is_gold and (reading := _bold_number(text)):
        written = re.sub(r"^.*?(?=\W?\*\*[^*]*\d)", "", text, count=1, flags=re.DOTALL)
    named = _NAME.match(latex)
    value = Value(spelling, equation=_equation(latex), name=named[1] if named else None)
    if reading is not None:
        exact = rf"\frac{{{reading.number.numerator}}}{{{reading.number.denominator}}}"
        value = dataclasses.replace(value, number=reading.number, percent=reading.percent)
        return dataclasses.replace(value, latex=exact, single=exact, unit=read_unit(reading.after, written))
    if not is_gold and (inner := _set_apart(text)):
        return read_value(inner)
    unit = read_unit(notation.unwrap(_split_unit(latex)[1]))
    return dataclasses.replace(value, latex=_expression(latex), single=_single(latex), unit=unit)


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


def _bold_number(text: str) -> Reading | None:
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
    reading = read_number(notation.unwrap(sentence), lenient=True)
    if not notation.words(sentence) or reading is None or reading.number != 1 or reading.percent:
        return None
    return (formula[1] or formula[2]) + (rf"\text{{{reading.after}}}" if read_unit(reading.after) else "")


def _split_unit(latex: str) -> tuple[str, str]:
    """The mathematics, and the unit after it."""
    latex = notation.without_filler(latex).partition(r"\approx")[0]
    degrees = r"\degree" if _DEGREES.search(latex.rstrip()[-9:]) else ""
    latex = _CONJUNCTION.sub(", ", _CONSTANT.sub(r" \1 ", _DEGREES.sub("", latex).strip()))
    unit = _UNIT.search(latex)
    if unit is None or _PROSE.match(latex) or not is_unit(notation.unwrap(unit[0])):
        return latex, degrees
    return latex[: unit.start()], unit[0]


def _expression(latex: str) -> str | None:
    """The mathematics without its units, or None if prose remains."""
    latex = _split_unit(latex)[0]
    if not latex or r"\text" in latex or notation.words(latex) or _ADJACENT_NUMBERS.search(latex):
        return None
    # The parser stops at a brace that closes nothing, and would read "18} + {3" as 18.
    depths = list(itertools.accumulate({"{": 1, "}": -1}.get(token, 0) for token in re.findall(r"\\.|.", latex)))
    return latex if min(depths) >= 0 == depths[-1] else None


def _equation(latex: str) -> str | None:
    """None for a calculation such as `9 * 2 = 18` or `f(3) = 18`, which stands for its result."""
    left, _, right = latex.partition("=")
    if not right or "=" in right or _SEVERAL.search(latex) or _FUNCTION_VALUE.fullmatch(left):
        return None
    equation = _expression(latex)
    return equation if equation and re.search(r"(?<![\\A-Za-z])[A-Za-z]", equation) else None


def _single(latex: str) -> str | None:
    result = _result(latex)
    return _expression(result) if result and not _SEVERAL.search(result) else None
