"""What a spreadsheet's cell means. It stores 50% as 0.5, 007 as 7, and 1/2 as a day in January."""

import datetime
import decimal
import fractions
import math
import re
from typing import Any

_DIGITS = 15  # A spreadsheet keeps no more of a number.
_MARKS = {"superscript": "^", "subscript": "_"}


def cell_value(cell: Any) -> str | int | decimal.Decimal:
    """An openpyxl cell as text or a number. An empty one is "", as in CSV."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, _format(cell))
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    text = "".join(map(_run_text, value)) if isinstance(value, list) else str(value)
    return text.replace("_x000D_", "\r")  # How the format writes a carriage return, which openpyxl leaves.


def doubt_about(cell: Any, is_needed: bool) -> str | None:
    """Says why the cell may not hold what was typed, if so. A column that `is_needed` is the question or the answer."""
    value = cell.value
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        shown = _format(cell)
        lacks_year = "d" in shown and "y" not in shown
        if lacks_year or (is_needed and not shown.startswith("yyyy-mm-dd")):
            return f"is the date or time {cell_value(cell)}, which a spreadsheet also makes of 1/2 or 3:4"
    if is_needed and isinstance(value, int | float) and abs(value) >= 10**_DIGITS:
        return f"is a number of over {_DIGITS} digits, which a spreadsheet rounds"
    return None


def _format(cell: Any) -> str:
    """The number format's codes, without its literal text, colours and locale."""
    return re.sub(r'"[^"]*"|\[[^\]]*\]|\\[^-]|\\|_.', "", cell.number_format).split(";")[0].lower()


def _number(value: float, shown: str) -> str | int | decimal.Decimal:
    number = decimal.Decimal(f"{value:.{_DIGITS}g}")
    if "%" in shown:
        return f"{(number * 100).normalize():f}%"
    if "?/" in shown:
        fraction = fractions.Fraction(value).limit_denominator(999)
        if math.isclose(fraction, value, rel_tol=1e-14):
            return str(fraction)
    if number != number.to_integral_value():
        return number
    return f"{int(number):0{len(shown)}}" if re.fullmatch("00+", shown) else int(number)


def _run_text(run: Any) -> str:
    """Without its mark, a raised 2 would turn 10 squared into 102."""
    mark = _MARKS.get(getattr(getattr(run, "font", None), "vertAlign", ""))
    return f"{mark}{{{run}}}" if mark else str(run)
