"""Which files a folder, a pattern or a hub id stands for."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from maxqwen.data.problems import load_problems
from maxqwen.errors import UserError
from maxqwen.storage.hub import resolve_dataset
from tests.hub_stand_in import hub  # noqa: F401
from tests.sft.support import corpus

# ruff: noqa: F811


def parquet(rows, schema=None):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), content)
    return content.getvalue()


def named_after(*paths):
    """Files whose one question is the file's own path."""
    rows = {path: {"question": path, "answer": "1"} for path in paths}
    return {p: parquet([row]) if p.endswith("parquet") else json.dumps(row).encode() for p, row in rows.items()}


def write(contents, folder="org/set"):
    for path, content in contents.items():
        Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, path).write_bytes(content)


def read(spec, split="train", **options):
    return [problem.question for problem in load_problems(spec, split=split, **options)]


@pytest.fixture(params=["folder", "hub"])
def publish(request, hub):
    """Makes org/set."""
    return write if request.param == "folder" else lambda contents: hub.publish("org/set", contents)


GSM8K = [f"{config}/{split}-00000-of-00001.parquet" for config in ("main", "socratic") for split in ("train", "test")]
SHARDS = [f"train-0000{n}-of-00002.parquet" for n in range(2)]
IN_DATA = [f"data/{split}-00000-of-00001.parquet" for split in ("train_sft", "train_gen", "extra")]
CARD = b"""---
configs:
- config_name: easy
  default: true
  data_files:
  - {split: train, path: [b.jsonl, a.jsonl]}
  - {split: test, path: "held/*"}
- config_name: hard
  data_dir: more
---
Caf\xe9
"""
DECLARED = named_after("a.jsonl", "b.jsonl", "held/train.jsonl", "more/train.jsonl", "more/test.jsonl")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (SHARDS, ["test-00000-of-00001.parquet"]),
        ([f"data/{shard}" for shard in SHARDS], ["data/test-00000-of-00001-ab12.parquet"]),
        (["train.jsonl", "train_part2.jsonl", "training3.parquet"], ["test.jsonl"]),
        (["data/my-train-00001-of-00001.jsonl"], ["data/my-test-00001-of-00001.jsonl"]),
        (["Train.jsonl"], ["TEST.jsonl"]),
        (["trainset.jsonl"], ["mathTest.jsonl"]),
        (["train/a.jsonl", "train/en/b.jsonl"], ["test/a.jsonl"]),
        (["train/0.jsonl"], ["test.jsonl"]),
        (["en/train/0000.parquet"], ["en/test/0000.parquet"]),
    ],
)
def test_each_purpose_gets_its_whole_split(publish, train, test, caplog):
    beside = ["dataset_infos.json", ".ipynb_checkpoints/train.jsonl", "__MACOSX/train.jsonl", "set.py", "LICENSE"]
    publish(named_after(*train, *test, *beside) | {"README.md": b"#"})
    assert (read("org/set"), read("org/set", "test"), read("org/set:test")) == (train, test, test)
    assert [each.messages[0]["content"] for each in corpus("org/set")] == train
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("paths", "suffix", "chosen"),
    [
        (GSM8K, "", GSM8K[:1]),
        (GSM8K, ":socratic", GSM8K[2:3]),
        (GSM8K, ":socratic:test", GSM8K[3:]),
        (["a.json", "b.json"], "", ["a.json", "b.json"]),
        (["data/part-00000-of-00001.jsonl"], "", ["data/part-00000-of-00001.jsonl"]),
        (["easy.jsonl", "hard.jsonl"], ":hard", ["hard.jsonl"]),
        (["train.jsonl", "dev.jsonl"], ":dev", ["dev.jsonl"]),
        (["train.jsonl", "dev.jsonl"], ":validation", ["dev.jsonl"]),
        (["en/hard/0000.parquet", "en/train/0000.parquet"], ":en:hard", ["en/hard/0000.parquet"]),
        (["train.jsonl", "train_2.jsonl"], ":train.jsonl", ["train.jsonl"]),
        (["a/1.jsonl", "a/2.jsonl", "b/1.jsonl"], ":a/*", ["a/1.jsonl", "a/2.jsonl"]),
        (IN_DATA, ":train_sft", IN_DATA[:1]),
    ],
)
def test_configs_and_splits(publish, paths, suffix, chosen):
    publish(named_after(*paths))
    assert read(f"org/set{suffix}") == chosen


