"""The TPU kernels: interpreted on CPU, compiled for v5p and v6e, and run on a chip under the `tpu` marker."""

import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

from kernels_pallas.gdn import gated_delta_rule, gated_delta_step, normalized_delta_rule, tpu
from tests.kernels.gdn_cases import (
    CASES,
    INPUTS,
    OTHER_SHAPES,
    SAME_SHAPE,
    TOLERANCE,
    assert_matches,
    assert_step_matches,
    make_case,
    random_case,
    relative_error,
    unnormalized,
)
from tests.tpu_topology import CHIPS, compile_for, tpu_mesh

DTYPES = ("float32", "bfloat16")
ODD_HEADS = ({"key_size": 16, "value_size": 24}, {"key_size": 160, "value_size": 256})
# (key heads, value heads): the 35B, its share at tensor 4, the 0.8B, the 27B and the 397B.
MODEL_HEADS = ((16, 32), (4, 8), (16, 16), (16, 48), (16, 64))
HARDEST_IN_BF16 = ("repeated_key", "nearly_repeated_key", "strong_then_slow_decay", "padding_between")
slow = partial(pytest.param, marks=pytest.mark.slow)
step = jax.jit(partial(gated_delta_step, backend="tpu"), donate_argnums=5)


@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16")])
@pytest.mark.parametrize("name", SAME_SHAPE)
def test_hard_inputs(name, dtype):
    assert_matches(make_case(name, dtype), "tpu")


@pytest.mark.parametrize("dtype", [slow("float32"), "bfloat16"])
@pytest.mark.parametrize("name", [n if n in HARDEST_IN_BF16 else slow(n) for n in SAME_SHAPE])
def test_hard_inputs_with_the_norm(name, dtype):
    assert_matches(unnormalized(make_case(name, dtype)), "tpu")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OTHER_SHAPES)
def test_other_shapes(name, dtype):
    assert_matches(make_case(name, dtype), "tpu")


@pytest.mark.slow
@pytest.mark.parametrize("sizes", ODD_HEADS, ids=str)
def test_heads_of_any_size(sizes):
    assert_matches(unnormalized(make_case("padding_between", **sizes)), "tpu")


def test_no_races_or_reads_of_unwritten_memory_on_two_cores(capsys, monkeypatch):
    """Two groups of heads, which are padded, over a ragged second chunk. Unwritten memory holds NaN here."""
    monkeypatch.setattr(tpu._scan, "optimize_remat", False)  # jax refuses it beside this interpreter's callbacks.
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)):
        assert_matches(make_case("ratio_3", **ODD_HEADS[0]), "tpu")
        assert_step_matches(step, random_case(length=1))
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [slow("float32"), "bfloat16"])
@pytest.mark.parametrize(
    "shape", [{"ratio": 1}, slow({"ratio": 4, "key_heads": 16}), {"ratio": 3, **ODD_HEADS[0]}], ids=str
)
def test_steps_follow_the_recurrence(shape, dtype):
    assert_step_matches(step, random_case(dtype, length=3, **({"key_heads": 2} | shape)))


def test_2000_steps_of_slow_decay():
    assert_step_matches(step, make_case("slow_decay_2000", "bfloat16", **ODD_HEADS[0]))


def test_an_idle_row_keeps_its_state():
    case = random_case(length=1)
    idle = replace(case, g=0 * case.g, beta=0 * case.beta)
    np.testing.assert_array_equal(step(*(x[:, 0] for x in idle.inputs[:5]), case.state)[1], case.state)


def test_other_dtypes_are_refused():
    case = random_case("float16", length=1)
    with pytest.raises(ValueError, match="bfloat16 or float32 inputs, not float16"):
        gated_delta_rule(*case.inputs[:5], backend="tpu")
    with pytest.raises(ValueError, match="state in float32, not float16"):
        step(*(x[:, 0] for x in case.inputs[:5]), case.state.astype(np.float16))


def as_a_model_calls_it(backend, inputs, cotangents):
    """Gradients through a scan over two halves of the rows, rematerialised, with rows and heads sharded."""
    tokens, states = P("data", None, "tensor"), P("data", "tensor")

    @jax.checkpoint
    @partial(jax.shard_map, in_specs=(states, tokens), out_specs=(states, tokens), check_vma=False)
    def half(state, inputs):
        return gated_delta_rule(*inputs, initial_state=state, backend=backend)[::-1]

    def whole(*inputs):
        halves = [jnp.stack(jnp.split(jax.reshard(x, tokens), 2, axis=1)) for x in inputs[:5]]
        state, outputs = jax.lax.scan(half, jax.reshard(inputs[5], states), halves)
        return jax.reshard((jnp.concatenate(list(outputs), axis=1), state), P())

    return jax.vjp(whole, *inputs)[1](cotangents)


