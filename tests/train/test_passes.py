"""The choice of rows, rematerialisation and unrolling, by the estimate and then by the compiler."""

import json
import logging
import math
import re
from types import SimpleNamespace

import jax
import pytest
import yaml

from benchmarks.models import QWEN35_0_8B, QWEN35_4B, QWEN35_35B
from maxqwen import SFTTrainer
from maxqwen.cli import plan as plan_command
from maxqwen.config.architecture import parse_architecture, read_architecture
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.train import programs, trainer
from maxqwen.train.activations import estimate_gradient_bytes
from maxqwen.train.learner import Learner
from maxqwen.train.passes import LEANEST, PassChooser
from maxqwen.train.placement import place
from maxqwen.train.scorer import Scorer
from maxqwen.train.workload import Passes
from tests.models import GOLDENS
from tests.runs import two_layers
from tests.workloads import model_of, rl_workload, sft_workload

GIB = 2**30
SMALL = "qwen35_0.8b_gsm8k"


def chooser_for(shape, gib, *overrides, platform="gpu", recipe=SMALL):
    config = read_config(Config, recipe, ["trainer.share_prompts=false", *overrides])
    workload, model = rl_workload(config), model_of(config, parse_architecture(shape), platform)
    placement = place(workload, model, 1)
    chooser = PassChooser(workload, model, placement, platform, gib * GIB)
    return chooser, lambda: estimate_gradient_bytes(model, chooser.workload, placement)


@pytest.mark.parametrize(
    ("gib", "platform", "overrides", "expected"),
    [
        (128, "gpu", [], (4, "elementwise", True)),
        (math.inf, "gpu", ["rl.max_staleness=1"], (4, "elementwise", True)),
        (95, "tpu", [], (4, "elementwise", False)),
        (128, "cpu", [], (4, "full", False)),
        (1, "cpu", [], (4, "full", False)),
        (1, "gpu", [], LEANEST),
        (1, "gpu", ["trainer.remat=elementwise", "trainer.rows_per_device=7"], (7, "elementwise", False)),
        (128, "gpu", ["trainer.unroll_layers=false", "trainer.rows_per_device=1"], (1, "elementwise", False)),
        (128, "gpu", ["trainer.row_length=512", "rollout.max_new_tokens=256"], (16, "elementwise", True)),
        (128, "gpu", ["trainer.share_prompts=true"], (8, "elementwise", True)),
    ],
)
def test_the_fastest_is_chosen_where_the_user_has_set_nothing(gib, platform, overrides, expected):
    assert chooser_for(QWEN35_0_8B, gib, *overrides, platform=platform)[0].workload.passes == expected


def test_the_estimate_counts_the_attention_outputs_that_sharing_keeps():
    def added(remat):
        fixed = "trainer.rows_per_device=4", "trainer.row_length=2048", f"trainer.remat={remat}"
        shared, plain = (chooser_for(QWEN35_0_8B, 128, *fixed, f"trainer.share_prompts={x}")[1] for x in (True, False))
        return shared() - plain()

    assert added("elementwise") - added("full") == pytest.approx(4 * 2048 * 6 * 8 * 256 * 2)


def test_less_memory_gives_leaner_passes_that_fit():
    seen = []
    for gib in range(140, 105, -2):
        chooser, estimate = chooser_for(QWEN35_4B, gib)
        assert estimate() <= chooser.free_bytes or chooser.workload.passes == LEANEST
        seen.append(chooser.workload.passes[:2])
    assert list(dict.fromkeys(seen))[:3] == [(4, "elementwise"), (2, "elementwise"), (4, "full")]


def test_the_35b_with_adapters_keeps_its_activations_on_one_h200():
    chooser, _ = chooser_for(QWEN35_35B, 128, recipe="qwen35_35b_gsm8k_lora")
    assert chooser.workload.passes == (16, "elementwise", True)


def results_as_large_as_frozen_weights(*overrides):
    """The operations of the lowered gradient that yield a layer's experts or the head."""
    shape = QWEN35_35B | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    config = read_config(Config, "quickstart_sft", ["trainer.remat=null", *overrides])
    workload, model = sft_workload(config), model_of(config, parse_architecture(shape), "gpu")
    placement = place(workload, model, jax.devices()[:1])
    workload = PassChooser(workload, model, placement, "gpu", 128 * GIB).workload
    text = next(programs.Programs(workload, model, placement, (), str).lower())[1].as_text()
    large = r"tensor<(?:256x2048x1024|256x512x2048|248320x2048)x\w+>"
    products = re.findall(rf"stablehlo\.(dot_general|dynamic_update_slice|scatter).*-> {large}$", text, re.MULTILINE)
    return {*products, *["selection"] * bool(re.search(rf"\}}\) : \(tensor<i32>\) -> .*{large}", text))}


def test_frozen_weights_get_no_gradient_and_no_copy():
    assert results_as_large_as_frozen_weights("lora.rank=8") == set()


