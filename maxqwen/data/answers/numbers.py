"""Reads an exact number from unwrapped text, with the unit or the sentence around it."""

import re
from fractions import Fraction
from typing import NamedTuple

from maxqwen.data.answers import notation

_DECIMAL = r"(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?![\d/])|\d+)(?:\.\d+|\.(?=/))?|\.\d+"
_ARGUMENT = rf"\{{ ?[-+]?(?:{_DECIMAL}) ?\}}|\d"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]|negative |minus )? ?(?:"
    rf"(?:(?P<whole>\d+) ?)?\\frac ?(?P<top>{_ARGUMENT}) ?(?P<bottom>{_ARGUMENT})"
    rf"|(?:(?P<units>\d+) (?:and )?(?=\d+/\d))?(?P<value>{_DECIMAL})"
    rf"(?: ?/ ?(?P<divisor>-?(?:{_DECIMAL}))"
    rf"|(?:e| ?(?:\\times|\\cdot|[x*]) ?10 ?\^ ?)(?P<exponent>[-+]?\d{{1,3}}(?!\d)|\{{ ?[-+]?\d{{1,3}} ?\}}))?"
    rf")(?: (?P<scale>hundred|thousand|million|billion|trillion)\b)?",
    re.ASCII | re.IGNORECASE,
)
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_SPELLED = {word: index for index, word in enumerate(f"{_SMALL} seventeen eighteen nineteen twenty".split())}

_PERCENT = re.compile(r" ?(?:%|per ?cent\b)")
_SYMBOL_UNITS = "km|cm|mm|nm|kg|mg|ml|lbs?|oz|ft|yd|mi|in|hrs?|mins?|ms|mph|kph|sq|am|pm|a\\.m|p\\.m|ev|hz|kj|kw|[mgt]b"
_SIGN_UNIT = re.compile(
    rf" ?(?:\^ ?\{{? ?\\circ ?\}}?(?: ?[CF]\b)?|\\degree|¢)|(?:st|nd|rd|th)\b|(?i:{_SYMBOL_UNITS})\b"
)
_LETTER_UNIT = re.compile(r"(?: ?[mgL]| [shlJKNVWCF])\b")
_LETTER_UNITS = re.compile(rf"{_LETTER_UNIT.pattern}(?: ?/ ?(?:[shL]|min|kg|mol))?")
_UNIT_START = re.compile(
    rf" (?:(?:[A-Z]-)?[A-Za-z]{{3,}}|(?i:{_SYMBOL_UNITS}|of|to|is|tv|a (?=[a-z]{{3}}))\b)"
    r"| ?[\u3400-\u9fff]| ?/ ?[a-z]{2}"
)
_UNIT_POWER = re.compile(r"(?<=[A-Za-z]) ?\^ ?(?:\{-?\d\}|\d)")
_UNIT_REST = re.compile(r"(?:[^\W\d]|[ /'.\-)!])*")
# Where the value ends and a remark on it begins.
_REMARK = re.compile(
    r"[,;:] (?=[A-Za-z]{2})| \((?=[^()]*(?<![\\A-Za-z])(?!sin|cos|tan|log|exp)[A-Za-z]{3})| ?—| - (?=[A-Za-z]{3})"
    r"| (?:for|in|on|at|after|over|per|every|each|from|with|when|because|since|which|as|so|if|out of)\b(?= )"
)
# Words that make the number next to them stand for some other value.
_ARITHMETIC = re.compile(
    r"\b(?:half|halves|thirds?|fourths?|fifths?|tenths?|squared|cubed|factorial|plus|minus|divided|root|sqrt|pi|power"
    r"|twice|double|hundred|thousand|million|billion|or (?:more|less|fewer|so))\b|万|亿|或",
    re.IGNORECASE,
)
_UNIT_OF_ARITHMETIC = re.compile(r"\b(?:meters?|metres?|feet|inches|units|c?m) (?:squared|cubed)|\bthird[- ]grade")
_DENIAL = re.compile(r"\b(?:not|never|cannot|except|than|between|over|under|above|below)\b|n't|不", re.IGNORECASE)
_ALTERNATIVE = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|probably|actually|alternatively|otherwise|but|could|might)\b.*\d", re.IGNORECASE
)


class Reading(NamedTuple):
    """A number, and what is written after it."""

    number: Fraction
    percent: bool = False
    after: str = ""


def read_number(plain: str, *, lenient: bool) -> Reading | None:
    """The one number that `plain` gives.

    A model's answer is read with `lenient`: "5m" is then five metres, and a sentence with one number gives it.
    """
    plain = notation.without_filler(plain)
    if enclosed := re.fullmatch(r"\( ?([^(),]+?) ?\)|\{ ?([^{},]+?) ?\}", plain):
        plain = enclosed[1] or enclosed[2]
    if plain.lower() in _SPELLED:
        return Reading(Fraction(_SPELLED[plain.lower()]))
    match = _NUMBER.search(plain)
    if match is None:
        return None
    before = plain[: match.start()]
    after = plain[match.end() :]
    if before.strip() and not (lenient and _is_lead_in(before)):
        return None
    percent = _PERCENT.match(after)
    # In a reference, "5 m" is a length, while "5m" and "\frac{5}{4} m" are multiples of a variable.
    has_letter_unit = not match["top"] and after.startswith(" ") and _LETTER_UNITS.fullmatch(_UNIT_POWER.sub("", after))
    if not has_letter_unit and not _is_unit(after[percent.end() :] if percent else after, lenient):
        return None
    try:
        return Reading(_evaluate(match), bool(percent), after)
    except ZeroDivisionError:
        return None


def is_unit(plain: str) -> bool:
    """Whether these words, written after a value, leave it as it is."""
    return _is_unit(f" {plain}", lenient=True)


def _is_lead_in(before: str) -> bool:
    is_prose = bool(re.fullmatch(r"(?:[^\W\d]|[ ,:'.\-])*", before) and notation.words(before))
    ends_in_word = before[-1] == ":" or before.split()[-1][-1].isalpha()
    return is_prose and ends_in_word and not _DENIAL.search(before) and not _ARITHMETIC.search(before)


def _is_unit(after: str, lenient: bool) -> bool:
    """Whether what follows a number leaves its value alone."""
    if _ALTERNATIVE.search(after):
        return False
    unit = _UNIT_POWER.sub("", _REMARK.split(after, maxsplit=1)[0]).rstrip()
    if not lenient and re.search(r"\d", _UNIT_POWER.sub("", after)):
        return False
    if not unit:
        return True
    start = _SIGN_UNIT.match(unit) or _UNIT_START.match(unit) or (lenient and _LETTER_UNIT.match(unit))
    if not start or not _UNIT_REST.fullmatch(unit, start.end()):
        return False
    unit = _UNIT_OF_ARITHMETIC.sub("", unit)
    return not _ARITHMETIC.search(unit) and not re.match(r" (?:sin|cos|tan|log|exp)\b|.* is(?: not|n't| wrong)", unit)


def _evaluate(match: re.Match[str]) -> Fraction:
    def part(name: str) -> Fraction:
        return Fraction(re.sub(r"[{}, ]", "", match[name]))

    if match["top"]:
        value = part("top") / part("bottom")
    else:
        value = part("value") / (part("divisor") if match["divisor"] else 1)
    for name in ("whole", "units"):  # A mixed number, such as 1 4/5.
        value += part(name) if match[name] else 0
    exponent = int(part("exponent")) if match["exponent"] else 0
    value *= Fraction(10) ** (exponent + _SCALES.get((match["scale"] or "").lower(), 0))
    return value if match["sign"] in (None, "+") else -value