@pytest.mark.parametrize(
    ("paths", "suffix", "message"),
    [
        (GSM8K, ":dev", "no split 'dev'"),
        (GSM8K, ":hard:test", "no config 'hard'; choose one of main, socratic"),
        (["test.jsonl"], "", "write org/set:SPLIT with one of test"),
        (["problems.jsonl", "heldout.jsonl"], "", "with one of validation, problems"),
        (["train.jsonl"], ":test", "no split 'test'"),
        (["problems.jsonl"], ":test", "no split 'test'"),
        (IN_DATA, "", "with one of extra, train_gen, train_sft"),
        (["a/train.jsonl", "b/train.jsonl"], "", "several configs"),
        (["train.jsonl", "train_test.jsonl"], "", "train_test.jsonl names more than one split"),
        (["train/a.jsonl", "train/test.jsonl"], "", "train/test.jsonl names more than one split"),
        (SHARDS[:1], "", f"found 1 of the 2 files, but not {SHARDS[1]}"),
        (["set.py"], "", "has no file whose name ends in"),
    ],
)
def test_sets_that_do_not_fit(publish, paths, suffix, message):
    publish(named_after(*paths))
    with pytest.raises(UserError, match=re.escape(message)):
        read(f"org/set{suffix}")


def test_a_train_split_is_not_evaluated_on_for_want_of_a_test_split(publish):
    publish(named_after(*SHARDS))
    with pytest.raises(UserError, match="no split 'test'"):
        read("org/set", "test")


@pytest.mark.parametrize(
    ("kept", "other"),
    [
        ("train.jsonl", "extra.jsonl"),
        ("train.parquet", "train.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/train_2-00000-of-00001.jsonl"),
        ("data/train-00000-of-00001.jsonl", "train_more.jsonl"),
    ],
)
def test_a_file_is_left_out_only_aloud(hub, kept, other, caplog):
    hub.publish("org/set", named_after(kept, other))
    write(named_after(kept, other), "here")
    with pytest.raises(UserError, match=f"^here: {other} .* would be lost"):
        read("here")
    for spec in ("org/set", "here:train"):
        caplog.clear()
        assert read(spec) == [kept]
        assert f"left out {other}" in caplog.text


def test_a_subfolder_or_a_format_that_is_not_read_is_named(hub, caplog):
    write(named_after("train.jsonl", "train_2.xls", "more/train.jsonl"), "here")
    with pytest.raises(UserError, match="one of more, default"):
        read("here")
    assert read("here/**/train*") == ["more/train.jsonl", "train.jsonl"]
    assert "left out train_2.xls" in caplog.text


def test_a_card_decides(publish, caplog):
    publish(DECLARED | named_after("c.jsonl") | {"README.md": CARD})
    assert (read("org/set"), read("org/set", "test")) == (["b.jsonl", "a.jsonl"], ["held/train.jsonl"])
    assert read("org/set:hard", "test") == ["more/test.jsonl"]
    assert "left out c.jsonl" in caplog.text
    assert "is read as the test split, though it holds train data" in caplog.text


def test_the_library_reads_the_same_rows_from_a_card(hub, tmp_path):
    write(DECLARED | {"README.md": CARD.replace(b"\xe9", b"e")})
    for config in ("easy", "hard"):
        for split, rows in datasets.load_dataset("org/set", config, cache_dir=str(tmp_path / "built")).items():
            assert read(f"org/set:{config}:{split}") == list(rows["question"])


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (b"gone.jsonl", "declares gone.jsonl, which is missing"),
        (b"../beside.jsonl", "outside the set"),
        (b"/beside.jsonl", "outside the set"),
        (b"[", "cannot be read"),
    ],
)
def test_a_card_that_is_wrong(publish, path, message):
    publish(DECLARED | {"README.md": CARD.replace(b"b.jsonl", path)})
    with pytest.raises(UserError, match=message):
        read("org/set")


