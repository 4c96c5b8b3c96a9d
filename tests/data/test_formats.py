import csv
import gzip
import io
import json
import re

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from maxqwen.data.columns import Problem
from maxqwen.data.problems import load_problems
from maxqwen.errors import UserError

ROWS = [
    {"question": 'Zoë says "2, 3; 4".\nSum\u2028them?', "answer": "2 + 3 + 4 = <<2+3+4=9>>9\n#### 9"},
    {"question": "Half of one?", "answer": "It is $\\boxed{\\frac{1}{2}}$."},
    {"question": "None left?", "answer": 0},
]
EXPECTED = [(row["question"], answer) for row, answer in zip(ROWS, ["9", "\\frac{1}{2}", "0"], strict=True)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def delimited(delimiter, header=("question", "answer"), line_end="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=line_end).writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def parquet(rows, schema=None):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), content)
    return content.getvalue()


def twice(column):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table([["q"], ["1"], ["2"]], ["question", column, column]), content)
    return content.getvalue()


def arrow(writer):
    table, content = pyarrow.parquet.read_table(io.BytesIO(PARQUET)), io.BytesIO()
    with writer(content, table.schema) as stream:
        stream.write_table(table, max_chunksize=2)
    return content.getvalue()


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


PARQUET = parquet([row | {"answer": str(row["answer"])} for row in ROWS])


@pytest.fixture
def load(tmp_path):
    def load(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_problems(str(tmp_path / name), split="train", **options)

    return load


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n" + LINES.replace("\n", "\r\n \r\n")),
        ("a.jsonl", LINES.rstrip().encode("utf-8-sig")),
        ("a.jsonl", LINES.replace("\n", "\n\ufeff")),
        ("a.jsonl", LINES.replace('"question"', '"Problem"', 1).replace('"answer"', '"Final Answer"')),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.json", LINES),
        ("a.JSON", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"data": ROWS})),
        ("a.json", json.dumps({"version": 1, "problems": ROWS, "licence": "MIT"})),
        ("a.csv", delimited(",")),
        ("a.csv", delimited(",", line_end="\r\n").encode("utf-8-sig")),
        ("a.csv", "sep=;\n" + delimited(";") + ";\n\n"),
        ("a.csv", "Questions, answers\n,\n" + delimited(",", (" QUESTION", "Answer "))),
        ("a.csv", delimited("\t")),
        ("a.tsv", delimited("\t")),
        ("a.parquet", PARQUET),
        ("a.arrow", arrow(pyarrow.ipc.new_stream)),
        ("a.arrow", arrow(pyarrow.ipc.new_file)),
        ("a.jsonl.zst", zstd(LINES[:50]) + zstd(LINES[50:])),
        ("a.csv.zst", zstd(delimited(","))),
        ("a.csv.gz", gzip.compress(delimited(",")[:30].encode()) + gzip.compress(delimited(",")[30:].encode())),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_files_as_people_save_them(load, name, content):
    problems = load(name, content)
    assert [(problem.question, problem.answer) for problem in problems] == EXPECTED
    assert (problems.name, problems.commit, problems.digest) == ("a", None, load("clean.jsonl", LINES).digest)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_text_that_looks_like_another_type_stays_text(load, name):
    cells = ["007", "NA", "2024-01-02", "1e3", "true"]
    lines = ["a", *cells] if name == "a.csv" else [json.dumps({"a": cell}) for cell in cells]
    assert [problem.row["a"] for problem in load(name, "\n".join(lines), needs=())] == cells


def test_origins_are_the_lines_that_an_editor_shows(load):
    assert [p.origin for p in load("a.jsonl", "\n" + LINES)] == ["a.jsonl:2", "a.jsonl:3", "a.jsonl:4"]
    assert [p.origin for p in load("a.json", json.dumps(ROWS, indent=1))] == ["a.json:2", "a.json:6", "a.json:10"]
    assert [p.origin for p in load("a.csv", "Title\n" + delimited(","))] == ["a.csv:3", "a.csv:6", "a.csv:7"]


def test_float32_answers_keep_their_short_form(load):
    schema = pyarrow.schema({"question": pyarrow.string(), "answer": pyarrow.float32()})
    assert load("a.parquet", parquet([{"question": "q", "answer": 0.1}], schema))[0].answer == "0.1"


def test_blank_rows_of_a_data_frame(load):
    rows = [{"question": None, "answer": float("nan")}, {"question": "q", "answer": 2.0}, {"question": " "}]
    assert list(load("a.parquet", parquet(rows))) == [Problem("q", "2", "a.parquet:2")]


