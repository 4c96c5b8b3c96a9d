"""Rows from CSV and TSV."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterator

from maxqwen.data.tables.row import IsHeader, Row, check_size, check_unique
from maxqwen.errors import UserError

_log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 20
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


def delimited_rows(text: str, name: str, is_header: IsHeader, max_chars: int, usual: str) -> Iterator[Row]:
    """Yields the rows below the header. `usual` is the delimiter to try first, which the file's name implies."""
    csv.field_size_limit(max(csv.field_size_limit(), max_chars))
    lines = [line.lstrip("\ufeff") for line in io.StringIO(text, newline="")]  # `cat` keeps each file's mark.
    if not text.strip():
        return
    for number, line in enumerate(lines, 1):
        check_size(len(line), f"{name}:{number}", max_chars)
    titles, delimiter, header = _find_header(lines, name, is_header, usual)
    if any(line.strip(_DELIMITERS + " \r\n") for line in lines[:titles]):
        _log.info("%s: the header is on line %d; the lines above it are taken as a title.", name, titles + 1)
    check_unique(header, f"{name}:{titles + 1}")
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
            check_size(csv.field_size_limit() + 1 if "field limit" in str(error) else 0, origin, max_chars)
            raise UserError(
                f"{origin}: a quote is misplaced or never closed, or the file is cut off ({error})"
            ) from None
        check_size(sum(map(len, cells)), origin, max_chars)
        if any(cells[width:]):
            raise UserError(
                f"{origin}: more cells than the header on line {titles + 1} has. Put text that holds {delimiter!r} in "
                "quotes; or, if that line is a title, remove it"
            )
        if reader.line_num == len(body) and not text.endswith(("\r", "\n")) and any(cells) and len(cells) < width:
            raise UserError(f"{origin}: fewer cells than the header has; the file may be cut off")
        if repeats_header(cells, header, origin):
            _log.info("%s repeats the header, and is skipped.", origin)
        elif any(cells):
            padded = itertools.zip_longest(header, cells, fillvalue="")
            yield Row(origin, {column: cell for column, cell in padded if column}, delimiter)


def repeats_header(cells: list[str], header: list[str], origin: str) -> bool:
    """Whether the row is the header of a table that was appended."""
    found, names = ([cell.casefold() for cell in row if cell] for row in (cells, header))
    if found != names and sorted(found) == sorted(names):
        raise UserError(f"{origin}: a second header, with the columns in another order. Put all rows in one order")
    return found == names


def _quotes_are_text(lines: list[str], width: int) -> bool:
    """Spreadsheets quote TSV as they do CSV; scripts do not quote at all, and then every line is one whole row."""
    filled = [line.rstrip("\r\n").split("\t") for line in lines if line.strip()]
    quoted = (cell for cells in filled for cell in cells if cell.startswith('"'))
    return all(len(cells) == width for cells in filled) and not all(map(_QUOTED_CELL.fullmatch, quoted))


def _find_header(lines: list[str], name: str, is_header: IsHeader, usual: str) -> tuple[int, str, list[str]]:
    """The header's line and delimiter. Failing that, the likeliest ones, so that the caller can say what is missing."""
    candidates: list[tuple[int, str, list[str]]] = []
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        for delimiter in dict.fromkeys(usual + _DELIMITERS):
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if is_header(cells):
                return index, delimiter, cells
            if any(cells) and (not candidates or candidates[0][0] == index):
                candidates.append((index, delimiter, cells))
    if not candidates:
        raise UserError(f"{name}: no header in the first {MAX_TITLE_LINES} lines")
    return max(candidates, key=lambda candidate: len(candidate[2]))
