"""Two real hosts, each with a hub and a working directory of its own, which show what each one reads."""

import datetime
import json
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from safetensors.numpy import load_file, save_file

from maxqwen.config.schema import ModelConfig
from maxqwen.data.problems import load_problems
from maxqwen.distributed import hosts
from maxqwen.distributed.hosts.codec import decode, encode
from maxqwen.weights.origin import Origin
from maxqwen.weights.tensor_file import LocalFile
from tests.hub_stand_in import serving
from tests.models import mesh_of, shapes_of
from tests.runs import QUICKSTART, command, two_layers
from tests.several_hosts import as_hosts, finish
from tests.weights.test_weights import like_a_release, tensors_in

NOTES_ITS_TASKS = """
def reward(reply, task):
    with open("seen.txt", "a") as file:
        file.write(task["question"] + "\\n")
    return len(reply)
"""


def on_hosts(tmp_path, *arguments, settings=({}, {}), **options):
    commands = [command(*arguments, **options) | {"cwd": tmp_path / f"host{number}"} for number in range(2)]
    for each, extra in zip(commands, settings, strict=True):
        each["cwd"].mkdir(exist_ok=True)
        each["env"] |= extra
    return as_hosts(commands)


def using(hub, tmp_path):
    home = str(tmp_path / f"home{hub.server_port}")
    return {"HF_HOME": home, "HF_ENDPOINT": hub.endpoint, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


@pytest.mark.slow
def test_each_host_reads_half_of_a_model_and_only_the_leader_what_is_carried(tmp_path, pytestconfig):
    source = like_a_release("moe_vision", tmp_path / "model")
    files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    with serving() as first, serving() as second:
        for hub in (first, second):
            hub.publish("org/m", files)
        settings = [using(hub, tmp_path) | {"PYTHONPATH": str(pytestconfig.rootpath)} for hub in (first, second)]
        with on_hosts(tmp_path, tmp_path, settings=settings, module="tests.data.test_shares", devices=2) as started:
            from_folder = [int(output.split()[-1]) for output, _ in finish(started)]
    exported = tensors_in(tmp_path / "export")
    assert exported.keys() == source.keys() and all(np.array_equal(exported[key], source[key]) for key in source)
    carried = sum(value.nbytes for key, value in source.items() if key.startswith(("mtp.", "model.visual.")))
    trained = sum(value.nbytes for value in source.values()) - carried
    shards = [name for name in files if name.endswith(".safetensors")]
    headers = sum(len(files[name]) for name in shards) - trained - carried
    leader, follower = (sum(hub.sent[name] for name in shards) - headers for hub in (first, second))
    assert leader - carried == follower and 0.5 * trained <= follower < 0.55 * trained
    assert from_folder == [follower, follower]


@pytest.mark.slow
def test_each_host_is_handed_half_of_a_steps_problems(tmp_path):
    questions = [f"What is {n} + {n}?" for n in range(4)]
    (tmp_path / "host0").mkdir()
    (tmp_path / "host0/train.csv").write_text("\n".join(["question", *questions]))
    (tmp_path / "reward.py").write_text(NOTES_ITS_TASKS)
    settings = ["data.train=train.csv", "data.eval=null", "steps=1", "rl.prompts_per_step=4", "rl.group_size=2"]
    settings += [f"environment.name={tmp_path}/reward.py:reward", "environment.max_turns=1", "rl.kl_beta=0"]
    settings += [f"model.path={two_layers(tmp_path / 'model')}", f"output_dir={tmp_path}/run"]
    with on_hosts(tmp_path, "quickstart", *settings, "rollout.max_new_tokens=4") as started:
        finish(started)
    first, second = ((tmp_path / f"host{number}/seen.txt").read_text().splitlines() for number in range(2))
    assert len(set(first)) == len(set(second)) == 2 and sorted(first + second) == sorted(2 * questions)


@pytest.mark.slow
def test_a_bad_row_in_a_file_that_only_the_leader_has_is_named_on_every_host(tmp_path):
    """The training set is read and measured first, so the second host has got by without its file."""
    rows = [{"question": f"What is {n} + {n}?", "answer": 2 * n} for n in range(5)]
    (tmp_path / "host0").mkdir()
    (tmp_path / "host0/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "host0/test.csv").write_text("question;answer\nHalf of 4?;2\nHalf of 7?;3,5\n")
    with on_hosts(tmp_path, "quickstart", "data.train=train.jsonl", "data.eval=test.csv") as started:
        (_, leader), (_, follower) = finish(started, 2)
    assert "Training on 5 of the 5 problems" in leader
    assert "error: test.csv:3: the answer '3,5'" in leader and "host 0 stopped: test.csv:3: the answer" in follower


@pytest.mark.slow
def test_hosts_that_find_different_commits_of_the_model_stop(tmp_path):
    with serving() as first, serving() as second:
        old, new = first.publish("org/m", {"README.md": b"old"}), second.publish("org/m", {"README.md": b"new"})
        settings = [using(hub, tmp_path) for hub in (first, second)]
        with on_hosts(tmp_path, "quickstart", "model.path=org/m", settings=settings) as started:
            assert all(f"host 0 has {old}, host 1 has {new}" in errors for _, errors in finish(started, 2))


@pytest.mark.slow
def test_hosts_whose_copies_of_a_folder_differ_do_not_join_their_halves(tmp_path):
    for number in range(2):
        weights = shutil.copytree(QUICKSTART / "model", tmp_path / f"host{number}/model") / "model.safetensors"
        save_file({name: value * (1 + number) for name, value in load_file(weights).items()}, weights)
    with on_hosts(tmp_path, "quickstart", "model.path=model", f"output_dir={tmp_path}/run") as started:
        assert all("the hosts differ in the model's weights" in errors for _, errors in finish(started, 2))


@pytest.mark.slow
def test_hosts_that_have_different_conversations_stop(tmp_path):
    for number in range(2):
        (tmp_path / f"host{number}").mkdir()
        (tmp_path / f"host{number}/a.csv").write_text(f"prompt,completion\nWhich host?,{number}\n")
    with on_hosts(tmp_path, "quickstart_sft", "data.train=a.csv", module="maxqwen.sft.train") as started:
        assert all("the hosts differ in a.csv" in errors for _, errors in finish(started, 2))


def test_any_row_reaches_another_host_as_the_leader_has_it(tmp_path):
    pairs = pyarrow.array([[("k", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    columns = {"day": [datetime.date(2024, 1, 2)], "image": [b"\xff"], "pairs": pairs, "deep": [{"x": [0.1, None]}]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    [problem] = load_problems(str(tmp_path / "a.parquet"), split="train", needs=())
    assert problem.row == {"day": "2024-01-02", "image": b"\xff", "pairs": [["k", 1]], "deep": {"x": [0.1, None]}}
    assert decode(encode(problem)) == problem


if __name__ == "__main__":
    import sys
    from pathlib import Path

    root, read, sizes = Path(sys.argv[1]), LocalFile.read, []

    def read_and_count(file, name, region):
        sizes.append(read(file, name, region and region[:1]).nbytes)  # A disk sends whole pages, so whole rows count.
        return read(file, name, region)

    LocalFile.read = read_and_count
    with hosts.joined():
        shapes = shapes_of("model", mesh_of(fsdp=2, tensor=2), root)
        on_hub, in_folder = (Origin(ModelConfig(path=path), seed=0) for path in ("org/m", str(root / "model")))
        on_hub.export(on_hub.weights(shapes), root / "export")
        in_folder.weights(shapes)
    print(sum(sizes))
