"""Every program of the TPU recipes, lowered at full size with no libtpu. Nothing is compiled for a TPU, or run."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

from maxqwen.config.architecture import read_architecture
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.distributed.mesh import lower, shaped_rows
from maxqwen.model import placed_for_training
from maxqwen.plan.kinds import KINDS, kind_of
from maxqwen.plan.layout import lay_out
from maxqwen.plan.released import PIXELS
from maxqwen.plan.targets import parse_target
from maxqwen.train.placement import place
from maxqwen.train.programs import Programs
from tests.tpu_lowering import MIB, Program, check_buffers, check_memory, check_tiles, kernel_name, pretended_slice
from tests.workloads import model_of, plan_of

ROOT = Path(__file__).parents[2]
TRAINING = {"gradient", "zeros", "update"}
RL = TRAINING | {"sync", "decode", "prefill", "copy", "pools"}
EXTRAS = ["rollout.draft_tokens=3", "rl.kl_beta=0", "teacher.path={model}", "images.enabled=true"]
EXTRAS += ["data.max_prompt_tokens=1280", "images.max_tokens=1024"]
# Recipe, model, slice, overrides, programs.
RUNS = {
    "35b": ("qwen35_35b_gsm8k", "35B-A3B", "v5p-64", [], RL | {"score"}),
    "128k": ("qwen35_35b_sft_128k", "35B-A3B", "v5p-32", [], TRAINING),
    "35b_extras": ("qwen35_35b_gsm8k", "35B-A3B", "v5p-64", EXTRAS, RL | {"teacher", "tower"}),
    "0.8b": ("qwen35_0.8b_gsm8k", "0.8B", "v6e-8", [], RL),
    "35b_lora": ("qwen35_35b_gsm8k_lora", "35B-A3B", "v6e-8", ["mesh.expert=4"], RL | {"score"}),
}
IN_CI = ("35b", "128k", "35b_extras")
FORWARD = {"gdn_forward", "splash_mha_fwd", "gmm"}
KERNELS = {
    "gradient": FORWARD | {"gdn_backward", "splash_mha_dq", "splash_mha_dkv"},
    "score": FORWARD,
    "teacher": FORWARD,
    "prefill": {"gdn_forward", "paged_attention", "gmm"},
    "decode": {"gdn_", "paged_attention", "decode_experts"},
}


@pytest.fixture
def laid_out(test_data, tmp_path):
    def laid_out(run):
        recipe, size, target, overrides, _ = RUNS[run]
        shutil.copyfile(test_data / f"configs/Qwen3.5-{size}/config.json", tmp_path / "config.json")
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(PIXELS))
        overrides = [each.format(model=tmp_path) for each in ["model.path={model}", *overrides]]
        config, target = read_config(Config, recipe, overrides), parse_target(target)
        architecture = read_architecture(tmp_path / "config.json")
        model = model_of(config, architecture, "tpu", drafts=config.rollout.draft_tokens > 0)
        with_chosen_passes = plan_of(config, target, KINDS[kind_of(config)].workload(config)).workload
        return lay_out(with_chosen_passes, model, target), target

    return laid_out


def programs_of(layout, devices):
    placement = place(layout.workload, layout.model, devices)
    return Programs(layout.workload, layout.model, placement, (0, 1), str, least_caches=True).lower()


def test_no_recipe_for_a_tpu_is_left_out():
    firsts = {path.stem: path.read_text().partition("\n")[0] for path in (ROOT / "configs").glob("*.yml")}
    named = {(recipe, found[1]) for recipe, line in firsts.items() if (found := re.search(r"TPU (v\w+-\d+)", line))}
    assert named == {(RUNS[run][0], RUNS[run][2]) for run in IN_CI}


@pytest.mark.slow
@pytest.mark.parametrize("run", [pytest.param(run, marks=[pytest.mark.ci] * (run in IN_CI)) for run in RUNS])
def test_every_program_lowers_with_kernels_that_tile_and_fit(laid_out, run):
    layout, target = laid_out(run)
    absent = set() if layout.model.architecture.moe else {"gmm", "decode_experts"}
    names = set()
    with pretended_slice(target.chip.name, target.chips) as devices:
        for name, program in programs_of(layout, devices):
            names.add(name)
            kernels = program.kernels
            called = " ".join(map(kernel_name, kernels))
            assert {each for each in KERNELS.get(name, set()) - absent if each not in called} == set(), name
            for kernel in kernels:
                check_tiles(kernel)
                check_memory(kernel, target.chip.name)
    assert names == RUNS[run][-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "names"),
    [
        ("35b", {"gradient", "sync"}),
        ("128k", {"gradient"}),
        ("35b", {"update", "score", "copy", "decode"}),
        ("35b_extras", {"teacher", "tower", "prefill"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(sorted(value)),
)
def test_no_chip_holds_what_should_be_split(laid_out, run, names):
    layout, target = laid_out(run)
    left = set(names)
    with pretended_slice(target.chip.name, target.chips) as devices:
        programs = programs_of(layout, devices)
        while left:
            name, program = next(programs)
            if name in left:
                check_buffers(name, program.partitioned(), layout)
                left.remove(name)


def gathered_experts(model, _):
    stacks = [weight for weight in jax.tree.leaves(model) if weight.ndim == 4 and weight.shape[1] == 256]
    return jax.lax.with_sharding_constraint(stacks[0][0], P())


def gathered_row(model, batch):
    return jax.lax.with_sharding_constraint(model._embed(batch.tokens), P())


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "message"), [(gathered_experts, "all experts"), (gathered_row, "a whole row")])
def test_the_check_of_buffers_sees_a_program_that_gathers_too_much(laid_out, fault, message):
    layout, target = laid_out("128k")
    with pretended_slice("v5p", target.chips) as devices:
        mesh = place(layout.workload, layout.model, devices).trainer
        batch = shaped_rows(layout.workload.example_batch(layout.model.architecture, 2), mesh)
        text = lower(jax.jit(fault), mesh, placed_for_training(layout.model, mesh), batch).partitioned()
    with pytest.raises(AssertionError, match=message):
        check_buffers("fault", text, layout)


@pytest.mark.parametrize("shape", ["bf16[262144,2048]", "f32[2048,248320,2]", "bf16[10,131072,2048]"])
def test_the_check_of_buffers_goes_by_size_whatever_the_shape(laid_out, shape):
    with pytest.raises(AssertionError, match="a whole row"):
        check_buffers("fault", f"%x = {shape} broadcast(%y)", laid_out("128k")[0])


@pytest.mark.parametrize(
    ("program", "result", "message"),
    [
        ("sync", "bf16[1,256,2048,1024]{3,2,1,0} all-gather(", "all experts"),
        ("decode", "(f32[8,62080]{1,0}, f32[8,248320]{1,0}) all-gather-start(", "logits"),
        ("decode", "f32[8,1940,128]{2,1,0} all-gather(", "logits"),
        ("prefill", "bf16[248320,2048]{1,0} all-gather(", "embedding"),
        ("decode", "f32[32,8,128,128]{3,2,1,0} all-gather(", "a cache"),
        ("decode", "bf16[8,4,1024,256]{3,2,1,0} all-reduce(", "a cache"),
    ],
)
def test_the_check_of_buffers_sees_each_collective(laid_out, program, result, message):
    with pytest.raises(AssertionError, match=f"{program}: .*{message}"):
        check_buffers(program, f"%x = {result}%y)", laid_out("35b")[0])


def planted_kernel(block=(256, 256), copied=(8, 128), table=8, limit=None):
    """A kernel that passes every check with these defaults. It is only traced, so Pallas itself checks nothing."""

    def body(_table, x, far, out, buffer):
        pltpu.sync_copy(far.at[pl.ds(0, copied[0]), pl.ds(0, copied[1])], buffer)
        out[...] = x[...]

    spec = pl.BlockSpec(block, lambda step, _: (step, 0))
    x = jax.ShapeDtypeStruct((8192, 2048), jnp.float32)
    grid = pltpu.PrefetchScalarGridSpec(
        1, (2,), [spec, pl.BlockSpec(memory_space=pl.ANY)], spec, [pltpu.VMEM(copied, x.dtype)]
    )
    call = pl.pallas_call(body, x, grid_spec=grid, compiler_params=pltpu.CompilerParams(vmem_limit_bytes=limit))
    [kernel] = Program(None, jax.make_jaxpr(call)(jax.ShapeDtypeStruct((table,), jnp.int32), x, x).jaxpr, None).kernels
    return kernel


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"block": (256, 192)}, "not whole tiles"),
        ({"block": (12, 256)}, "not whole tiles"),
        ({"copied": (8, 64)}, "not whole tiles"),
        ({"block": (512, 2048)}, "may use 16.0"),
        ({"block": (512, 2048), "limit": 18 * MIB}, "may use 18.0"),
        ({"limit": 96 * MIB}, "more than a v5p has"),
        ({"table": 300_000}, "scalar memory"),
    ],
    ids=str,
)
def test_the_checks_of_kernels_see_each_fault(fault, message):
    checks = check_tiles, partial(check_memory, chip="v5p")
    for check in checks:
        check(planted_kernel())
    with pytest.raises(AssertionError, match=message):
        for check in checks:
            check(planted_kernel(**fault))
