"""Rows that a Python program passes give what a file with the same rows gives."""

import copy
import logging
import threading
from types import MappingProxyType

import datasets
import numpy as np
import pandas as pd
import pytest

from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.config.sources import resolved, with_settings
from maxqwen.config.tasks import task_settings
from maxqwen.data.given import given_sets
from maxqwen.data.problems import load_problems
from maxqwen.errors import UserError
from maxqwen.rl.sets import SetLoader
from maxqwen.rl.tasks import open_tasks
from maxqwen.sft.sets import SkippingEncoder, open_sets
from tests.data.test_sets import TEMPLATE
from tests.sft.support import tokenizer, write_rows

ROWS = [{"question": f"How many is {n}?", "answer": n + 0.1} for n in range(6)]
FLOAT32 = datasets.Features({"question": datasets.Value("string"), "answer": datasets.Value("float32")})
FORMS = {
    "list": lambda: ROWS,
    "generator": lambda: (MappingProxyType(row) for row in ROWS),
    "numpy": lambda: [{"question": np.str_(row["question"]), "answer": np.float32(row["answer"])} for row in ROWS],
    "frame": lambda: pd.DataFrame(ROWS),
    "dataset": lambda: datasets.Dataset.from_list(ROWS, FLOAT32),
    "selected": lambda: datasets.Dataset.from_list(ROWS[::-1]).select(range(5, -1, -1)).with_format("numpy"),
    "as frames": lambda: datasets.Dataset.from_list(ROWS).with_format("pandas"),
    "streamed": lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
    "splits": lambda: datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)),
}


def configured(train, eval=None, *overrides):
    named, given = given_sets(train, eval)
    config = read_config(Config, "qwen35_0.8b_gsm8k", ["data.thinking=null", *overrides])
    return with_settings(config, "data", **{key.removeprefix("data."): value for key, value in named.items()}), given


def rl_loader(config, given):
    return SetLoader(
        open_tasks(task_settings(config), tokenizer(TEMPLATE), 10**6)[""],
        config.eval.limit,
        given=given,
    )


def rl(config, given):
    """What a resume compares, and the origins of each evaluation set's rows."""
    loader = rl_loader(config, given)
    sets = loader.evaluation_sets(loader.training_set()[0].commit)
    return loader.identity, {each.name: [problem.origin for problem in each] for each in sets.values()}


def sft(config, given):
    train, sets = open_sets(
        config.data,
        config.sft,
        SkippingEncoder(config.sft, config.data.thinking, tokenizer(TEMPLATE), 10**6),
        1,
        eval_limit=config.eval.limit,
        given=given,
    )
    content = [train.corpus[at][1:] for at in range(len(train.corpus))], train.digest(train.start._replace(format=2))
    return content, {name: [s.corpus[at].origin for at in range(len(s.corpus))] for name, s in sets.items()}


both = pytest.mark.parametrize("load", [rl, sft])


@both
@pytest.mark.parametrize("form", FORMS)
def test_rows_in_any_form_are_the_rows_of_a_file(tmp_path, load, form):
    assert load(*configured(FORMS[form]())) == load(*configured(write_rows(tmp_path / "rows.jsonl", ROWS)))


@both
def test_evaluation_sets_are_named_limited_and_compared_with_the_training_rows(tmp_path, caplog, load):
    caplog.set_level(logging.INFO, "maxqwen")
    assert load(*configured(ROWS))[1] == {} and "No evaluation" in caplog.text
    assert load(*configured(ROWS[:3], ROWS[3:], "eval.limit=2"))[1] == {"test": ["eval[0]", "eval[1]"]}
    file = write_rows(tmp_path / "held.jsonl", ROWS[5:])
    assert load(*configured(ROWS[:3], None, f"data.eval={file}"))[1] == {"held": ["held.jsonl:1"]}
    assert load(*configured(ROWS[:3], [file]))[1] == {"held": ["held.jsonl:1"]}
    splits = datasets.Dataset.from_list(ROWS).train_test_split(1, seed=0)
    assert load(*configured(splits))[1] == {"test": ["train['test'][0]"]}
    assert load(*configured(splits["train"], splits))[1] == {"test": ["eval['test'][0]"]}
    assert "also in the training set" not in caplog.text
    named = load(*configured(ROWS[:4], {"easy": ROWS[3:5], "hard": file}))[1]
    assert named == {"easy": ["eval['easy'][0]", "eval['easy'][1]"], "hard": ["held.jsonl:1"]}
    assert "1 of the 2 evaluation rows in python:eval/easy are also in the training set" in caplog.text


