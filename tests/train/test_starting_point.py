"""A new run starts from another run, from one of its checkpoints, or from an adapter."""

import json
import os
import shutil
import signal
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.errors import UserError
from maxqwen.layers.weight import named_weights
from maxqwen.model import placed_for_training
from maxqwen.rl.evaluation.subject import model_to_compare
from maxqwen.train.saved import find_model
from maxqwen.train.wiring import run_origin
from maxqwen.weights import fingerprint
from maxqwen.weights.shards import Shards
from tests.faults.support import STORED, at_call, contents, maxqwen, newest_state, train, workspace
from tests.hub_stand_in import hub  # noqa: F401
from tests.models import mesh_of
from tests.runs import command, read_metrics
from tests.several_hosts import as_hosts, finish
from tests.sft.mtp_cases import mtp_tensors
from tests.weights.test_base import ADAPTER, change_a_weight, edit_json, extend, loaded
from tests.weights.test_precision import release, stored_run
from tests.weights.test_weights import assert_equal_weights
from tests.workloads import model_of

TOKENS = np.arange(1, 13)[None]
LOSS = "eval/validation/loss"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def source(folder, *settings):
    """Run `a`, with a checkpoint of step 1 that is far from its base, and an adapter if it trained one."""
    origin, model = stored_run(folder / "a", release("qwen3", folder / "base"), *settings, size=0.05)
    if model.execution.lora:
        origin.export_adapter(model, folder / "adapter")
    return origin, model


def settings(path, *more):
    return read_config(Config, "quickstart", ["output_dir=b", f"model.path={path}", *more])


def start(folder, path, *more):
    """Does what a trainer does, and returns the starting point and its weights."""
    config = settings(path, *more)
    origin = run_origin(config)
    (folder / "b").mkdir(exist_ok=True)
    origin.keep_in(folder / "b")
    shapes = placed_for_training(model_of(config, origin.architecture, "cpu"), mesh_of())
    origin.check(shapes)
    return origin, origin.weights(shapes)


@pytest.mark.parametrize("path", ["a", "a/checkpoints/1", "a/checkpoints/1/"])
def test_a_run_starts_from_the_unrounded_weights_of_a_checkpoint(folder, path):
    origin, model = source(folder)
    origin.export(model, folder / "a/export", "bfloat16")
    shutil.rmtree("base")
    assert_equal_weights(start(folder, path)[1], model)


@pytest.mark.parametrize("path", ["a", "a/checkpoints/1", "adapter"])
@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_a_matching_adapter_goes_on_training_over_the_same_base(folder, path, init):
    _, model = source(folder, "lora.rank=2", f"model.init={init}", "seed=5")
    origin, first = start(folder, path, "lora.rank=2", "lora.targets=[attention,mlp]")
    assert origin.continues_adapter
    assert_equal_weights(first, model)
    origin.export_adapter(first, folder / "again")
    assert contents(folder / "again") == contents(folder / "adapter")


@pytest.mark.parametrize(
    ("more", "remedy"),
    [
        ([], None),
        (["lora.rank=4"], "lora.rank=2"),
        (["lora.rank=2", "lora.alpha=8"], "lora.alpha=32"),
        (["lora.rank=2", "lora.targets=[mlp]"], "lora.targets=[attention,mlp]"),
    ],
)
def test_any_other_adapter_is_merged_and_a_mismatch_is_named(folder, caplog, more, remedy):
    source(folder, "lora.rank=2")
    origin, _ = start(folder, "adapter", *more)
    assert not origin.continues_adapter
    assert (f"set {remedy}\n" in caplog.text) if remedy else "WARNING" not in caplog.text
    factors = load_file(folder / "adapter" / ADAPTER)
    merged = load_file(folder / "b/starting_model/model.safetensors")
    for name, weight in load_file(folder / "base/model.safetensors").items():
        module = f"base_model.model.{name.removesuffix('.weight')}"
        is_adapted = name.endswith("proj.weight")
        update = 16 * factors[f"{module}.lora_B.weight"] @ factors[f"{module}.lora_A.weight"] if is_adapted else 0
        np.testing.assert_allclose(merged[name], weight.astype(np.float32) + update, atol=1e-6, rtol=0)