def test_what_save_to_disk_writes(hub):
    questions = {"train": ["007", "b", "c"], "test": ["d", "e"]}
    sets = {split: datasets.Dataset.from_dict({"question": each, "answer": each}) for split, each in questions.items()}
    datasets.DatasetDict(sets).save_to_disk("both", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk("both").map(lambda _: {"question": "mapped"})
    assert list(Path("both/train").glob("cache-*"))
    hub.publish("org/set", {str(path.relative_to("both")): path.read_bytes() for path in Path("both").rglob("*.*")})
    for split, expected in questions.items():
        assert read("both", split) == read(f"both/{split}", split) == read("org/set", split) == expected
    Path("both/dataset_dict.json").unlink()
    assert read("both") == questions["train"]
    Path("both/train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"declares data-00001-of-00002\.arrow"):
        read("both/train")


def test_a_saved_test_split_is_trained_on_only_aloud(hub, caplog):
    datasets.Dataset.from_list([{"question": "q", "answer": "1"}], split=datasets.Split.TEST).save_to_disk("saved")
    assert read("saved", "test") == ["q"]
    assert "WARNING" not in caplog.text
    assert read("saved") == ["q"]
    assert "though it holds test data" in caplog.text


def test_values_of_mixed_types_come_back_as_they_were_saved(hub):
    rows = [{"calls": [{"a": None}, {"b": "007"}], "key": 1}, {"calls": [], "key": "one"}]
    saved = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    saved.save_to_disk("saved")
    saved.to_parquet("saved.parquet")
    for spec in ("saved", "saved.parquet"):
        assert [problem.row for problem in load_problems(spec, split="train", needs=())] == rows


@pytest.mark.parametrize("folder", ["set", "run [2] 10:30"])
def test_patterns(hub, folder, caplog, monkeypatch):
    write(named_after(*SHARDS, "test.parquet", "extra.jsonl"), folder)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert read(f"{folder}/train-*") == read(f"~/{folder}/*.parquet") == SHARDS
    assert read(f"{folder}/*.parquet", "test") == read(f"{folder}/*.parquet:test") == ["test.parquet"]
    assert read(f"{folder}/train-0000[1]*") == SHARDS[1:]
    assert load_problems(f"{folder}/*.jsonl", split="test").name == folder
    assert "WARNING" not in caplog.text
    assert read(f"{folder}/test*") == ["test.parquet"]
    assert "is read as the train split, though it holds test data" in caplog.text
    Path(folder, SHARDS[0]).unlink()
    for pattern, message in {"train-*": "found 1 of the 2", "*.csv": "no file matches", "[te]*": "extra.jsonl"}.items():
        with pytest.raises(UserError, match=message):
            read(f"{folder}/{pattern}")


def test_a_hub_set_is_pinned_and_cached(hub):
    commit = hub.publish("org/set", DECLARED | {"README.md": CARD})
    problems = load_problems("org/set", split="train")
    assert hub.downloads == ["README.md", "b.jsonl", "a.jsonl"]
    assert (problems.name, problems.commit, problems[0].origin) == ("set", commit, "b.jsonl:1")
    hub.publish("org/set", {})
    assert load_problems("org/set", split="train", revision=commit) == problems
    hub.go_down()
    assert load_problems("org/set", split="train", revision=commit) == problems


def test_a_cache_without_the_card_still_serves(hub, caplog):
    hub.publish("org/set", named_after("train.jsonl") | {"README.md": b"#"})
    resolve_dataset("org/set").fetch("train.jsonl")
    hub.go_down()
    assert read("org/set") == ["train.jsonl"]
    assert "README.md is not in the cache" in caplog.text


@pytest.mark.parametrize("spec", ["gone/train.jsonl", "data/train", "data/train:test", "gsm8k", "data", "gone/*", ""])
def test_mistyped_path_is_not_sent_to_the_hub(hub, spec):
    Path("data").mkdir()
    with pytest.raises(UserError, match=r"no such file|no file"):
        read(spec)
    assert hub.requests == []


def test_one_file_does_not_wait_for_the_libraries_to_load(tmp_path):
    write(named_after("a.jsonl"), tmp_path)
    script = (
        "import sys; from maxqwen.data.problems import load_problems; load_problems(sys.argv[1], split='train'); "
        "assert not {'datasets', 'pandas', 'openpyxl'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.jsonl"], check=True)
