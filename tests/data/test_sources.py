import io
import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from maxqwen.data import load_problems
from maxqwen.errors import UserError
from tests.hub_stand_in import hub  # noqa: F401

# ruff: noqa: F811


def parquet(rows, schema=None):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), content)
    return content.getvalue()


def named_after(*paths):
    """Files whose one question is the file's own path."""
    rows = {path: {"question": path, "answer": "1"} for path in paths}
    return {p: parquet([row]) if p.endswith("parquet") else json.dumps(row).encode() for p, row in rows.items()}


GSM8K = [f"{config}/{split}-00000-of-00001.parquet" for config in ("main", "socratic") for split in ("train", "test")]
SHARDS = [f"data/train-0000{n}-of-00002.parquet" for n in range(2)]


@pytest.mark.parametrize(
    ("paths", "suffix", "chosen"),
    [
        (GSM8K, "", GSM8K[:1]),
        (GSM8K, ":test", GSM8K[1:2]),
        (GSM8K, ":socratic", GSM8K[2:3]),
        (GSM8K, ":socratic:test", GSM8K[3:]),
        ([*SHARDS, "data/test-00000-of-00001.parquet"], "", SHARDS),
        (["train.jsonl", "train_hard.jsonl", "dataset_infos.json"], "", ["train.jsonl"]),
        (["train.jsonl", "train.parquet"], "", ["train.parquet"]),
        (["problems.json", "dataset_infos.json"], "", ["problems.json"]),
        (["en/train/0000.parquet", "en/test/0000.parquet"], ":test", ["en/test/0000.parquet"]),
    ],
)
def test_hub_sets(hub, paths, suffix, chosen):
    commit = hub.publish("openai/gsm8k", named_after(*paths) | {"README.md": b"#"})
    problems = load_problems(f"openai/gsm8k{suffix}", split="train")
    assert [problem.question for problem in problems] == hub.downloads == chosen
    assert (problems.name, problems.commit, problems[0].origin) == ("gsm8k", commit, f"{chosen[0]}:1")
    hub.publish("openai/gsm8k", {})
    assert load_problems(f"openai/gsm8k{suffix}", split="train", revision=commit) == problems
    hub.go_down()
    assert load_problems(f"openai/gsm8k{suffix}", split="train", revision=commit) == problems


@pytest.mark.parametrize(
    ("paths", "suffix", "message"),
    [
        (GSM8K, ":dev", "no split 'dev'"),
        (GSM8K, ":hard:test", "no config 'hard'; choose one of main, socratic"),
        (["test.jsonl"], "", "write org/set:default:SPLIT with one of test"),
        (["a/train.jsonl", "b/train.jsonl"], "", "several configs"),
        (SHARDS[:1], "", "found 1 of the 2 files"),
        (["set.py"], "", "has no Parquet"),
    ],
)
def test_hub_sets_that_do_not_fit(hub, paths, suffix, message):
    hub.publish("org/set", named_after(*paths))
    with pytest.raises(UserError, match=re.escape(message)):
        load_problems(f"org/set{suffix}", split="train")


@pytest.mark.parametrize("spec", ["gone/train.jsonl", "data/train", "gsm8k", "data", ""])
def test_mistyped_path_is_not_sent_to_the_hub(hub, spec):
    Path("data").mkdir()
    with pytest.raises(UserError, match=r"no such file|is a folder"):
        load_problems(spec, split="train")
    assert hub.requests == []