def test_inside_checkpoint_scan_and_shard_map():
    case = random_case(length=20, key_heads=2, ratio=1, **ODD_HEADS[0])
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "tensor"))):
        gradients = jax.jit(partial(as_a_model_calls_it, "tpu"))(case.inputs, (case.d_output, case.d_final_state))
    for name, gradient in zip(INPUTS, gradients, strict=True):
        assert relative_error(gradient, case.expected[f"d_{name}"]) < TOLERANCE["float32"], name


def abstract_inputs(tokens, key_heads, heads, dtype="bfloat16", key_size=128, value_size=128):
    keys = jax.ShapeDtypeStruct((*tokens, key_heads, key_size), dtype)
    values = jax.ShapeDtypeStruct((*tokens, heads, value_size), dtype)
    gates = jax.ShapeDtypeStruct((*tokens, heads), "float32")
    return keys, keys, values, gates, gates, jax.ShapeDtypeStruct((tokens[0], heads, key_size, value_size), "float32")


@pytest.mark.parametrize("chip", ["v5p", slow("v6e")])
def test_the_35b_compiles_on_a_mesh(chip):
    inputs = abstract_inputs((2, 512), 16, 32)
    mesh = tpu_mesh(chip, data=2, tensor=4)
    program = compile_for(mesh, partial(as_a_model_calls_it, "auto"), inputs, (inputs[2], inputs[5])).as_text()
    kernels = re.findall(r"(gdn(?:_[a-z]+)+)\S* = .* custom-call", program)
    assert sorted(kernels) == ["gdn_backward", "gdn_forward", "gdn_forward_saving"]


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "sizes"), [*((h, {}) for h in MODEL_HEADS), *(((2, 4), s) for s in ODD_HEADS)])
def test_every_shape_compiles(heads, sizes, dtype, chip):
    def every_kernel(inputs, token):
        outputs, backward = jax.vjp(normalized_delta_rule, *inputs)
        return gated_delta_rule(*inputs), backward(outputs), gated_delta_step(*token)

    inputs, token = (abstract_inputs(tokens, *heads, dtype, **sizes) for tokens in ((2, 256), (7,)))
    program = compile_for(tpu_mesh(chip), every_kernel, inputs[:5], token).as_text()
    assert program.count('custom_call_target="tpu_custom_call"') == 4


@pytest.mark.parametrize("chip", CHIPS)
def test_the_compiled_step_never_copies_the_state(chip):
    token = abstract_inputs((64,), 16, 32)
    compiled = compile_for(tpu_mesh(chip), gated_delta_step, *token, donate_argnums=5)
    state_bytes, memory = 4 * token[5].size, compiled.memory_analysis()
    assert "gdn_step" in compiled.as_text()
    assert memory.alias_size_in_bytes == state_bytes
    assert memory.temp_size_in_bytes < state_bytes / 10


@pytest.mark.slow
def test_the_bundle_counter_finds_every_kernel():
    tpu_mesh("v6e")  # Skips without libtpu.
    command = [sys.executable, "-m", "benchmarks.tpu_bundles", "gdn", "gdn_decode", "--chip", "v6e"]
    report = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True).stdout
    kernels = re.findall(r"(\w+) +[1-9][\d,]+ bundles", report)
    assert sorted(kernels) == ["gdn_backward", "gdn_forward_saving", "gdn_step"]


@pytest.mark.tpu
class TestOnAChip:
    @pytest.fixture(autouse=True)
    def chip(self):
        if jax.default_backend() != "tpu":
            pytest.skip("no TPU: run with JAX_PLATFORMS=tpu on a TPU host")

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("name", CASES)
    def test_hard_inputs(self, name, dtype):
        assert_matches(make_case(name, dtype), "tpu")
        assert_matches(unnormalized(make_case(name, dtype)), "tpu")

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize(("heads", "sizes"), [*((h, {}) for h in MODEL_HEADS), *(((2, 4), s) for s in ODD_HEADS)])
    def test_every_shape(self, heads, sizes, dtype):
        case = make_case("nearly_repeated_key", dtype, key_heads=heads[0], ratio=heads[1] // heads[0], **sizes)
        assert_matches(case, "tpu")
        assert_matches(unnormalized(case), "tpu")
        assert_step_matches(step, case)

    def test_2000_steps_of_slow_decay(self):
        assert_step_matches(step, make_case("slow_decay_2000", "bfloat16"))
