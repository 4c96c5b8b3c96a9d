import datetime
import re
import zipfile

import openpyxl
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont

from maxqwen.data.problems import load_problems
from maxqwen.errors import UserError
from tests.sft.support import corpus

HEADER = ["question", "answer"]
JANUARY = datetime.datetime(2026, 1, 2)


@pytest.fixture
def save(tmp_path):
    def save(merged=None, **sheets):
        """A cell is a value, or a value and its number format."""
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for line, row in enumerate(rows, 1):
                for column, cell in enumerate(row, 1):
                    value, shown = cell if isinstance(cell, tuple) else (cell, "General")
                    sheet.cell(line, column, value).number_format = shown
            if merged:
                sheet.merge_cells(merged)
        book.save(tmp_path / "a.xlsx")
        return str(tmp_path / "a.xlsx")

    return save


def read(spec):
    return [(problem.question, problem.answer) for problem in load_problems(spec, split="train")]


def rewrite(path, pattern, replacement):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, re.sub(pattern, replacement, content))


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (27.0, "27"),
        (0, "0"),
        (1.1 * 3, "3.3"),
        (123456789012, "123456789012"),
        ((1234.567, '"$"#,##0.00'), "1234.567"),
        ((-4, "0;(0)"), "-4"),
        ((0.07, "0%"), "7%"),
        ((1, "0.0%"), "100%"),
        ((5, '0"%"'), "5"),
        ((1 / 3, "# ?/?"), "1/3"),
        ((0.3333, "# ?/?"), "0.3333"),
        ((7, "000"), "007"),
        ("007", "007"),
        (True, "TRUE"),
        ((JANUARY, "yyyy\\-mm\\-dd"), "2026-01-02"),
        (CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "2")), "10^{2}"),
    ],
)
def test_a_cell_is_read_as_it_was_meant(save, cell, text):
    path = save(Sums=[HEADER, ["q", cell]])
    assert read(path) == [("q", text)]
    assert corpus(path)[0].messages[1]["content"] == text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["q", (JANUARY, "d-mmm")], "'answer' is the date or time 2026-01-02"),
        (["q", (JANUARY, "mm-dd-yy"), "2"], "'answer' is the date or time"),
        (["q", (datetime.time(3, 4), "h:mm")], "'answer' is the date or time 03:04"),
        (["q", 1234567890123456789], "'answer' is a number of over 15 digits"),
        (["q", "=1+1"], "the formula in B3 was never calculated"),
        (["q", 1, "2", "more"], "more cells than the header"),
        (["Total", 1], "'Total' looks like"),
    ],
)
def test_a_cell_that_is_unclear_is_refused(save, row, message):
    with pytest.raises(UserError, match=f"^a.xlsx:3: {message}"):
        read(save(Sums=[[*HEADER, "solution"], ["p", 1], row]))


def test_a_formula_gives_its_saved_result(save):
    path = save(Sums=[HEADER, ["q", "=1-1"]])
    rewrite(path, rb"</f><v ?(/>|></v>)", b"</f><v>0</v>")
    with pytest.raises(UserError, match="never calculated"):
        read(path)
    rewrite(path, rb'fullCalcOnLoad="1"', b"")
    assert read(path) == [("q", "0")]


def test_titles_blank_rows_merged_cells_and_other_columns(save):
    header = [None, *HEADER, "added", "id"]
    rows = [["Week 1"], [], header, [None, "p", 1, (JANUARY, "mm-dd-yy"), 10**17], [None, "q"], [" "], header]
    problems = load_problems(save("C4:C5", Sums=[*rows, [None, "r", 2]]), split="train")
    found = [(problem.question, problem.answer, problem.origin) for problem in problems]
    assert found == [("p", "1", "a.xlsx:4"), ("q", "1", "a.xlsx:5"), ("r", "2", "a.xlsx:8")]


def test_sheets(save, caplog):
    assert read(save(Notes=[["Read me"]], Sums=[HEADER, ["q", 1]])) == [("q", "1")]
    assert "left out Notes" in caplog.text
    path = save(train=[HEADER, ["q", 1]], test=[HEADER, ["r", 2]])
    assert read(f"{path}:test") == [("r", "2")]
    assert corpus(f"{path}:test")[0].origin == "a.xlsx:test:2"
    for spec in (path, f"{path}:dev"):
        with pytest.raises(UserError, match="one of train, test"):
            read(spec)
