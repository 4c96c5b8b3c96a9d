"""Reads the unit that follows a value, and tells whether two units can be the same. Nothing is converted."""

import re
from typing import NamedTuple

# A unit a line, or several with `|` between: its name, then its other spellings. Plurals in -s need no entry.
_TABLE = """
second s sec | minute min | hour h hr | day | week wk | month mo | year yr | decade | century centuries
meter metre m | inch inches in | foot feet ft | yard yd | mile mi | micrometer micron | angstrom | parsec pc
acre | hectare ha | liter litre l | milliliter cc | gallon gal | quart qt | pint pt | cup
teaspoon tsp | tablespoon tbsp | gram gramme g | kilogram kilo | ton tonne | pound lb | ounce oz
dollar $ usd buck | cent ¢ penny pennies pence | euro € eur | sterling £ gbp pound | yen ¥ jpy | yuan ¥ cny rmb 元
rupee ₹ inr | peso $ | franc chf | nickel | dime | quarter | percent % | o'clock
celsius centigrade °c c degree ° | fahrenheit °f f degree ° | kelvin °k k degree ° | angle degree deg ° | radian rad
joule j | calorie cal | kilocalorie calorie | electronvolt ev | erg | watt w | newton n | pascal pa | atmosphere atm
psi | volt v | ampere amp | ohm | coulomb c | farad f | hertz hz | mole mol | byte | bit | watthour wh
kilobyte kb | megabyte mb | gigabyte gb | terabyte tb
second 秒 | minute 分钟 | hour 小时 | day 天 | year 年 | meter 米 | centimeter 厘米 | millimeter 毫米
kilometer 千米 公里 | gram 克 | kilogram 千克 公斤 | ton 吨 | liter 升 | milliliter 毫升 | dollar 美元
"""
_PREFIXES = {"nano": "n", "micro": "μ", "milli": "m", "centi": "c", "deci": "d", "kilo": "k", "mega": "M", "giga": "G"}
_METRIC = "meter:m metre:m gram:g liter:L litre:L second:s joule:J watt:W newton:N pascal:Pa volt:V ampere:A hertz:Hz"
_METRIC += " electronvolt:eV mole:mol calorie:cal watthour:Wh"
_REWRITES = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"\^ ?\{? ?\\circ ?\}?|\\degree", "°"),
        (r"(?:°|\bdeg(?:ree)?s?) ?(?=(?:[CFK]|celsius|centigrade|fahrenheit|kelvin)\b)", " "),
        (r"\\mu ?|µ", "μ"),
        (r"\bper ?cent\b", "%"),
        (r"mph\b", "mi/h"),
        (r"(?:kph|kmh)\b", "km/h"),
        (r"(?<![a-z])[ap]\.?m\b\.?", "o'clock"),
        (r"\b(?:per|an?|each|every)\b", "/"),
        (r"\b(?:fluid|fl|metric|us)\b", ""),
        (r"\b(?:square|sq)\b\.? ?([^\W\d]+)", r"\1^2"),
        (r"\b(?:cubic|cu)\b\.? ?([^\W\d]+)", r"\1^3"),
        (r" squared\b", "^2"),
        (r" cubed\b", "^3"),
        (r"\bin (?=[a-z]{2})|\.|\\cdot", " "),  # "5 in total" is not in inches.
        (r"^ +(?=(?:total|all)\b)", "!"),
    )
]
_FACTOR = re.compile(r" *(/)? *((?:[^\W\d]|')+|[°%¢])(?: ?\^ ?\{?(-?\d)\}?)?")
_CURRENCY = re.compile(r"\D*?([$€£¥₹])[^\w$]*\d|\D*\d[\d,.]* ?([€£¥₹])")
_MATH_MODE = re.compile(r"\$\$|(?<!\\)\$((?:\\.|[^$\\])*(?<!\s))\$(?!\d)")
_LENGTHS = frozenset(("meter", "kilometer", "centimeter", "millimeter", "inch", "foot", "yard", "mile"))
_SHORT_TIMES = frozenset(("second", "minute", "hour"))


class Factor(NamedTuple):
    """One unit of a product such as km/h."""

    meanings: frozenset[str]  # A pound may be a weight or money.
    power: int


type Unit = tuple[Factor, ...]


def _meanings() -> dict[str, frozenset[str]]:
    entries = [entry.split() for entry in re.split(r"[|\n]", _TABLE.strip())]
    for name, symbol in (entry.split(":") for entry in _METRIC.split()):
        usual = name.replace("tre", "ter")
        entries += [[prefix + usual, prefix + name, letter + symbol] for prefix, letter in _PREFIXES.items()]
    meanings: dict[str, frozenset[str]] = {}
    for entry in entries:
        # mW and MW differ, while "mw" may be either.
        for spelling in {*entry, *map(str.lower, entry)}:
            meanings[spelling] = meanings.get(spelling, frozenset()) | {entry[0]}
    return meanings


_MEANINGS = _meanings()


def read_unit(after: str, written: str = "") -> Unit:
    """The unit at the start of `after`, as far as it is a known one. `written` is the value with any currency sign."""
    for pattern, replacement in _REWRITES:
        after = pattern.sub(replacement, after)
    factors: list[Factor] = []
    position = 0
    sign = 1
    while (match := _FACTOR.match(after, position)) and (meanings := _look_up(match[2])):
        sign = -1 if match[1] else sign
        factors.append(Factor(meanings, sign * int(match[3] or 1)))
        position = match.end()
    currency = _CURRENCY.match(_MATH_MODE.sub(r"\1", written))
    if currency and not _part(tuple(factors), 1):
        factors.insert(0, Factor(_MEANINGS[currency[1] or currency[2]], 1))
    return tuple(factors)


def can_be_same(first: Unit, second: Unit) -> bool:
    """Whether two units agree. A unit may be left out, and so may its "per day", but not a speed's "per hour"."""
    if _is_speed(first) != _is_speed(second) and _part(first, 1) and _part(second, 1):
        return False
    parts = ((_part(first, sign), _part(second, sign)) for sign in (1, -1))
    return all(not one or not other or (_covers(one, other) and _covers(other, one)) for one, other in parts)


def _look_up(word: str) -> frozenset[str] | None:
    spellings = (word, word.lower(), word.lower().removesuffix("s") if len(word) > 2 else word)
    return next((_MEANINGS[spelling] for spelling in spellings if spelling in _MEANINGS), None)


def _part(unit: Unit, sign: int) -> Unit:
    return tuple(factor for factor in unit if factor.power * sign > 0)


def _covers(unit: Unit, other: Unit) -> bool:
    return all(any(mine.power == its.power and mine.meanings & its.meanings for mine in unit) for its in other)


def _is_speed(unit: Unit) -> bool:
    per_time = any(factor.meanings & _SHORT_TIMES for factor in _part(unit, -1))
    return per_time and any(factor.meanings & _LENGTHS for factor in _part(unit, 1))
