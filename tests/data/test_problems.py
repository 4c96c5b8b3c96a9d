import io
import json
import re

import pyarrow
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
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def parquet(rows, schema=None):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), content)
    return content.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_problems(str(tmp_path / name), split="train", **options)

    return load


@pytest.mark.parametrize(
    ("written", "answer"),
    [
        ("27.0", "27"),
        ("1e3", "1000"),
        ("0.1234567890123456789", "0.1234567890123456789"),
        ('"025"', "025"),
        ("[4]", "4"),
    ],
)
def test_answers_as_numbers(load, written, answer):
    assert load("a.jsonl", f'{{"question": "q", "answer": {written}}}')[0].answer == answer


def test_columns(load):
    row = {"problem": "p", "solution": "\\boxed{1}", "answer": 2, "Task": "t", "meta": {"key": 3}, "items": []}
    assert load("a.jsonl", json.dumps(row))[0] == Problem("p", "2", "a.jsonl:1")
    chosen = load("a.jsonl", json.dumps(row), question_column="task", answer_column="meta.key")
    assert chosen[0] == Problem("t", "3", "a.jsonl:1")
    with pytest.raises(UserError, match="no column 'tsak'"):
        load("a.jsonl", json.dumps(row), question_column="tsak")
    assert load("a.jsonl", json.dumps(row | {"examples": ROWS}))[0].question == "p"
    row = {"prompt": [{"role": "user", "content": "p"}], "reward_model": {"ground_truth": "5"}}
    assert load("a.parquet", parquet([row]))[0] == Problem("p", "5", "a.parquet:1")


def test_backslashes_that_cannot_be_anything_else_are_restored_aloud(load, caplog):
    problem = load("a.jsonl", r'{"question": "$\frac12 * 4$?", "answer": "\boxed{2}"}')[0]
    assert (problem.question, problem.answer) == (r"$\frac12 * 4$?", "2")
    assert r"a.jsonl:1: restored the single backslashes of \frac, \boxed" in caplog.text


def test_digest_follows_content_and_order(load):
    first, second, third = LINES.split("\n")[:3]
    texts = [LINES, LINES.replace("#### 9", "#### 8"), LINES.replace("Half", "All"), f"{second}\n{first}\n{third}"]
    assert len({load("a.jsonl", text).digest for text in texts}) == 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"question": "q"}', "a.jsonl:4: the row has no answer"),
        ("a.jsonl", LINES + '{"question": "q", "answer": null, "response": 1}', "a.jsonl:4: the row has no answer"),
        ("a.jsonl", '{"question": "q", "answer": NaN}', "a.jsonl:1: the row has no answer"),
        ("a.jsonl", '{"question": " ", "answer": 1}', "a.jsonl:1: the row has no question"),
        ("a.jsonl", '{"text": "q", "answer": 1}', "Its columns are 'text', 'answer'"),
        ("a.jsonl", '{"question": "q", "answer": "She adds them.\\nThen she has 5."}', "is not a short value"),
        ("a.jsonl", '{"question": "q", "answer": [[1, 2]]}', "not a list of 2"),
        ("a.jsonl", '{"question": "q", "answer": 1, "Answer": 2}', "'answer' and 'Answer' differ only in case"),
        ("a.jsonl", '{"question": "\\ud83d", "answer": 1}', "surrogate"),
        ("a.csv", "question,answer\nq,1.23457E+11", "a.csv:2: the answer '1.23457E+11' may be a long number"),
        ("a.csv", "question,answer\nq,1\nr\n", "a.csv:3: the row has no answer"),
        ("a.csv", "question,answer\nq,#DIV/0!", "a.csv:2: the row has no answer"),
        ("a.csv", "question;answer\nq;3,5", "a.csv:2: the answer '3,5' depends on the locale"),
        ("a.csv", "question,answer\nq,(4)", "a.csv:2: the answer '(4)' may be a negative number"),
        ("a.csv", "question,answer\nq,4-", "may be a negative number"),
        ("a.csv", "question,answer\nq,02-Jan", "turned into a date"),
        ("a.csv", "question,answer\nq,4\nTotal,4", "a.csv:3: 'Total' looks like"),
        ("a.csv", "question;answer\nq;1.234", "depends on the locale"),
        ("a.parquet", parquet([{"question": "q", "answer": None}]), "a.parquet:1: the row has no answer"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_mistakes_name_file_and_line(load, name, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(name, content)


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("gsm8k/test", 1319, "18"),
        ("math/aime24", 30, "204"),
        ("math/aime25", 30, "70"),
        ("math/amc23", 40, "27"),
        ("math/math_500", 500, "\\left( 3, \\frac{\\pi}{2} \\right)"),
        ("math/minerva_math", 272, "1.6"),
    ],
)
def test_public_sets_load_as_they_are(test_data, name, count, first):
    problems = load_problems(f"{test_data}/{name}.jsonl", split="test")
    assert (len(problems), problems[0].answer) == (count, first)