def test_a_title_above_the_rows_for_an_environment_of_ones_own(load):
    [problem] = load("a.csv", "Sums, week 1\nquestion,answer\nq,1\n", needs=())
    assert problem.row == {"question": "q", "answer": "1"}


def test_tsv_that_is_not_quoted(load):
    problems = load("a.tsv", 'id\tquestion\tanswer\n\t"Two" plus 3"?\t5\n2\t"A" is?\t6\n')
    assert [problem.question for problem in problems] == ['"Two" plus 3"?', '"A" is?']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"question": "q", "answer": 1, "answer": 2}', "a.jsonl:1: the key 'answer' is repeated"),
        ("a.jsonl", '{"question": "\\sqrt2", "answer": 1}', "write a backslash as"),
        ("a.jsonl", LINES[:-9], "a.jsonl:3: not valid JSON"),
        ("a.jsonl", '{"question": "q",\n' + LINES, "a.jsonl:1: not valid JSON"),
        ("a.jsonl", LINES + "7", "a.jsonl:4: a row must be an object"),
        ("a.jsonl", '{"a":' * 100_000, "a.jsonl:1: the row is nested deeper than the limit of 64 levels"),
        ("a.jsonl", LINES + '{"a": ' + "[" * 64 + "]" * 64 + "}", "a.jsonl:4: the row is nested deeper"),
        ("a.json", '{"question": {"0": "q", "1": "r"}, "answer": {"0": 1, "1": 2}}', "orient='records'"),
        ("a.csv", "question,answer\nq,1\nAnswer,Question\n2,3", "a.csv:3: a second header"),
        ("a.jsonl", json.dumps({"question": "q" * 1_000_001, "answer": 1}), "a.jsonl:1: the row is longer"),
        ("a.jsonl", "\n\n", "holds no problems"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "cut off"),
        ("a.json", json.dumps(ROWS)[:-1], "never closed"),
        ("a.json", json.dumps({"data": ROWS})[:-1], "cut off"),
        ("a.csv", "question,answer\n", "holds no problems"),
        ("a.csv", "question,answer,level\nq,1,2\nr,12", "a.csv:3: fewer cells"),
        ("a.csv", "question,answer\nq,1,000", "a.csv:2: more cells"),
        ("a.csv", 'question,answer\nq,1\n"r\ns,2', "a.csv:3: a quote"),
        ("a.csv", "question,answer,answer\nq,1,2", "a.csv:1: the column 'answer' is repeated"),
        ("a.csv", "task;answer\nq;1", "Its columns are 'task', 'answer'"),
        ("a.jsonl", "# Sums\n" + LINES, "no comments"),
        ("a.csv", "question,answer\n" + "q,1\n" * 30 + "q" * 1_000_001 + ",1", "a.csv:32: the row is longer"),
        ("a.csv", "question,answer\nZoë,1".encode("cp1252"), "a.csv:2: not valid UTF-8"),
        ("a.csv", delimited("\t").encode("utf-16"), "a.csv:1: not valid UTF-8 text. Save the file as UTF-8"),
        ("a.jsonl", LINES.encode("utf-16"), "a.jsonl:1: not valid UTF-8 text. Save the file as UTF-8"),
        ("a.parquet", PARQUET[:-20], "a.parquet is not a Parquet file, or is cut off"),
        ("a.parquet", parquet([{"question": [{"content": "q" * 1_000_001}]}]), "a.parquet:1: the row is longer"),
        ("a.parquet", twice("answer"), "a.parquet: the column 'answer' is repeated"),
        ("a.csv", "question,answer\n" + "q,1\n" * 30 + "," * 1_000_001, "a.csv:32: the row is longer"),
        ("a.csv", 'question,answer\n"' + "q\n" * 500_001 + '",1', "a.csv:2: the row is longer"),
        ("a.csv", "Sums,\ntask,result\nq,1", "a.csv:2: more cells than the header on line 1 has"),
        ("a.xls", "", "must end in one of"),
        ("a.xlsx", "", "a.xlsx is not an .xlsx workbook"),
        ("a.arrow", arrow(pyarrow.ipc.new_stream)[:-20], "a.arrow is not an Arrow file, or is cut off"),
        ("a.jsonl.zst", zstd(LINES)[:-9], "a.jsonl.zst is not a zstd file, or is cut off"),
        ("a.jsonl.zst", LINES, "a.jsonl.zst is not a zstd file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_mistakes_name_file_and_line(load, name, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(name, content)
