"""The real TPU compiler, on CPU, compiles every program of a run for a slice. Nothing is run or timed."""

import json
import os
import re
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from maxqwen.cli import plan as command
from maxqwen.config.architecture import read_architecture
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.plan import compiler, devices
from maxqwen.plan.layout import lay_out
from maxqwen.plan.targets import parse_target
from tests.tpu_lowering import check_buffers
from tests.tpu_topology import NO_COMPILER
from tests.workloads import model_of, rl_workload

# Recipe, model, the last layers kept, slice, overrides.
RUNS = {
    "35b_cut": ("qwen35_35b_gsm8k", "35B-A3B", 2, "v5p-64", []),
    "35b": ("qwen35_35b_gsm8k", "35B-A3B", None, "v5p-64", []),
    "0.8b": ("qwen35_0.8b_gsm8k", "0.8B", None, "v6e-8", []),
    "4b": (
        "qwen35_0.8b_gsm8k",
        "4B",
        None,
        "v6e-8",
        ["trainer.remat=full", "trainer.rows_per_device=2", "rollout.slots=64"],
    ),
    "397b": ("qwen35_35b_gsm8k", "397B-A17B", None, "v5p-1024", ["rollout.mesh.expert=8"]),
}


def cut_model(test_data, folder, model, layers):
    """Writes the config of a released model's last layers."""
    config = json.loads((test_data / f"configs/Qwen3.5-{model}/config.json").read_text())
    kept = config["text_config"]["layer_types"][-(layers or 0) :]
    config["text_config"] |= {"num_hidden_layers": len(kept), "layer_types": kept}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def planned(test_data, run):
    recipe, model, layers, target, overrides = RUNS[run]
    config, target = read_config(Config, recipe, overrides), parse_target(target)
    architecture = read_architecture(test_data / f"configs/Qwen3.5-{model}/config.json")
    model = model_of(config, replace(architecture, layer_types=architecture.layer_types[-(layers or 0) :]), "tpu")
    return lay_out(rl_workload(config), model, target), target


def expected_kernels(layout):
    experts = {"gmm"} if layout.model.architecture.moe else set()
    forward = {"gdn_forward", "splash_mha_fwd"} | experts
    backward = {"gdn_backward", "splash_mha_dq", "splash_mha_dkv"} | {f"t{name}" for name in experts}
    kernels = {"gradient": forward | backward, "update": set(), "sync": set(), "copy": set(), "pools": set()}
    kernels |= {
        "zeros": set(),
        "prefill": {"gdn_forward", "paged_attention"} | experts,
        "decode": {"gdn_step", "paged_attention"} | experts,
    }
    return kernels | ({"score": forward} if layout.workload.rl.kl_beta else {})


def check_memory(estimated, compiled, chip):
    assert compiled < 0.9 * chip, "it does not fit"
    assert estimated > 0.75 * compiled, "the estimate is too low"
    assert estimated < 1.25 * compiled, "the estimate is too high"


@pytest.mark.parametrize(
    ("drift", "chip", "message"), [(1.3, 2, "too high"), (0.45, 2, "too low"), (1, 1.1, "does not fit")]
)
def test_the_check_of_memory_sees_each_fault(drift, chip, message):
    check_memory(1, 1, 2)
    with pytest.raises(AssertionError, match=message):
        check_memory(drift, 1, chip)


def test_libtpu_is_told_to_stay_offline_before_it_loads(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(devices, "find_spec", lambda _: True)
    monkeypatch.setattr(devices.topologies, "get_topology_desc", lambda *_: SimpleNamespace(devices=[{**os.environ}]))
    (seen,) = devices.compile_only_devices(parse_target("v5p-64"))
    assert (seen["TPU_SKIP_MDS_QUERY"], seen["ENABLE_RUNTIME_UPTIME_TELEMETRY"]) == ("1", "0")


@pytest.mark.skipif(find_spec("libtpu") is None, reason=NO_COMPILER)
@pytest.mark.parametrize(
    "run",
    [
        pytest.param(run, marks=[pytest.mark.slow, pytest.mark.ci] if "cut" in run else pytest.mark.tpu_compile)
        for run in RUNS
    ],
)
def test_every_program_compiles_and_fits_as_estimated(test_data, tmp_path, monkeypatch, capfd, run):
    recipe, model, layers, target, overrides = RUNS[run]
    cut_model(test_data, tmp_path, model, layers)
    programs, compile_programs = [], compiler.compile_programs

    def keep(*arguments):
        programs.extend(compile_programs(*arguments))
        return programs

    def plan(*options):
        command.main([recipe, f"model.path={tmp_path}", *overrides, "--target", target, "--json", *options])
        output = capfd.readouterr()
        assert "involuntary full rematerialization" not in output.err.lower()
        return json.loads(output.out)

    monkeypatch.setattr(compiler, "compile_programs", keep)
    estimated, compiled = plan(), plan("--compile")
    assert (estimated["memory_source"], compiled["memory_source"]) == ("estimate", "compiler")
    for role in compiled["memory"]:
        guess, figure = (sum(each["memory"][role]["by_kind"].values()) for each in (estimated, compiled))
        print(f"{role}: {figure / 2**30:.2f} GiB compiled, {guess / 2**30:.2f} estimated")
        check_memory(guess, figure, compiled["hbm_bytes_per_chip"])

    layout = planned(test_data, run)[0]
    kernels = expected_kernels(layout)
    assert dict(programs).keys() == kernels.keys()
    for name, program in programs:
        text = program.as_text()
        called = set(re.findall(r'%(\w+)[.\d]* = .*custom_call_target="tpu_custom_call"', text))
        # A decode program with few enough tokens has a kernel of its own for the experts.
        expected = kernels[name] - {"gmm"} if name == "decode" and "decode_experts" in called else kernels[name]
        assert {kernel for kernel in expected if not any(each.startswith(kernel) for each in called)} == set(), name
        mesh = layout.meshes.sampler if name in ("prefill", "decode") else layout.meshes.trainer
        exchanges = mesh.shape["expert"] > 1 and "gmm" in expected
        assert (" ragged-all-to-all" in text) == exchanges, name
        check_buffers(name, text, layout)
