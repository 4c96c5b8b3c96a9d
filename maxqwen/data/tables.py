"""Reads the rows of a JSONL, JSON, CSV, TSV or Parquet file, each with the place it came from."""

import contextlib
import csv
import dataclasses
import decimal
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from absl import logging
from etils import epath

from maxqwen import files
from maxqwen.errors import UserError

MAX_ROW_CHARS = 1_000_000
FORMATS = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_ROW_LISTS = ("data", "rows", "problems", "examples", "items")
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_SPACE = re.compile(r"[\s\ufeff]*")  # Files joined with `cat` keep their byte-order marks.


@dataclasses.dataclass(frozen=True)
class Row:
    origin: str  # "train.jsonl:17"; for Parquet the number counts rows.
    cells: dict[str, Any]
    delimiter: str | None = None  # Set for CSV and TSV, whose numbers are text in some locale.


def split_format(filename: str) -> tuple[str, str | None]:
    """Splits "train.jsonl.gz" into "train" and ".jsonl". The format is None when it is not one of ours."""
    name = filename[:-3] if filename.lower().endswith(".gz") else filename
    return next(((name[: -len(f)], f) for f in FORMATS if name.lower().endswith(f)), (filename, None))


def read_rows(
    path: epath.Path, name: str, is_header: Callable[[Sequence[str]], bool], max_chars: int = MAX_ROW_CHARS
) -> Iterator[Row]:
    """Yields every row but the blank ones. `is_header` tells a CSV file's header from the titles above it."""
    suffix = split_format(name)[1]
    if suffix is None:
        raise UserError(f"{name}: the file's name must end in one of {', '.join(FORMATS)}")
    if suffix == ".parquet":
        return _parquet_rows(path, name, max_chars)
    with files.reading(path):
        data = path.read_bytes()
    if name.lower().endswith(".gz"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"{name} is not a gzip file, or is cut off: {error}") from None
    text = files.decode_text(data, name)
    if suffix in (".csv", ".tsv"):
        return _delimited_rows(text, name, is_header, "\t" if suffix == ".tsv" else ",")
    return _JsonReader(text, name, is_header, max_chars).rows()


def stream_rows(
    path: epath.Path, name: str, is_header: Callable[[Sequence[str]], bool], max_chars: int
) -> Iterator[Row]:
    """As `read_rows`, but if the first line is a row in UTF-8, every line must be, and only one is held at a time."""
    with contextlib.closing(_lines(path, name)) as lines:
        start = list(itertools.islice(lines, 2)) if split_format(name)[1] in (".jsonl", ".ndjson", ".json") else []
        if len(start) < 2 or not start[1].strip() or not _is_object(start[0]):
            yield from read_rows(path, name, is_header, max_chars)
            return
        for number, line in enumerate(itertools.chain(start, lines), 1):
            try:
                text = line.decode().rstrip()
            except UnicodeDecodeError:
                raise UserError(f"{name}:{number}: not valid UTF-8 text; check that the file is not cut off") from None
            yield from _JsonReader(text, name, lambda _: True, max_chars, number).rows()


def _lines(path: epath.Path, name: str) -> Generator[bytes]:
    with files.reading(path), path.open("rb") as file:
        try:
            yield from gzip.GzipFile(fileobj=file) if name.lower().endswith(".gz") else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{name} is not a gzip file, or is cut off: {error}") from None


def _is_object(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line.decode("utf-8-sig")), dict)
    except (ValueError, RecursionError):
        return False


def flatten(cells: dict[str, Any]) -> dict[str, Any]:
    """Opens objects one level, so that {"a": {"b": 1}} has the column "a.b"."""
    flat: dict[str, Any] = {}
    for name, cell in cells.items():
        flat |= {f"{name}.{inner}": value for inner, value in cell.items()} if isinstance(cell, dict) else {name: cell}
    return flat


def _check_size(characters: int, origin: str, limit: int = MAX_ROW_CHARS) -> None:
    if characters > limit:
        raise UserError(f"{origin}: the row is longer than the limit of {limit:,} characters")


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


class _JsonReader:
    """Reads objects that follow one another or sit in one array, whichever of the two the file's name promises."""

    def __init__(
        self, text: str, name: str, is_header: Callable[[Sequence[str]], bool], max_chars: int, line: int = 1
    ) -> None:
        self._text, self._name, self._is_header, self._max_chars = text, name, is_header, max_chars
        self._position, self._line, self._lines_above = 0, line, line - 1
        # Decimal keeps every digit that was written.
        self._decoder = json.JSONDecoder(parse_float=decimal.Decimal, object_pairs_hook=self._object)

    def rows(self) -> Iterator[Row]:
        self._move(0)
        while self._position < len(self._text):
            if self._take("["):
                yield from self._array()
            else:
                yield from self._row_or_wrapper()
            self._take(",")

    def _row_or_wrapper(self) -> Iterator[Row]:
        """A file that is one object, such as {"version": 2, "data": [...]}, is read for the rows in it."""
        start, line, origin = self._position, self._line, self._origin()
        value = self._value()
        lists = [name for name in _ROW_LISTS if isinstance(value, dict) and _holds_rows(value.get(name))]
        is_whole_file = self._position == len(self._text) and _SPACE.fullmatch(self._text, 0, start)
        if not is_whole_file or len(lists) != 1 or self._is_header(list(flatten(value))):
            yield self._row(value, origin, self._position - start)
            return
        self._position, self._line = start, line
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
            start, origin = self._position, self._origin()
            yield self._row(self._value(), origin, self._position - start)
            self._take(",")

    def _row(self, value: Any, origin: str, characters: int) -> Row:
        _check_size(characters, origin, self._max_chars)
        if not isinstance(value, dict):
            raise UserError(f'{origin}: a row must be an object such as {{"question": "...", "answer": "..."}}')
        return Row(origin, value)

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
            raise UserError(f"{origin}: the row is nested too deeply") from None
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


