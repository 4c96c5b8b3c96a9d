import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import maxqwen
from maxqwen.cli import export
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config, ModelConfig
from maxqwen.engine.sync import to_compute_dtype
from maxqwen.layers import lora
from maxqwen.layers.weight import named_weights
from maxqwen.model import placed_for_training
from maxqwen.train.checkpoints import Checkpoints
from maxqwen.train.identity import check_same_run, describe_run
from maxqwen.train.run_folder import write_config
from maxqwen.weights.origin import Origin
from maxqwen.weights.precision import config_with_dtype
from tests.faults.support import STORED, contents, workspace
from tests.models import GOLDENS, error, golden, load, mesh_of
from tests.weights.test_weights import assert_equal_weights, tensors_in
from tests.workloads import model_of, rl_workload, sft_workload


def release(name, folder):
    """In bf16 but for the decays, as Qwen3.5 is published."""
    folder.mkdir(parents=True)
    tensors = load_file(GOLDENS / name / "model.safetensors")
    rounded = {key: value if "A_log" in key else value.astype(jnp.bfloat16) for key, value in tensors.items()}
    save_file(rounded, folder / "model.safetensors")
    (folder / "config.json").write_text((GOLDENS / name / "config.json").read_text().replace("float32", "bfloat16"))
    return folder


def stored_run(run, source, *settings, platform="cpu", size=1e-4):
    """A run's folder after one small update on `platform`. Gives its origin and its trained model."""
    config = read_config(Config, "quickstart", [f"output_dir={run}", f"model.path={source}", *settings])
    origin, rng = Origin(config.model, config.seed), np.random.default_rng(0)
    shapes = placed_for_training(model_of(config, origin.architecture, platform), mesh_of())
    trained, frozen = lora.split(origin.weights(shapes))
    trained = jax.tree.map(
        lambda x: jax.device_put(np.asarray(x) + size * rng.standard_normal(x.shape, np.float32), x.sharding), trained
    )
    run.mkdir(parents=True)
    write_config(run, config)
    workload = sft_workload(config) if config.sft.mtp_weight else rl_workload(config)
    record = {"identity": describe_run(config, workload, origin, shapes)}
    Checkpoints(run).save(1, {"weights": named_weights(trained)}, record, keep=None)
    return origin, lora.join(trained, frozen)


def exported(run, name, *options):
    export.main([str(run), str(run.parent / name), *options])
    return run.parent / name


def dtypes_in(folder):
    config = json.loads((folder / "config.json").read_text())
    declared = {config["dtype"], config.get("text_config", config)["dtype"]}
    return declared, {name: value.dtype.name for name, value in tensors_in(folder).items()}


@pytest.mark.parametrize(("platform", "dtype"), [("cpu", "float32"), ("gpu", "bfloat16")])
def test_an_export_holds_what_the_sampler_had_whichever_machine_writes_it(tmp_path, platform, dtype):
    source, run = release("moe_vision", tmp_path / "source"), tmp_path / "run"
    origin, model = stored_run(run, source, platform=platform)
    origin.export(model, run / "export")
    assert contents(exported(run, "later")) == contents(run / "export")
    assert_equal_weights(load("later", root=tmp_path), to_compute_dtype(jax.device_get(model)))
    declared, dtypes = dtypes_in(run / "export")
    assert declared == {dtype} == {dtypes["lm_head.weight"]} and dtypes["model.language_model.norm.weight"] == "float32"
    first, now = tensors_in(source), tensors_in(run / "export")
    assert {name: value.shape for name, value in now.items()} == {name: value.shape for name, value in first.items()}
    for name in (name for name in first if name.startswith("model.visual.")):
        np.testing.assert_array_equal(now[name], first[name], strict=True)


def test_a_named_dtype_gives_the_master_weights_or_the_sources_dtypes(tmp_path):
    source, run = release("moe_vision", tmp_path / "source"), tmp_path / "run"
    _, model = stored_run(run, source, platform="gpu")
    assert dtypes_in(exported(run, "whole", "--dtype=float32"))[0] == {"float32"}
    assert_equal_weights(load("whole", root=tmp_path), model)
    assert dtypes_in(exported(run, "small", "--dtype=bfloat16"))[1] == {
        name: value.dtype.name for name, value in tensors_in(source).items()
    }


