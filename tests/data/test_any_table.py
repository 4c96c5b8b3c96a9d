"""Generated tables in every format, written by the csv, json and pyarrow libraries; and the cost of a large one."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxqwen.data import tables
from maxqwen.data.problems import load_problems
from maxqwen.errors import UserError
from tests.sft.support import corpus
from tests.work import counting_work

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
PIECES = [*"ab1 ,;|\t\n\"'\\{}[]#é数\u2028\x85", '""', "question", "answer"]
questions = st.lists(st.sampled_from(PIECES), max_size=8).map(lambda pieces: "".join(pieces).strip()).filter(bool)
answers = st.integers(-(10**9), 10**9) | st.integers(-99, 99).map(lambda n: n + 0.5)


def save(path, rows, delimiter=",", title="", newline="\n", encoding="utf-8", spell=str):
    rows = [{spell(name): row[name] for name in ("question", "answer")} for row in rows]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return str(path)
    if path.suffix == ".jsonl":
        text = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    elif path.suffix == ".json":
        text = json.dumps({"data": rows}, indent=1)
    else:
        lines = io.StringIO()
        writer = csv.writer(lines, delimiter="\t" if path.suffix == ".tsv" else delimiter, lineterminator="\r\n")
        writer.writerows([rows[0], *(row.values() for row in rows), []])
        text = title.replace("\n", "\r\n") + lines.getvalue()
    path.write_bytes(text.replace("\n" if "json" in path.suffix else "\r\n", newline).encode(encoding))
    return str(path)


@seeded
@given(
    rows=st.lists(st.fixed_dictionaries({"question": questions, "answer": answers}), min_size=1, max_size=4),
    suffix=st.sampled_from(["jsonl", "json", "csv", "tsv", "parquet"]),
    style=st.fixed_dictionaries(
        {
            "delimiter": st.sampled_from(",;\t|"),
            "title": st.sampled_from(["", "Sums\n", 'Week 1, "easy"; set 2\n\n']),
            "newline": st.sampled_from(["\n", "\r\n", "\r"]),
            "encoding": st.sampled_from(["utf-8", "utf-8-sig"]),
            "spell": st.sampled_from([str, str.upper, str.title]),
        }
    ),
)
def test_any_table_reads_back_as_it_was_meant(tmp_path_factory, rows, suffix, style):
    path = save(tmp_path_factory.getbasetemp() / f"any.{suffix}", rows, **style)
    expected = [(row["question"], str(row["answer"])) for row in rows]
    assert [(problem.question, problem.answer) for problem in load_problems(path, split="train")] == expected
    read = corpus(path)
    assert [tuple(message["content"] for message in read[at].messages) for at in range(len(read))] == expected


@seeded
@given(
    start=st.sampled_from(["", "question,answer\n", "question\tanswer\n", '{"question": "q", "answer": 1}\n', "["]),
    pieces=st.lists(st.sampled_from([*PIECES, ":", "\0", "null", '"data"', '"answer"', "1e999", "\r"]), max_size=12),
    suffix=st.sampled_from(["jsonl", "csv", "tsv", "parquet", "csv.gz"]),
)
def test_any_text_is_read_or_refused_by_name(tmp_path_factory, start, pieces, suffix):
    path = tmp_path_factory.getbasetemp() / f"junk.{suffix}"
    path.write_text(start + "".join(pieces))
    for read in (lambda: load_problems(str(path), split="train"), lambda: corpus(path)):
        try:
            assert len(read()) > 0
        except UserError as error:
            assert path.name in str(error)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_line_ends_inside_quotes_are_kept(tmp_path, suffix, delimiter, line_end):
    text, path = "GET / HTTP/1.1\r\nHost: a\n10%\r20%", tmp_path / f"a.{suffix}"
    path.write_bytes(line_end.join(["a,b", f'"{text}",1', "b,2"]).replace(",", delimiter).encode())
    assert [row.cells["a"] for row in tables.read_rows(path, path.name, bool, 1000)] == [text, "b"]


def both_ways(path):
    problems, conversations = load_problems(str(path), split="train", needs=("question",)), corpus(path)
    return [each.question for each in problems], [each.messages[0]["content"] for each in conversations]


@pytest.mark.parametrize("header", ['"question","answer"', "Question,Answer"])
def test_the_header_of_a_file_that_was_appended_is_not_a_row(tmp_path, header):
    (tmp_path / "a.csv").write_text(f"\ufeffquestion,answer\nq,1\n\ufeff{header}\nr,2\n")
    assert both_ways(tmp_path / "a.csv") == (["q", "r"], ["q", "r"])


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_a_row_of_empty_cells_is_blank_in_every_format(tmp_path, suffix):
    cells = [("q", 1), (None, None), (" ", None), ("r", 2)]
    path = save(tmp_path / f"a.{suffix}", [{"question": question, "answer": answer} for question, answer in cells])
    assert both_ways(path) == (["q", "r"], ["q", "r"])


@pytest.mark.parametrize("read", [tables.read_rows, tables.stream_rows])
@pytest.mark.parametrize(
    ("suffix", "start", "line"),
    [("csv", "a\r\n1\r\n", 3), ("tsv", "a\r1\r", 3), ("json", '[{"a": "', 1), ("jsonl", '{}\n{}\n{"a": "', 3)],
)
def test_a_huge_row_is_refused_before_its_end_is_read(tmp_path, read, suffix, start, line):
    path = tmp_path / f"a.{suffix}.gz"
    path.write_bytes(gzip.compress((start + "数" * 10**6).encode())[:-9])  # Its end would give another message.
    with pytest.raises(UserError, match=f"^{path.name}:{line}: the row is longer than the limit of 1,000 "):
        list(read(path, path.name, bool, 1000))


@pytest.mark.parametrize("read", [tables.read_rows, tables.stream_rows])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json"])
def test_rows_of_wide_characters_just_within_the_limit_are_read(tmp_path, read, suffix):
    rows, path = [{"a": "🙂" * 990}] * 9, tmp_path / f"a.{suffix}"
    objects = [json.dumps(row, ensure_ascii=False) for row in rows]
    lines = {"csv": ["a", *(row["a"] for row in rows)], "jsonl": objects, "json": [f"[{','.join(objects)}]"]}
    path.write_text("\n".join(lines[suffix]), "utf-8")
    assert [row.cells for row in read(path, path.name, bool, 1000)] == rows


@pytest.mark.slow
@pytest.mark.parametrize("name", ["problems.jsonl", "problems.json", "problems.csv", "problems.parquet", "sft.jsonl"])
def test_ten_times_gsm8k_costs_about_ten_times_as_much(test_data, tmp_path, name):
    rows = [json.loads(line) for line in (test_data / "gsm8k/test.jsonl").read_text().splitlines()]

    def cost(copies):
        path = save(tmp_path / name, rows * copies)
        with counting_work() as work:
            read = corpus(path) if name.startswith("sft") else load_problems(path, split="train")
        assert len(read) == copies * len(rows)
        return work

    cost(1)  # Imports and caches
    once, tenfold = cost(1), cost(10)
    assert 9 * once.calls < tenfold.calls < 10.1 * once.calls
    assert tenfold.characters <= 10.1 * once.characters
