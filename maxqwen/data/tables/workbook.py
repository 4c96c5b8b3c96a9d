"""Rows from one sheet of an Excel workbook."""

import dataclasses
import io
import itertools
import logging
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from maxqwen.data.tables.delimited import MAX_TITLE_LINES, repeats_header
from maxqwen.data.tables.row import IsHeader, Row, check_size, check_unique, is_blank
from maxqwen.data.tables.workbook_cells import cell_value, doubt_about
from maxqwen.errors import UserError

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Table:
    sheet: Any
    line: int  # The header's.
    header: list[str]
    fits: bool  # Whether it has the columns that are looked for.


def workbook_rows(content: bytes, name: str, title: str | None, is_header: IsHeader, max_chars: int) -> Iterator[Row]:
    """Reads the sheet called `title`, or else the one that has the columns."""
    book, written, is_stale = _load(content, name)
    table = _choose(book, name, title, is_header)
    check_unique(table.header, f"{name}:{table.line}")
    _fill_merged(table.sheet, table.line)
    formulas = {cell.coordinate for row in written[table.sheet.title].rows for cell in row if cell.data_type == "f"}
    width = max(index for index, column in enumerate(table.header) if column) + 1
    needed = _needed(table.header, is_header)
    for number, cells in enumerate(table.sheet.iter_rows(min_row=table.line + 1), table.line + 1):
        origin = f"{name}:{number}"
        for column, cell in zip(table.header, cells, strict=True):
            # Programs that write formulas leave their results out, or at 0.
            has_no_result = cell.data_type == "n" and (cell.value is None or (is_stale and cell.value == 0))
            if has_no_result and cell.coordinate in formulas:
                raise UserError(
                    f"{origin}: the formula in {cell.coordinate} was never calculated. Open the workbook and save it"
                )
            if doubt := doubt_about(cell, column in needed):
                raise UserError(f"{origin}: {column!r} {doubt}. Format the column as text, and type it again")
        values = [cell_value(cell) for cell in cells]
        texts = [str(value).strip() for value in values]
        check_size(sum(map(len, texts)), origin, max_chars)
        if any(texts[width:]):
            raise UserError(f"{origin}: more cells than the header on line {table.line} has. Name their column")
        row = {column: value for column, value in zip(table.header, values, strict=True) if column}
        if repeats_header(texts, table.header, origin):
            _log.info("%s repeats the header, and is skipped.", origin)
        elif not is_blank(row):
            yield Row(origin, row, ",")


def _load(content: bytes, name: str) -> tuple[Any, Any, bool]:
    """The workbook with its formulas' results, the same with its formulas, and whether it asks to be recalculated."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about what saving it again would lose.
            book = openpyxl.load_workbook(io.BytesIO(content), data_only=True, rich_text=True)
            written = openpyxl.load_workbook(io.BytesIO(content))
        # openpyxl reports this flag as set wherever it is absent.
        is_stale = b'fullCalcOnLoad="1"' in zipfile.ZipFile(io.BytesIO(content)).read("xl/workbook.xml")
    except Exception as error:  # The library passes on whatever its zip and XML parsers raise.
        raise UserError(f"{name} is not an .xlsx workbook, has a password, or is cut off: {error}") from None
    return book, written, is_stale


def _choose(book: Any, name: str, title: str | None, is_header: IsHeader) -> _Table:
    tables = {sheet.title: table for sheet in book.worksheets if (table := _find_table(sheet, is_header))}
    if not tables:
        raise UserError(f"{name}: no header in the first {MAX_TITLE_LINES} rows of any sheet")
    if title is not None:
        if title not in tables:
            raise UserError(f"{name}: no such sheet, or it is empty; choose one of {', '.join(tables)}")
        return tables[title]
    fitting = [each for each, table in tables.items() if table.fits] or list(tables)
    if len(fitting) > 1:
        raise UserError(f"{name} has several sheets; write {name}:SHEET with one of {', '.join(fitting)}")
    if others := [each for each in tables if each not in fitting]:
        _log.warning("%s: only the sheet %s has the columns; left out %s.", name, fitting[0], ", ".join(others))
    return tables[fitting[0]]


def _find_table(sheet: Any, is_header: IsHeader) -> _Table | None:
    """Failing the columns that are looked for, the first row with anything in it is the header."""
    tables = []
    for line, cells in enumerate(itertools.islice(sheet.iter_rows(), MAX_TITLE_LINES), 1):
        header = [str(cell_value(cell)).strip() for cell in cells]
        if any(header):
            tables.append(_Table(sheet, line, header, is_header(header)))
    return max(tables, key=lambda table: table.fits, default=None)


def _fill_merged(sheet: Any, header_line: int) -> None:
    """A cell that spans several rows belongs to each, but is stored in the first."""
    for merged in list(sheet.merged_cells.ranges):
        if merged.min_row > header_line:
            sheet.unmerge_cells(merged.coord)
            first = sheet.cell(merged.min_row, merged.min_col)
            for line in range(merged.min_row + 1, merged.max_row + 1):
                sheet.cell(line, merged.min_col, first.value).number_format = first.number_format


def _needed(header: list[str], is_header: IsHeader) -> set[str]:
    """The columns that can be the question or the answer: those that complete a header."""
    partners = [[], *([column] for column in header)]
    partners = [partner for partner in partners if not is_header(partner)]
    return {column for column in header if any(is_header([*partner, column]) for partner in partners)}
