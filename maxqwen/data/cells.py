"""Reads column names and cells alike for problems and conversations, whatever program wrote them."""

import ast
import decimal
import functools
import json
import math
import re
import warnings
from collections.abc import Iterable
from typing import Any

from maxqwen.data.tables.row import Row, check_depth, flatten
from maxqwen.errors import UserError

SPREADSHEET_ERROR = re.compile(r"#(?:n/a|[a-z/0]+[!?])", re.IGNORECASE)
SPREADSHEET_TOTAL = re.compile(r"(?:grand |sub)?total:?|sum:?", re.IGNORECASE)
_TEXT_OR_OBJECT_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?""")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Cells:
    """A row's cells by name, whatever its case and spacing, with a record of the columns that were used.

    The column that the user named as the `answer` counts as used from the start, so no other part takes it.
    """

    def __init__(self, cells: dict[str, Any], answer: str | None) -> None:
        self._row = cells
        self.names = tuple(cells)
        self._cells = cells | flatten(cells)
        self._cells |= flatten(self._cells)
        self._columns = tuple(self._cells)
        self.used = set(self.present([answer] if answer else []))

    def __getitem__(self, column: str) -> Any:
        return self._cells[column]

    def present(self, names: Iterable[str]) -> list[str]:
        """The row's own spelling of those of `names` that it has, filled or not."""
        return [self._spelling(found) for found in _spellings(self._columns, tuple(names))]

    def filled(self, names: Iterable[str]) -> list[str]:
        """The row's own spelling of those of `names` that are neither empty nor used yet."""
        return [column for column in self.present(names) if column not in self.used and not is_empty(self[column])]

    def take(self, column: str) -> Any:
        """Gives the column's cell, and counts the column as used."""
        self.used.add(column)
        return self._cells[column]

    def unused(self) -> list[str]:
        """The filled columns that nothing took. An object of which a part was taken is named by its other parts."""
        columns: list[str] = []
        for name, cell in self._row.items():
            is_opened = isinstance(cell, dict) and name not in self.used and self._is_touched(name)
            columns += flatten({name: cell}) if is_opened else [name]
        return [column for column in columns if not self._is_touched(column) and not is_empty(self[column])]

    def listing(self) -> str:
        """Lists the row's columns for a message."""
        return ", ".join(repr(name[:40]) for name in list(flatten(self._row))[:20]) or "none"

    def _is_touched(self, column: str) -> bool:
        return column in self.used or any(each.startswith(f"{column}.") for each in self.used)

    def _spelling(self, columns: list[str]) -> str:
        if len(columns) == 1:
            return columns[0]
        first, *others = [column for column in columns if not is_empty(self[column])] or columns[:1]
        for other in others:
            if self[other] != self[first]:
                raise UserError(f"{first!r} and {other!r} differ only in case or spacing; rename one")
        return first


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """Removes what does not matter in a column's name: letter case, spaces, `_` and `-`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


@functools.lru_cache(maxsize=1024)
def _spellings(columns: tuple[str, ...], names: tuple[str, ...]) -> list[list[str]]:
    """Cached, since the rows of a set mostly have the same columns."""
    return [found for name in names if (found := [column for column in columns if fold(column) == fold(name)])]


def is_empty(cell: Any) -> bool:
    """Whether the cell holds nothing. Data frames write an empty cell as null or NaN."""
    if isinstance(cell, str):
        return not cell or cell.isspace()
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or (isinstance(cell, list | dict) and not cell)


def plain(cell: Any) -> Any:
    """Converts a cell to JSON's types, so that Parquet's dates and the like become text. Bytes stay."""
    if isinstance(cell, dict):
        return {name: plain(value) for name, value in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(plain, cell))
    if isinstance(cell, decimal.Decimal):
        return float(cell)
    return cell if isinstance(cell, str | bytes | int | float | None) else str(cell)


def task_of(row: Row) -> dict[str, Any]:
    """The row as a user's own code gets it. A row from Python keeps its objects."""
    return plain(row.cells) if row.original is None else row.original


def number_text(cell: int | float | decimal.Decimal) -> str:
    """Writes a number as a person would type it, with no exponent unless it is very large or small."""
    number = decimal.Decimal(str(cell))
    return whole_as_whole(format(number, "f")) if number.is_finite() and abs(number.adjusted()) < 20 else str(number)


def whole_as_whole(text: str) -> str:
    """Turns 27.0 into 27, since spreadsheets and data frames add that zero to a whole number."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def scalar_text(cell: Any, column: str) -> str:
    """Writes a text, a number or a truth value as it would be typed, and refuses any other cell."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bool):
        return str(cell).lower()
    if is_empty(cell):
        return ""
    if isinstance(cell, int | float | decimal.Decimal):
        return number_text(cell)
    kind = f"a list of {len(cell)}" if isinstance(cell, list) else f"a {type(cell).__name__} value"
    raise UserError(f"{column!r} must be text or a number, not {kind}")


def any_text(cell: Any, column: str) -> str:
    """Writes any cell as text. A list of texts gives a paragraph for each, and any other structure gives JSON."""
    cell = plain(cell) if not isinstance(cell, decimal.Decimal) else cell
    if isinstance(cell, list) and all(isinstance(each, str) for each in cell):
        return "\n\n".join(cell)
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=lambda part: scalar_text(part, column))
    return scalar_text(cell, column)


def flag(cell: Any) -> bool | None:
    """Reads a cell as true or false, however that is spelled. Any other value gives None."""
    return _FLAGS.get(str(cell).strip().lower())


def parsed(cell: Any, name: str) -> Any:
    """Parses a nested value that a table holds as text: JSON, or Python's notation if pandas wrote it."""
    if not isinstance(cell, str):
        return cell
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError) as error:
        if (value := _python_literal(cell)) is None:
            raise UserError(f"{name!r} is text, and not valid JSON ({error})") from None
    check_depth(value, repr(name))
    return value


def nested(cell: Any) -> Any:
    """Parses a text that spells out a list or an object, and leaves any other cell as it is."""
    if not isinstance(cell, str) or not re.match(r"\s*[\[{]", cell):
        return cell
    try:
        return parsed(cell, "")
    except UserError:
        return cell


def _python_literal(text: str) -> Any:
    # NumPy prints an array without commas, and Python would join its neighbouring texts into one.
    source = _TEXT_OR_OBJECT_END.sub(lambda end: end[1] + "," * bool(end[2]), text.strip())
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    return plain(value) if isinstance(value, list | dict) else None
