"""Decides whether an answer equals the reference. A verdict of None says that the symbolic check gave none."""

import re
import struct
from fractions import Fraction

from maxqwen.data.answers import forms, notation, units
from maxqwen.data.answers.values import MAX_ANSWER_CHARS, Value, read_value
from maxqwen.envs.grading import symbolic

_FLOAT = re.compile(r"(\d+\.\d{4,})(?:[eE][-+]?\d{1,2})?")
_FLOAT_DIGITS = range(15, 18)  # Spreadsheets write 15, and Python up to 17.
_MAX_ITEMS = 12  # Each pair of items may cost a symbolic check.


def equal(answer_text: str, gold_text: str) -> bool | None:
    """Whether the answer equals the reference, as a choice, a list or a single value, whichever the reference is."""
    if max(len(answer_text), len(gold_text)) > MAX_ANSWER_CHARS:
        return answer_text == gold_text
    answer = forms.read_choice(notation.unwrap(answer_text))
    gold = forms.read_choice(notation.unwrap(gold_text), is_gold=True)
    if answer and gold:
        has_texts = answer.text and gold.text
        return answer.letter == gold.letter and (not has_texts or _equal_values(answer.text, gold.text))
    answers = forms.list_items(answer_text)
    golds = forms.list_items(gold_text)
    if 1 < len(golds) == len(answers) <= _MAX_ITEMS:
        return _equal_lists(answers, golds)
    verdict = _equal_values(answer_text, gold_text)
    if not verdict and any(choice and choice.text for choice in (answer, gold)):  # The other may be its text alone.
        by_text = _equal_values(answer.text if answer else answer_text, gold.text if gold else gold_text)
        return verdict if by_text is False else by_text
    return verdict


def _equal_lists(answers: list[str], golds: list[str]) -> bool | None:
    names = {_name(read_value(gold, is_gold=True)) for gold in golds} - {None}
    if len(names) > 1 and not any(read_value(answer).name for answer in answers):  # "1, 2" for "x = 1, y = 2"
        return next((verdict for verdict in map(_equal_values, answers, golds) if not verdict), True)
    left = list(answers)
    for gold in golds:
        verdicts = []
        for answer in left:
            verdicts.append(_equal_values(answer, gold))
            if verdicts[-1]:
                left.remove(answer)
                break
        else:
            return None if None in verdicts else False
    return True


def _name(value: Value) -> str | None:
    """Roots are numbered in any order, so x_1 and x_2 are both x."""
    return value.name and value.name.partition("_")[0]


def _equal_values(answer_text: str, gold_text: str) -> bool | None:
    answer = read_value(answer_text)
    gold = read_value(gold_text, is_gold=True)
    if not units.can_be_same(answer.unit, gold.unit):
        return False
    if answer.spelling == gold.spelling or _same_letters(answer.spelling, gold.spelling):
        return True
    answer_clock, gold_clock = (forms.read_clock(notation.unwrap(text)) for text in (answer_text, gold_text))
    if answer_clock and gold_clock:
        return answer_clock.can_be(gold_clock)
    if answer.equation and gold.equation and not (answer.name and _name(answer) == _name(gold)):
        return symbolic.equivalent(gold.equation, answer.equation)
    tolerance = _float_error(gold.spelling)
    if gold.number is not None and answer.number is not None:
        return _equal_numbers(answer, gold, tolerance)
    if gold.digits_in_base is not None:
        return answer.spelling == gold.digits_in_base
    if gold.latex is None or answer.latex is None:
        return False
    if gold.number is not None:
        return answer.single is not None and symbolic.equivalent(gold.single or gold.latex, answer.single, tolerance)
    return symbolic.equivalent(gold.latex, answer.latex)


def _same_letters(answer: str, gold: str) -> bool:
    """A choice, or a word as short as NY, in another case. In R and r, or aB and Ab, the case is what counts."""
    is_word = re.fullmatch(r"[A-Ja-j]|(?i:(?!(.)\1))[A-Za-z]{2}", gold)
    is_plain = all(text in (text.lower(), text.upper(), text.title()) for text in (answer, gold))
    return bool(is_word) and is_plain and answer.lower() == gold.lower()


def _equal_numbers(answer: Value, gold: Value, tolerance: float) -> bool:
    """A percent sign on one side only is either a unit that the other left out (50), or a hundredth (0.5)."""
    assert answer.number is not None and gold.number is not None
    readings = [(answer.number, gold.number)]
    bare = gold.number if answer.percent else answer.number
    # A count of 5 is not 500%, while a probability of 1 is 100%.
    if answer.percent != gold.percent and (abs(bare) <= 1 or bare.denominator > 1):
        readings.append((answer.number / 100, bare) if answer.percent else (bare, gold.number / 100))
    return any(abs(given - wanted) <= abs(wanted) * Fraction(tolerance) for given, wanted in readings)


def _float_error(spelling: str) -> float:
    """The relative error of a reference that a program printed from a float, and 0 for any other."""
    match = _FLOAT.search(spelling)
    if match is None or len(match[1].replace(".", "").strip("0")) not in _FLOAT_DIGITS:
        return 0
    number = float(match[0])
    is_float32 = abs(number) < 1e38 and struct.unpack("f", struct.pack("f", number))[0] == number
    return 2**-24 if is_float32 else 1e-13  # A few operations' worth of rounding.