@pytest.mark.slow
def test_the_search_for_those_finds_a_full_gradient_and_the_loop_s_copies():
    assert results_as_large_as_frozen_weights() > {"dot_general"}
    assert results_as_large_as_frozen_weights("lora.rank=8", "trainer.unroll_layers=false") == {"selection"}


def test_a_fallback_allows_for_the_estimate_s_error():
    chooser, estimate = chooser_for(QWEN35_0_8B, 40)
    first = estimate()
    assert not chooser.falls_back(chooser.free_bytes)
    assert chooser.falls_back(3 * first)
    assert chooser.workload.passes == (4, "full", True) and 3 * estimate() <= chooser.free_bytes
    assert chooser.falls_back(math.inf) and chooser.workload.passes == LEANEST
    assert not chooser.falls_back(math.inf)


def started(monkeypatch, refused, message="RESOURCE_EXHAUSTED: out of memory", *, always=False, block=lambda: None):
    """The passes that a run ends up with if the compiler fails on one program, unless they are the leanest."""
    config = read_config(Config, "quickstart_sft", ["trainer.remat=null", "sft.rows_per_step=4096"])
    workload = sft_workload(config, validates=True, balance_weight=1)
    model = model_of(config, read_architecture(GOLDENS / "moe/config.json"), "cpu")
    placement = place(workload, model, jax.devices())
    chooser = PassChooser(workload, model, placement, "gpu", 100 * GIB)
    run = programs.Programs(chooser.workload, model, placement, (0,), str)
    assert chooser.has_leaner

    def lowered(name):
        def compile():
            if name == refused and (always or run.workload.passes != LEANEST):
                raise jax.errors.JaxRuntimeError(message)
            return SimpleNamespace(memory_analysis=lambda: None)

        return SimpleNamespace(compile=compile)

    monkeypatch.setattr(Learner, "lower", lambda *_: [(name, lowered(name)) for name in ("gradient", "update")])
    monkeypatch.setattr(Scorer, "lower", lambda *_: lowered("score"))
    monkeypatch.setattr(Scorer, "lower_expert_load", lambda *_: lowered("load"))
    with run.compiling(chooser):
        block()
    return run.workload.passes


@pytest.mark.parametrize("name", ["gradient", "score", "load"])
def test_a_run_falls_back_if_any_program_of_a_pass_is_refused(monkeypatch, name):
    assert started(monkeypatch, name) == LEANEST
    with pytest.raises(RuntimeError, match="RESOURCE_EXHAUSTED"):
        started(monkeypatch, name, always=True)


def test_a_fallback_hides_no_other_failure(monkeypatch):
    def load_weights():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: the weights")

    with pytest.raises(RuntimeError, match="the weights"):
        started(monkeypatch, "score", block=load_weights)
    with pytest.raises(RuntimeError, match="INTERNAL"):
        started(monkeypatch, "score", "INTERNAL: a bug")
    with pytest.raises(RuntimeError, match="RESOURCE_EXHAUSTED"):
        started(monkeypatch, "update")


def test_a_host_falls_back_with_one_that_was_refused(monkeypatch):
    assert started(monkeypatch, None) != LEANEST
    monkeypatch.setattr(programs.hosts, "gather", lambda value: [value, math.inf])
    assert started(monkeypatch, None) == LEANEST


def test_a_plan_shows_the_choice(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(QWEN35_0_8B))
    plan_command.main([SMALL, f"model.path={tmp_path}", "--target", "h200", "--json"])
    assert json.loads(capsys.readouterr().out)["passes"] == Passes(4, "elementwise", True)._asdict()


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["reported", "refused"])
def test_a_run_falls_back_to_what_the_compiler_allows_and_learns_the_same(tmp_path, monkeypatch, caplog, failure):
    settings = {"model.path": two_layers(tmp_path / "model"), "data.eval": None, "trainer.remat": None, "steps": 2}
    settings["sft.rows_per_step"] = 16

    def first_step(name):
        with SFTTrainer("quickstart_sft", settings | {"output_dir": tmp_path / name}) as run:
            return run.step(), run._train_set.rows_per_pass

    expected, rows = first_step("wide")
    reports, working_bytes = [], programs.working_bytes

    def as_on_a_gpu(workload, model, placement, platform, device):
        return PassChooser(workload, model, placement, "gpu", GIB)

    def too_large(program):
        reports.append(working_bytes(program))
        if failure == "refused":
            raise RuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return 100 * GIB

    monkeypatch.setattr(trainer, "PassChooser", as_on_a_gpu)
    monkeypatch.setattr(programs, "working_bytes", too_large)
    monkeypatch.setattr(logging.getLogger("maxqwen"), "propagate", True)
    got, fewer_rows = first_step("lean")
    assert len(reports) == 1 and reports[0] > 0 and (rows, fewer_rows) == (16, 8)
    assert "unroll_layers=true, a pass would not fit" in caplog.text and f"Passes use {LEANEST}" in caplog.text
    assert got["compilations"] == 0 and got["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-5)
    assert set(yaml.safe_load((tmp_path / "lean/config.yml").read_text())["trainer"].values()) == {None}
