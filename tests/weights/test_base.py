"""Run `b` trains adapters on the export of run `a`, which then changes."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from maxqwen.config.schema import ModelConfig
from maxqwen.engine.native import sampler_shapes
from maxqwen.errors import UserError
from maxqwen.model import Execution
from maxqwen.train.identity import check_same_run, describe_run, newest_identity
from maxqwen.train.run_folder import read_run_config
from maxqwen.train.saved import find_model
from maxqwen.weights.origin import WEIGHTS, Origin
from tests.faults.support import STORED, contents, maxqwen, train, workspace
from tests.models import mesh_of
from tests.runs import read_metrics
from tests.weights.test_precision import exported, release, stored_run
from tests.weights.test_weights import assert_equal_weights
from tests.workloads import model_of, rl_workload

ADAPTER = "adapter_model.safetensors"


def loaded(path):
    """As `chat`, `serve` and `eval` load it."""
    saved = find_model(ModelConfig(path=str(path)))
    return saved.weights(sampler_shapes(saved.origin.architecture, Execution(lora=saved.lora), mesh_of()))[0]


def resumed(run):
    config = read_run_config(run)
    origin = Origin(config.model, config.seed)
    now = describe_run(config, rl_workload(config), origin, model_of(config, origin.architecture, "cpu"))
    check_same_run(run, newest_identity(run), now)
    return origin


def change_a_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"][0] += 1
    save_file(tensors, folder / "model.safetensors")


def extend(run, step):
    shutil.copytree(run / "export", run / f"exports/step_{step}/export")
    change_a_weight(run / "export")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def trained(tmp_path):
    """Also leaves a copy of `b` that has not finished, and a copy of its adapter."""
    origin, model = stored_run(tmp_path / "b", release("qwen3", tmp_path / "a/export"), "lora.rank=2")
    shutil.copytree(tmp_path / "b", tmp_path / "unfinished")
    origin.export(model, tmp_path / "b/export")
    for folder in ("b/adapter", "copy"):
        origin.export_adapter(model, tmp_path / folder)
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (change_a_weight, "a/export is not the model that .* was trained on: the model's weights was"),
        (lambda base: edit_json(base / "config.json", rms_norm_eps=0.5), "norm_eps was 1e-06 and is 0.5"),
        (shutil.rmtree, "needs the model that it was trained on. .*a/export: no such folder"),
    ],
    ids=["weights", "architecture", "gone"],
)
def test_every_loader_refuses_another_base(tmp_path, trained, change, message):
    release("llama", tmp_path / "a/exports/step_1/export")
    (tmp_path / "a/exports/step_2/export").mkdir(parents=True)
    change(tmp_path / "a/export")
    for path in ("b", "b/adapter", "copy", "unfinished"):
        with pytest.raises(UserError, match=message):
            loaded(tmp_path / path)
    for options in ([], ["--adapter"]):
        with pytest.raises(UserError, match=message):
            exported(tmp_path / "b", "out", *options)
    with pytest.raises(UserError, match=r"different run: the model's|no such folder"):
        resumed(tmp_path / "b")


def test_every_loader_follows_the_base_into_the_earlier_exports(tmp_path, trained, caplog):
    for step in (9, 10):
        extend(tmp_path / "a", step)
    first = str(tmp_path / "a/exports/step_9/export")
    assert resumed(tmp_path / "b").source.name == first
    for _ in ("with other weights at the path", "with none"):
        for path in ("b", "b/adapter", "copy", "unfinished"):
            caplog.clear()
            assert_equal_weights(loaded(tmp_path / path), trained)
            assert f"its base is read from {first}" in caplog.text
        shutil.rmtree(tmp_path / "a/export", ignore_errors=True)
    assert contents(exported(tmp_path / "b", "merged")) == contents(tmp_path / "b/export")
    adapter = exported(tmp_path / "b", "adapter", "--adapter")
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == first
    assert contents(adapter)[ADAPTER] == contents(tmp_path / "copy")[ADAPTER]


def test_a_base_may_move_and_an_adapter_without_a_record_loads(tmp_path, trained):
    (tmp_path / "a/export").rename(tmp_path / "moved")
    edit_json(tmp_path / "copy/adapter_config.json", base_model_name_or_path=str(tmp_path / "moved"))
    assert_equal_weights(loaded(tmp_path / "copy"), trained)
    save_file(load_file(tmp_path / "copy" / ADAPTER), tmp_path / "copy" / ADAPTER)
    assert_equal_weights(loaded(tmp_path / "copy"), trained)


def test_an_adapter_under_the_multimodal_names_loads(tmp_path):
    origin, model = stored_run(tmp_path / "run", release("moe_vision", tmp_path / "base"), "lora.rank=2")
    origin.export_adapter(model, tmp_path / "adapter")
    tensors = load_file(path := tmp_path / "adapter" / ADAPTER)
    assert all(name.startswith("base_model.model.model.layers.") for name in tensors)
    assert "language_model" not in (tmp_path / "adapter/adapter_config.json").read_text()
    save_file({name.replace(".layers.", ".language_model.layers."): value for name, value in tensors.items()}, path)
    assert_equal_weights(loaded(tmp_path / "adapter"), model)


def test_a_cut_off_adapter_is_named(tmp_path, trained):
    whole = (path := tmp_path / "copy" / ADAPTER).read_bytes()
    for damaged in (b"", whole[:50], whole[:-1], b"<html>" * 9):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=f"{ADAPTER} is cut off"):
            loaded(tmp_path / "copy")


def test_an_adapter_on_random_weights_gets_them_again(tmp_path):
    settings = ("lora.rank=2", "model.init=random", "seed=7")
    origin, model = stored_run(tmp_path / "run", release("qwen3", tmp_path / "base"), *settings)
    origin.export_adapter(model, tmp_path / "adapter")
    for path in ("adapter", "run"):
        assert_equal_weights(loaded(tmp_path / path), model)


@pytest.mark.parametrize("place", ["adapter", "exports/step_2/adapter"])
def test_a_stored_adapter_is_checked_against_its_runs_record(tmp_path, monkeypatch, place):
    monkeypatch.chdir(workspace(tmp_path))
    run = shutil.copytree(STORED / "sft", tmp_path / "run")
    adapter = shutil.copytree(STORED / "sft/adapter", run / place, dirs_exist_ok=True)
    first = loaded(adapter)
    assert np.abs(first.layers[1].self_attn.q_proj.weight_lora.b[...]).max() > 0
    shutil.copytree("model", "runs/a/export")
    change_a_weight(tmp_path / "model")
    with pytest.raises(UserError, match=r"model is not the model that .*adapter was trained on"):
        loaded(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="runs/a/export")
    extend(tmp_path / "runs/a", 2)
    assert_equal_weights(loaded(adapter), first)


@pytest.mark.slow
def test_a_run_on_an_export_goes_on_and_evaluates_as_before_after_that_run_does(tmp_path):
    folder, settings = workspace(tmp_path), ("output_dir=b", "model.path=run/export", "lora.rank=2")
    train("sft", folder, "steps=1")
    train("sft", folder, *settings, "steps=1")
    train("sft", folder, *settings, "steps=2", "output_dir=whole")
    recorded = newest_identity(folder / "b")[WEIGHTS]
    maxqwen(folder, "eval", "rl.yml", "model.path=b/adapter", "--completions=before.jsonl")
    train("sft", folder, "steps=2", "optimizer.learning_rate=0.1")
    said = maxqwen(folder, "eval", "rl.yml", "model.path=b/adapter", "--completions=after.jsonl").errors
    assert "exports/step_1/export" in said and contents(folder)["before.jsonl"] == contents(folder)["after.jsonl"]
    assert "exports/step_1/export" in train("sft", folder, *settings, "steps=2").errors
    assert read_metrics(folder / "b")[-1]["loss"] == read_metrics(folder / "whole")[-1]["loss"]
    assert newest_identity(folder / "b")[WEIGHTS] == recorded
