"""Rows from JSON and JSONL."""

import decimal
import json
import re
from collections.abc import Iterator
from typing import Any

from maxqwen.data.tables.row import IsHeader, Row, check_depth, check_size, flatten, is_blank, too_deep
from maxqwen.errors import UserError

_ROW_LISTS = ("data", "rows", "problems", "examples", "items")
_SPACE = re.compile(r"[\s\ufeff]*")  # Files joined with `cat` keep their byte-order marks.


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_by_column(value: Any) -> bool:
    """As `DataFrame.to_json` writes by default: {"question": {"0": "...", "1": "..."}, "answer": {"0": ...}}."""
    columns = list(value.values()) if isinstance(value, dict) else []
    return len(columns) > 1 and all(isinstance(each, dict) and "".join(each).isdigit() for each in columns)


class JsonReader:
    """Reads objects that follow one another or sit in one array, whichever of the two the file's name promises."""

    def __init__(self, text: str, name: str, is_header: IsHeader, max_chars: int, line: int = 1) -> None:
        self._text = text
        self._name = name
        self._is_header = is_header
        self._max_chars = max_chars
        self._position = 0
        self._line = line
        self._lines_above = line - 1
        # Decimal keeps every digit that was written.
        self._decoder = json.JSONDecoder(parse_float=decimal.Decimal, object_pairs_hook=self._object)

    def rows(self) -> Iterator[Row]:
        """Yields every row but the blank ones."""
        self._move(0)
        while self._position < len(self._text):
            if self._take("["):
                yield from self._array()
            else:
                yield from self._row_or_wrapper()
            self._take(",")

    def _row_or_wrapper(self) -> Iterator[Row]:
        """A file that is one object, such as {"version": 2, "data": [...]}, is read for the rows in it."""
        start = self._position
        line = self._line
        origin = self._origin()
        value = self._value()
        lists = [name for name in _ROW_LISTS if isinstance(value, dict) and _holds_rows(value.get(name))]
        is_whole_file = self._position == len(self._text) and _SPACE.fullmatch(self._text, 0, start)
        if is_whole_file and _is_by_column(value):
            raise UserError(f"{origin}: the file holds columns, not rows. In pandas, save it with orient='records'")
        if not is_whole_file or len(lists) != 1 or self._is_header(list(flatten(value))):
            yield from self._row(value, origin, self._position - start)
            return
        self._position = start
        self._line = line
        self._take("{")
        while self._value() != lists[0]:
            self._take(":")
            self._value()
            self._take(",")
        self._take(":")
        self._take("[")
        yield from self._array()
        self._move(len(self._text))

    def _array(self) -> Iterator[Row]:
        while not self._take("]"):
            if self._position == len(self._text):
                raise UserError(f"{self._origin()}: the list of rows is never closed; the file may be cut off")
            start = self._position
            origin = self._origin()
            yield from self._row(self._value(), origin, self._position - start)
            self._take(",")

    def _row(self, value: Any, origin: str, characters: int) -> Iterator[Row]:
        check_size(characters, origin, self._max_chars)
        if not isinstance(value, dict):
            raise UserError(f'{origin}: a row must be an object such as {{"question": "...", "answer": "..."}}')
        check_depth(value, f"{origin}: the row")
        if not is_blank(value):
            yield Row(origin, value)

    def _value(self) -> Any:
        origin = self._origin()
        try:
            value, end = self._decoder.raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            if "escape" in error.msg:
                hint = "write a backslash as \\\\"
            elif error.pos == self._position:
                hint = "a row starts with '{', and JSON has no comments or code fences"
            else:
                hint = "look for a stray comma or quote, or a file that is cut off"
            place = f"line {self._lines_above + error.lineno}, column {error.colno}"
            raise UserError(f"{origin}: not valid JSON ({error.msg.removesuffix(' at')} at {place}); {hint}") from None
        except RecursionError:
            raise too_deep(f"{origin}: the row") from None
        except (ValueError, ArithmeticError) as error:
            raise UserError(f"{origin}: {error}") from None
        self._move(end)
        return value

    @staticmethod
    def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for key, value in pairs:
            if key in cells:
                raise ValueError(f"the key {key!r} is repeated")
            cells[key] = value
        return cells

    def _origin(self) -> str:
        return f"{self._name}:{self._line}"

    def _take(self, character: str) -> bool:
        found = self._text.startswith(character, self._position)
        if found:
            self._move(self._position + 1)
        return found

    def _move(self, position: int) -> None:
        """Goes to the first thing that is not space, at or after `position`."""
        space = _SPACE.match(self._text, position)
        assert space is not None
        self._line += self._text.count("\n", self._position, space.end())
        self._position = space.end()