def _delimited_rows(text: str, name: str, is_header: Callable[[Sequence[str]], bool], usual: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = io.StringIO(text).readlines()
    if not text.strip():
        return
    titles, delimiter, header = _find_header(lines, name, is_header, usual)
    if any(line.strip(_DELIMITERS + " \n") for line in lines[:titles]):
        logging.info("%s: the header is on line %d; the lines above it are taken as a title.", name, titles + 1)
    named = [column for column in header if column]
    if len(set(named)) < len(named):
        repeated = next(column for column in named if named.count(column) > 1)
        raise UserError(f"{name}:{titles + 1}: the column {repeated!r} is repeated")
    body = lines[titles + 1 :]
    width = max(index for index, column in enumerate(header) if column) + 1
    is_unquoted = delimiter == "\t" and _quotes_are_text(body, len(header))
    reader = csv.reader(
        body, delimiter=delimiter, quotechar=None if is_unquoted else '"', strict=True, skipinitialspace=True
    )
    while True:
        origin = f"{name}:{titles + reader.line_num + 2}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            _check_size(MAX_ROW_CHARS + ("field limit" in str(error)), origin)
            raise UserError(
                f"{origin}: a quote is misplaced or never closed, or the file is cut off ({error})"
            ) from None
        _check_size(sum(map(len, cells)), origin)
        if any(cells[width:]):
            raise UserError(f"{origin}: more cells than the header has; put text that holds {delimiter!r} in quotes")
        if reader.line_num == len(body) and not text.endswith("\n") and any(cells) and len(cells) < width:
            raise UserError(f"{origin}: fewer cells than the header has; the file may be cut off")
        if cells == header:
            logging.info("%s repeats the header, and is skipped.", origin)
        elif any(cells):
            padded = itertools.zip_longest(header, cells, fillvalue="")
            yield Row(origin, {column: cell for column, cell in padded if column}, delimiter)


def _quotes_are_text(lines: list[str], width: int) -> bool:
    """Spreadsheets quote TSV as they do CSV; scripts do not quote at all, and then every line is one whole row."""
    filled = [line.rstrip("\n").split("\t") for line in lines if line.strip()]
    quoted = (cell for cells in filled for cell in cells if cell.startswith('"'))
    return all(len(cells) == width for cells in filled) and not all(map(_QUOTED_CELL.fullmatch, quoted))


def _find_header(
    lines: list[str], name: str, is_header: Callable[[Sequence[str]], bool], usual: str
) -> tuple[int, str, list[str]]:
    """The header's line and delimiter. Failing that, the likeliest ones, so that the caller can say what is missing."""
    candidates: list[tuple[int, str, list[str]]] = []
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        _check_size(len(line), f"{name}:{index + 1}")
        for delimiter in dict.fromkeys(usual + _DELIMITERS):
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if is_header(cells):
                return index, delimiter, cells
            if any(cells) and (not candidates or candidates[0][0] == index):
                candidates.append((index, delimiter, cells))
    if not candidates:
        raise UserError(f"{name}: no header in the first {_MAX_TITLE_LINES} lines")
    return max(candidates, key=lambda candidate: len(candidate[2]))


def _parquet_rows(path: epath.Path, name: str, max_chars: int) -> Iterator[Row]:
    import pyarrow
    import pyarrow.compute
    import pyarrow.parquet

    number = 0
    with files.reading(path), path.open("rb") as file:
        try:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=1024):
                for index, field in enumerate(batch.schema):
                    if field.type == pyarrow.float32():  # Widened directly, 0.1 would become 0.10000000149.
                        shortest = batch.column(index).cast(pyarrow.string()).cast(pyarrow.float64())
                        batch = batch.set_column(index, field.name, shortest)
                for cells in batch.to_pylist():
                    number += 1
                    characters = sum(len(cell) for cell in cells.values() if isinstance(cell, str))
                    _check_size(characters, f"{name}:{number}", max_chars)
                    if any(cell not in (None, "") for cell in cells.values()):
                        yield Row(f"{name}:{number}", cells)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{name} is not a Parquet file, or is cut off: {error}") from None