@pytest.mark.parametrize(("platform", "dtype"), [("cpu", "float32"), ("gpu", "bfloat16")])
def test_a_merge_keeps_an_update_that_is_below_the_bases_precision(tmp_path, platform, dtype):
    source, run = release("qwen3", tmp_path / "source"), tmp_path / "run"
    stored_run(run, source, "lora.rank=2", "lora.alpha=3", platform=platform)
    first, merged = tensors_in(source), tensors_in(exported(run, "merged"))
    factors = tensors_in(exported(run, "adapter", "--adapter", f"--dtype={dtype}"))
    assert dtypes_in(tmp_path / "merged")[0] == {"float32"} and {x.dtype.name for x in factors.values()} == {dtype}
    for name in (name for name in first if name.endswith("_proj.weight")):
        a, b = (factors[f"base_model.model.{name[:-6]}lora_{factor}.weight"].astype(float) for factor in "AB")
        assert error(merged[name].astype(float) - first[name].astype(float), 1.5 * b @ a) < 2e-3, name


@pytest.mark.slow
def test_a_merged_model_gives_the_logits_of_base_and_adapter(tmp_path):
    source, run, tokens = release("moe", tmp_path / "source"), tmp_path / "run", golden("moe")["tokens"]
    want = stored_run(run, source, "lora.rank=2")[1].logits(tokens)
    folders = (exported(run, "merged"), exported(run, "rounded", "--dtype=bfloat16"), source)
    merged, rounded, base = (error(maxqwen.load_model(folder).logits(tokens), want) for folder in folders)
    assert merged < 0.01 * base and rounded > 0.1 * base


def test_a_resume_may_compute_in_another_precision(tmp_path):
    config = read_config(Config, "quickstart", [f"output_dir={tmp_path}"])
    origin = Origin(config.model, 0)
    models = (model_of(config, origin.architecture, platform) for platform in ("gpu", "cpu"))
    saved, now = (describe_run(config, rl_workload(config), origin, model) for model in models)
    assert saved != now
    check_same_run(tmp_path, saved, now)


def test_a_checkpoint_that_records_no_precision_is_not_rounded(tmp_path, monkeypatch):
    monkeypatch.chdir(workspace(tmp_path))
    now = tensors_in(exported(shutil.copytree(STORED / "rl", tmp_path / "run"), "again"))
    for name, then in tensors_in(STORED / "rl/export").items():
        np.testing.assert_array_equal(now[name].astype(then.dtype), then)
        assert now[name].dtype == np.float32 and not np.array_equal(now[name], then), name


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3.5-35B-A3B"])
def test_a_published_config_changes_in_its_dtypes_alone(test_data, name):
    text = (test_data / "configs" / name / "config.json").read_text()
    changed, expected = config_with_dtype(json.loads(text), "float32"), json.loads(text.replace("bfloat16", "float32"))
    if "text_config" in expected:
        expected |= {"dtype": "float32", "vision_config": expected["vision_config"] | {"dtype": "float32"}}
    assert json.loads(changed) == expected and config_with_dtype(expected, "float32") is None


def test_a_source_in_the_exports_dtype_keeps_its_config_byte_for_byte(tmp_path):
    Origin(ModelConfig(path=str(GOLDENS / "qwen3")), seed=0).export(load("qwen3"), tmp_path / "export")
    assert (tmp_path / "export/config.json").read_bytes() == (GOLDENS / "qwen3/config.json").read_bytes()


def test_the_best_step_is_the_one_that_the_newest_checkpoint_names(tmp_path):
    run = tmp_path / "run"
    _, best = stored_run(run, release("qwen3", tmp_path / "source"))
    checkpoints = Checkpoints(run)
    record = {"identity": checkpoints.record(1)["identity"], "best": {"metric": "loss", "value": 0.5, "step": 1}}
    checkpoints.save(2, {"weights": named_weights(jax.tree.map(jnp.negative, best))}, record, keep=None)
    assert_equal_weights(load(exported(run, "best", "--step=best").name, root=tmp_path), best)
    export.main([str(run / "checkpoints/best"), str(tmp_path / "named")])
    assert contents(tmp_path / "named") == contents(tmp_path / "best") != contents(exported(run, "newest"))
