"""`maxqwen plan` and `--dry-run`. test_tpu_compile.py and test_gpu_compile.py compare it with the compilers."""

import json
import math
import shutil
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest
import yaml

from maxqwen.cli import plan as command
from maxqwen.cli import rl as train
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.distributed.chips import unknown_chip
from maxqwen.engine import Request, Sampling, generate
from maxqwen.errors import RunError, UserError
from maxqwen.plan import devices
from maxqwen.plan.targets import CHIPS, Chip, Target, parse_target, sizes_of
from maxqwen.rl.train import RLTrainer
from tests import runs
from tests.runs import QUICKSTART
from tests.workloads import plan_of, rl_workload

GIB = 2**30
RECIPES = {"0.8B": "qwen35_0.8b_gsm8k", "4B": "qwen35_0.8b_gsm8k", "35B-A3B": "qwen35_35b_gsm8k"}


def arguments_for(test_data, model, *more):
    return [RECIPES[model], f"model.path={test_data}/configs/Qwen3.5-{model}", *more]


def plan_for(test_data, model, target, *overrides, prompt_tokens=None, **options):
    recipe, *overrides = arguments_for(test_data, model, *overrides)
    config = read_config(Config, recipe, overrides)
    return plan_of(config, parse_target(target), rl_workload(config, prompt_tokens=prompt_tokens), **options)


@pytest.mark.parametrize(
    ("name", "platform", "chips"),
    [
        ("v5p-64", "tpu", 32),
        ("v6e-8", "tpu", 8),
        ("v5litepod-16", "tpu", 16),
        ("v5e-256", "tpu", 256),
        ("H100", "gpu", 1),
        ("h200-6", "gpu", 6),
        ("b200-16", "gpu", 16),
    ],
)
def test_targets_go_by_their_cloud_names(name, platform, chips):
    target = parse_target(name)
    assert (target.platform, target.chips) == (platform, chips)


def test_every_slice_has_a_topology_of_its_size():
    slices = [target for chip in CHIPS.values() if chip.platform == "tpu" for target in sizes_of(chip)]
    assert len(slices) > 20
    for target in slices:
        assert math.prod(map(int, target.topology.split("x"))) == target.chips
        assert parse_target(target.name) == target


@pytest.mark.parametrize("name", ["", "v4-8", "v5p", "v5p-7", "v6e-0", "h100-0", "h100--1", "v5p-64 ", "cpu"])
def test_an_unknown_target_is_refused_with_the_known_ones(name):
    with pytest.raises(UserError, match=r"unknown target .*(v5p-64|v6e-8|h100-8)"):
        parse_target(name)


def test_the_command_needs_no_libtpu_and_no_jax_backend(test_data):
    script = """
import sys; sys.modules["libtpu"] = None
from jax._src import xla_bridge
from maxqwen.cli import main
try: main()
finally: assert not xla_bridge.backends_are_initialized()
"""
    options = ["--target", "v5p-64", "steps=10", "--json", "--price-per-chip-hour", "2"]
    arguments = [sys.executable, "-c", script, "plan", *arguments_for(test_data, "35B-A3B", *options)]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    plan = json.loads(result.stdout)
    assert plan["fits"] is True and plan["parameters"] == 34_660_610_688
    assert plan["peak_bytes_per_chip"] < 0.9 * plan["hbm_bytes_per_chip"] == 0.9 * 95 * GIB
    assert plan["meshes"]["sampler"] == {"data": 4, "fsdp": 1, "expert": 1, "context": 1, "tensor": 4}
    # FP32 weights and two moments over 16 chips; bf16 weights over 4. Routers and norms are on every chip.
    trainer, sampler = (plan["memory"][role]["by_kind"] for role in ("trainer", "sampler"))
    assert trainer["weights"] + trainer["optimiser"] == pytest.approx(12 * plan["parameters"] / 16, rel=0.02)
    assert sampler["engine"] == pytest.approx(2 * plan["parameters"] / 4, rel=0.02)
    roofline = plan["roofline"]
    assert roofline["cost"] == pytest.approx(2 * 32 * 10 * roofline["seconds_per_step"] / 3600)