def test_layers_that_an_adapter_lacks_get_adapters_that_can_train(folder):
    source(folder, "lora.rank=2")
    tensors = load_file(folder / "adapter" / ADAPTER)
    save_file({name: value for name, value in tensors.items() if "q_proj" in name}, folder / "adapter" / ADAPTER)
    origin, first = start(folder, "adapter", "lora.rank=2", "lora.targets=[attention]")
    assert origin.continues_adapter
    assert all(np.any(value) for name, value in named_weights(first).items() if name.endswith("_lora.a"))
    np.testing.assert_array_equal(first.logits(TOKENS), loaded("adapter").logits(TOKENS))


def test_naming_a_starting_point_reads_no_weights_and_writes_nothing(folder, monkeypatch):
    stored_run(folder / "a", release("qwen3", folder / "first/export"), "lora.rank=2")
    extend(folder / "first", 1)
    before = contents(folder)
    monkeypatch.delattr(fingerprint, "of_every_byte")
    monkeypatch.delattr(Shards, "read")
    assert run_origin(settings("a")).architecture.hidden_size
    assert contents(folder) == before and not (folder / "b").exists()


def test_a_start_that_saved_nothing_takes_the_model_that_is_named_next(folder):
    _, model = source(folder)
    _, other = stored_run(folder / "other", folder / "base", "lora.rank=2")
    start(folder, "a/checkpoints/1")
    shutil.rmtree("a")
    assert_equal_weights(start(folder, "a/checkpoints/1")[1], model)
    assert_equal_weights(start(folder, "other", "lora.rank=2")[1], other)
    assert sorted(os.listdir("b/starting_model")) == ["adapter_config.json", ADAPTER]
    with pytest.raises(UserError, match="no such folder"):
        start(folder, "a/checkpoints/1")
    start(folder, "base")
    assert os.listdir("b") == []


def test_what_would_be_lost_is_refused(folder):
    source(folder, "lora.rank=2")
    with pytest.raises(UserError, match=r"model\.init=random would discard the checkpoint of step 1 in a"):
        start(folder, "a", "model.init=random")
    with pytest.raises(UserError, match="a has no checkpoint of step 2; it has 1"):
        start(folder, "a/checkpoints/2")
    shutil.copytree("a/checkpoints/1", "alone")
    with pytest.raises(UserError, match="alone is a checkpoint outside its run"):
        start(folder, "alone")
    (folder / "b/starting_model").mkdir(parents=True)
    with pytest.raises(UserError, match="starting_model was not written by a run"):
        start(folder, "a")
    (folder / "b/starting_model").rmdir()
    change_a_weight(folder / "base")
    for more in ([], ["lora.rank=2"]):
        with pytest.raises(UserError, match="base is not the model that adapter was trained on"):
            start(folder, "adapter", *more)


def test_a_tokenizer_that_the_source_had_apart_goes_with_it(folder):
    tokenizer = str(STORED / "inputs/model")
    origin, model = source(folder, "lora.rank=2", f"model.tokenizer={tokenizer}")
    origin.export_adapter(model, folder / "a/adapter")
    for more in ([], ["lora.rank=2"]):
        assert start(folder, "a/adapter", *more)[0].tokenizer.name == tokenizer


def test_an_adapter_on_the_hub_is_pinned_to_its_own_commit(folder, hub):  # noqa: F811
    _, model = source(folder, "lora.rank=2")
    hub.publish("owner/base", {file.name: file.read_bytes() for file in (folder / "base").iterdir()})
    edit_json(folder / "adapter/adapter_config.json", base_model_name_or_path="owner/base")
    commit = hub.publish("owner/adapter", {file.name: file.read_bytes() for file in (folder / "adapter").iterdir()})
    origin, first = start(folder, "owner/adapter", "lora.rank=2")
    assert_equal_weights(first, model)
    assert origin.source.commit == commit
    assert start(folder, folder / "adapter", "lora.rank=2")[0].source.commit is None