@both
@pytest.mark.parametrize(
    ("train", "message"),
    [
        ([*ROWS[:3], {"question": "", "answer": 1}], r"train\[3\]: the row has no question"),
        ([*ROWS[:2], {"question": "Q", "answer": pd.NA}], r"train\[2\]: the row has no answer"),
        ([ROWS[0], "How many?"], r"train\[1\]: a row must be a dict"),
        ({"question": ["Q"], "answer": [1]}, "train must be a list with a dict for each row"),
        (datasets.DatasetDict(dev=datasets.Dataset.from_list(ROWS)), "train has no split 'train'; it has 'dev'"),
        ([], "python:train holds no"),
    ],
)
def test_a_fault_is_named_by_its_row(load, train, message):
    with pytest.raises(UserError, match=message):
        load(*configured(train))


@both
def test_the_users_rows_stay_as_they_were(load):
    chat = [{"role": "user", "content": "What is \frac{1}{2}?"}, {"role": "assistant", "content": "0.5"}]
    rows = [{"messages": chat, "system": "Be brief."}]
    before = copy.deepcopy(rows)
    load(*configured(rows))
    assert rows == before


@both
def test_the_recorded_settings_say_what_to_set_when_the_rows_are_gone(load):
    config, given = configured(ROWS[:3], ROWS[3:])
    config = resolved(config, None, None, None, {})
    assert (config.data.train, config.data.eval) == ("python:train", "python:eval")
    with pytest.raises(UserError, match=r"passed from Python.*Set data\.train to a file"):
        load(config, {})
    with pytest.raises(UserError, match=r"passed from Python.*Set data\.eval to a file"):
        load(config, {"python:train": given["python:train"]})


@pytest.mark.parametrize("needs", [(), ("question",)])
def test_a_task_keeps_its_python_objects_and_a_resume_knows_them_again(needs):
    def rows(corner=0):
        board = np.zeros((40, 40))
        board[20, 20] = corner
        objects = {"check": lambda: 1, "lock": threading.Lock(), "walls": {(0, 1): {"a", "b"}}, "board": board}
        return [{"question": "Q"} | objects]

    def load(train):
        return load_problems("python:train", split="train", needs=needs, given=given_sets(train)[1])

    first = rows()
    task = load(first)[0].task()
    assert task["check"]() == 1 and task["lock"] is first[0]["lock"] and task["walls"] == {(0, 1): {"a", "b"}}
    task["board"] += 1
    assert not first[0]["board"].any()
    assert load(first).digest == load(rows()).digest != load(rows(corner=1)).digest


def test_a_dataset_is_read_where_it_is_and_its_tools_keep_their_own_arguments(tmp_path):
    def row(argument):
        call = {"type": "function", "function": {"name": "look", "arguments": {argument: 1}}}
        return {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [call]}]}

    rows = [row("city"), {"messages": None}, row("day")]
    config, given = configured(datasets.Dataset.from_list(rows))
    corpus = open_sets(
        config.data,
        config.sft,
        SkippingEncoder(config.sft, config.data.thinking, tokenizer(TEMPLATE), 10**6),
        1,
        given=given,
    )[0].corpus
    assert corpus[1].origin == "train[2]" and corpus._file.tell() == 0
    assert sft(config, given) == sft(*configured(write_rows(tmp_path / "rows.jsonl", rows)))