@pytest.mark.slow
def test_resident_bytes_are_those_of_the_real_arrays(tmp_path, monkeypatch):
    overrides = ["rl.kl_beta=0.1", "model.compute_dtype=bfloat16", "model.init=random", "rollout.slots=7"]
    overrides += ["mesh.expert=2", "rollout.device_fraction=0.5", "rollout.mesh.tensor=4", "data.eval=null"]
    config = read_config(Config, "quickstart", [*overrides, f"output_dir={tmp_path}"])
    monkeypatch.setattr("maxqwen.train.programs.Programs.lower", lambda _: ())
    run = RLTrainer(config)

    def held(tree):
        return sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(tree))

    learner, memory = run._learner, plan_of(config, Target("eight", Chip("cpu", "cpu", GIB), 8)).memory
    trainer, sampler = memory["trainer"].by_kind, memory["sampler"].by_kind
    assert (trainer["weights"], trainer["optimiser"]) == (held(learner.model), held(learner.optimizer_state[0][1:]))
    assert trainer["reference"] == held(learner.reference)
    generate(run._engine, [Request(0, [1], 1, Sampling(1), (0,))])
    assert (sampler["engine"], sampler["caches"]) == (held(run._engine._weights), held(run._engine.runner.pools))


def test_the_roofline_agrees_with_the_rules_of_thumb(test_data):
    """Training takes 6 FLOPs a parameter and token, and 2 more if recomputed; decoding reads the weights a token."""
    overrides = ["trainer.remat=full", "trainer.share_prompts=false", "rollout.slots=1"]
    plan = plan_for(test_data, "4B", "b200", *overrides, prompt_tokens=100)
    parameters, rollout, training = 4_205_751_296, plan.phases["rollout"], plan.phases["train"]
    assert training.flops == pytest.approx(8 * parameters * 256 * 612, rel=0.03)
    assert (training.bound, training.seconds) == ("compute", pytest.approx(training.flops / 2250e12))
    assert (rollout.bound, rollout.seconds) == ("memory", pytest.approx(256 * 512 * 2 * parameters / 8e12, rel=0.02))
    assert "published peaks, not a measurement" in str(plan)


@pytest.mark.parametrize(
    ("model", "target", "overrides", "expected"),
    [
        ("35B-A3B", "v5p-64", ["rollout.mesh.tensor=1", "rollout.slots=8192"], "rollout."),
        ("35B-A3B", "v5e-8", [], "--target v5e-"),
        ("35B-A3B", "h100", [], "--target h100-"),  # One chip cannot even take the recipe's meshes.
        ("4B", "v6e-8", ["mesh.data=8", "mesh.fsdp=1"], "mesh.fsdp=-1"),
    ],
)
def test_what_does_not_fit_gets_suggestions_that_do(test_data, capsys, model, target, overrides, expected):
    arguments = arguments_for(test_data, model, *overrides, "--json", "--target", target)
    with pytest.raises(RunError, match=f"does not fit {target}"):
        command.main(arguments)
    plan = json.loads(capsys.readouterr().out)
    assert plan["fits"] is False and plan["peak_bytes_per_chip"] > 0.9 * plan["hbm_bytes_per_chip"]
    assert expected in plan["suggestions"][0]
    for suggestion in plan["suggestions"]:
        command.main([*arguments, *suggestion.split()])
        assert json.loads(capsys.readouterr().out)["fits"] is True


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "v6e-8", "mesh.tensor=3"], "mesh.tensor=3 cannot be laid over 8"),
        (["--target", "v6e-8", "mesh.expert=2"], "this model has no experts"),
        (["--target", "b200", "--compile"], "--compile is for TPU, h100 and h200 targets"),
        (["--target", "h100", "--compile"], "--compile needs jax's CUDA plug-in"),
        (["--target", "v6e-8", "--compile"], "--compile needs libtpu"),
        (["--target", "v6e-8", "--price-per-chip-hour", "nan"], "--price-per-chip-hour must be"),
        (["--target", "v6e-8", "--price-per-chip-hour=-1"], "--price-per-chip-hour must be"),
    ],
)
def test_a_mistake_is_named(test_data, monkeypatch, options, message):
    monkeypatch.setattr(devices, "find_spec", lambda _: None)
    monkeypatch.setattr(devices, "has_gpu_plugin", lambda: False)
    with pytest.raises(UserError, match=message):
        command.main(arguments_for(test_data, "0.8B", *options))