def test_a_trained_mtp_layer_goes_with_its_checkpoint(folder):
    base = shutil.copytree(STORED / "inputs/model", folder / "base")
    tensors = load_file(base / "model.safetensors")
    save_file(tensors | mtp_tensors(tensors), base / "model.safetensors")
    _, model = stored_run(folder / "a", base, "sft.mtp_weight=0.3", size=0.05)
    start(folder, "a")
    assert_equal_weights(start(folder, "b/starting_model", "sft.mtp_weight=0.3")[1], model)


def losses(run):
    return {row["step"]: row[LOSS] for row in read_metrics(run) if LOSS in row}


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 2), (2, 2), (2, 0)])
def test_step_0_scores_as_the_source_did_and_the_run_outlives_the_source(folder, before, after):
    workspace(folder)
    train("sft", folder, "output_dir=a", f"lora.rank={before}", "steps=4", "eval.every=2")
    new = ("model.path=a/checkpoints/2", f"lora.rank={after}", "optimizer.schedule=constant")
    train("sft", folder, *new, "output_dir=whole", "steps=2")
    train("sft", folder, *new, "output_dir=b", "steps=1")
    # A merged adapter computes the same sums in another order, and so do unrolled layers.
    assert losses(folder / "b")[0] == pytest.approx(losses(folder / "a")[2], rel=0 if before == after else 1e-6, abs=0)
    assert abs(losses(folder / "a")[2] - losses(folder / "a")[0]) > 1e-3
    shutil.rmtree("a")
    for other in ("whole", "model"):
        refusal = train("sft", folder, "output_dir=b", f"model.path={other}", code=2).errors
        assert f"it began from the checkpoint of step 2 in {folder}/a," in refusal
    os.rename("b", "moved")
    train("sft", folder, *new, "output_dir=moved", "steps=2")
    assert newest_state(folder / "moved") == newest_state(folder / "whole")
    os.rename("moved", "b")
    maxqwen(folder, "export", "b/checkpoints/2", "out")
    assert contents(folder / "out") == contents(folder / "b/export") == contents(folder / "whole/export")
    assert_equal_weights(loaded("b"), loaded("whole/checkpoints/2"))
    assert "b/starting_model" in model_to_compare("base", find_model(settings("b/export").model), 0).description


@pytest.mark.slow
@pytest.mark.parametrize(("stored", "rank"), [("sft", 2), ("sft", 0), ("rl", 0)])
def test_rl_starts_from_a_stored_run_and_keeps_its_kl_reference_through_a_kill(folder, stored, rank):
    workspace(folder)
    shutil.copytree(STORED / stored, "a")
    score = json.loads(maxqwen(folder, "eval", "rl.yml", "model.path=a", "--step=2", "--json").out)
    new = ("model.path=a", f"lora.rank={rank}", "steps=3")
    train("rl", folder, *new, "output_dir=whole")
    metrics = read_metrics(folder / "whole")
    assert metrics[0]["eval/test/reward/mean"] == score["eval/test/reward/mean"]
    assert abs(metrics[1]["policy/kl"]) < 1e-9 < metrics[3]["policy/kl"]
    kills = {"maxqwen.weights.origin:Origin.describe": 1, "maxqwen.train.checkpoints:Checkpoints.save": 2}
    for target, call in kills.items():
        kill = partial(at_call, target, call, partial(signal.raise_signal, signal.SIGKILL))
        train("rl", folder, *new, before=kill, code=-signal.SIGKILL)
    shutil.rmtree("a")
    train("rl", folder, *new)
    assert newest_state(folder / "run") == newest_state(folder / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_two_hosts_start_from_a_checkpoint(folder, rank):
    workspace(folder)
    shutil.copytree(STORED / "sft", "a")
    arguments = ("sft", "sft.yml", "model.path=a/checkpoints/2", f"lora.rank={rank}", "steps=1")
    with as_hosts([command(*arguments, module="maxqwen") for _ in range(2)]) as hosts:
        finish(hosts)
    assert losses(folder / "run")[0] == pytest.approx(losses(folder / "a")[2], rel=1e-6)