def test_a_dry_run_shows_config_prompt_and_plan_from_a_folder_with_no_weights(tmp_path):
    shutil.copytree(QUICKSTART / "model", tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    overrides = [f"model.path={tmp_path}/model", f"output_dir={tmp_path}/run", "data.instruction=\x1b"]
    config, rest = runs.run("quickstart", overrides[0], "--dry-run", *overrides[1:]).stdout.split("# Prompt")
    prompt, plan = rest.split("# Plan")
    assert Config(**yaml.safe_load(config)) == read_config(Config, "quickstart", overrides)
    with (QUICKSTART / "train.jsonl").open() as rows:
        assert json.loads(next(rows))["question"] in prompt and r"\x1b" in prompt
    assert "<|im_start|>assistant" in prompt and "this machine: 1 × cpu" in plan and "Fits" in plan
    assert not (tmp_path / "run").exists()


def test_a_dry_run_plans_for_a_named_target_and_fails_where_the_run_would(test_data, capsys):
    data = [f"model.tokenizer={QUICKSTART}/model", f"data.train={QUICKSTART}/test.jsonl", "--dry-run"]
    arguments = arguments_for(test_data, "35B-A3B", *data)
    train.main([*arguments, "--target", "v5p-64"])
    assert "32 × v5p" in capsys.readouterr().out
    with pytest.raises(RunError, match="does not fit this machine; add --target"):
        train.main([*arguments, "rollout.slots=1000000"])
    with pytest.raises(UserError, match="--target goes with --dry-run"):
        train.main(["quickstart", "--target", "v5p-64"])


@pytest.mark.parametrize(
    ("recipe", "model", "target"),
    [
        ("qwen35_4b_math_m2po", "Qwen3.5-4B", "h200-8"),
        ("qwen3_1.7b_math_m2po", "Qwen3-1.7B", "h200-8"),
        ("qwen3_8b_math_m2po", "Qwen3-8B", "h200-8"),
        ("qwen35_35b_gsm8k_lora", "Qwen3.5-35B-A3B", "h200"),
        ("qwen35_4b_tools_lora", "Qwen3.5-4B", "h100"),
    ],
)
def test_the_other_recipes_pass_a_dry_run(test_data, capsys, recipe, model, target):
    sources = [f"model.path={test_data}/configs/{model}", f"model.tokenizer={QUICKSTART}/model"]
    train.main([recipe, *sources, f"data.train={QUICKSTART}/test.jsonl", "--dry-run", "--target", target])
    assert "Fits" in capsys.readouterr().out


def test_sft_is_planned_as_sft(test_data, capsys):
    def planned(*more):
        model = f"model.path={test_data}/configs/Qwen3.5-4B"
        command.main(["quickstart_sft", model, "trainer.remat=full", "--target", "b200", "--json", *more])
        return json.loads(capsys.readouterr().out)

    plan, parameters = planned(), 4_205_751_296
    held = plan["memory"]["shared"]["by_kind"]
    assert plan["training"] == "sft" and list(plan["meshes"]) == ["trainer"]
    assert (held["weights"], held["optimiser"], held["engine"], held["caches"]) == (
        4 * parameters,
        8 * parameters,
        0,
        0,
    )
    assert plan["roofline"]["flops_per_step"] == pytest.approx(8 * parameters * 4 * 288, rel=0.03)
    assert planned("--training", "rl")["memory"]["shared"]["by_kind"]["engine"] > 0


def test_long_rows_that_do_not_fit_get_suggestions_that_do(test_data, capsys):
    arguments = ["quickstart_sft", f"model.path={test_data}/configs/Qwen3.5-4B", "--json", "--target", "h100-8"]
    arguments += ["sft.sequence_length=262144", "sft.rows_per_step=1"]
    with pytest.raises(RunError, match="does not fit"):
        command.main(arguments)
    suggestion = json.loads(capsys.readouterr().out)["suggestions"][0]
    assert "mesh.context" in suggestion and "rollout" not in suggestion
    command.main([*arguments, *suggestion.split()])


def test_the_passes_that_lora_chooses_fit_the_plan_of_an_unknown_gpu(test_data):
    recipe, *overrides = arguments_for(test_data, "4B", "lora.rank=8", "rollout.slots=8")
    config = read_config(Config, recipe, overrides)
    device = SimpleNamespace(device_kind="NVIDIA A100", platform="gpu")

    def plan(jax_bytes):
        chip = unknown_chip(device, jax_bytes)
        assert chip.jax_bytes == pytest.approx(jax_bytes)
        return plan_of(config, Target("this machine", chip, 1))

    roomy = plan(100 * GIB)
    tight = plan(roomy.by_activity["training"].total / 0.92)
    assert tight.workload.passes == roomy.workload.passes and tight.fits
