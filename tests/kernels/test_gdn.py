from dataclasses import replace
from functools import partial

import jax
import jax.extend
import numpy as np
import pytest

from kernels_pallas import gated_delta_rule
from kernels_pallas.gdn import gated_delta_step
from tests.kernels.gdn_cases import (
    INPUTS,
    OTHER_SHAPES,
    SAME_SHAPE,
    assert_matches,
    assert_step_matches,
    make_case,
    oracle,
    random_case,
    run,
    unnormalized,
)

SMALL_HEADS = {"key_size": 16, "value_size": 24}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", INPUTS)
def test_the_oracles_gradient_is_the_slope_of_its_outputs(name):
    case = replace(
        random_case("float64", length=6, key_heads=2, key_size=4, value_size=3),
        segment_ids=np.int32([[0, 1, 1, 0, 1, 1], [1, 1, 2, 2, 2, 0]]),
    )
    direction = np.random.default_rng(2).normal(size=getattr(case, name).shape)

    def loss(distance):
        moved = oracle(replace(case, **{name: getattr(case, name) + distance * direction}))
        return np.vdot(moved["output"], case.d_output) + np.vdot(moved["final_state"], case.d_final_state)

    slope = (loss(1e-6) - loss(-1e-6)) / 2e-6
    assert np.vdot(case.expected[f"d_{name}"], direction) == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize("backend", ["reference", "xla"])
@pytest.mark.parametrize("name", SAME_SHAPE)
def test_hard_inputs(name, backend):
    assert_matches(make_case(name, **SMALL_HEADS), backend)


@pytest.mark.parametrize("backend", [slow("reference"), "xla"])
@pytest.mark.parametrize("name", [n if n in ("ratio_3", "slow_decay_2000") else slow(n) for n in OTHER_SHAPES])
def test_other_shapes(name, backend):
    assert_matches(make_case(name, **SMALL_HEADS), backend)


@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16")])
@pytest.mark.parametrize("name", SAME_SHAPE)
def test_the_longer_chunks_of_larger_heads(name, dtype):
    assert_matches(make_case(name, dtype, key_size=48, value_size=8), "xla")


@pytest.mark.parametrize("name", [name if name == "edges_63_64_65" else slow(name) for name in SAME_SHAPE])
def test_the_longest_chunks_of_full_size_heads_in_bf16(name):
    assert_matches(make_case(name, "bfloat16", key_size=128, value_size=8), "xla")


def test_a_turn_of_each_loop_has_two_matmuls():
    inputs = random_case("bfloat16", length=1024, key_size=128, value_size=8).inputs[:5]
    gradient = jax.grad(lambda *inputs: gated_delta_rule(*inputs, backend="xla")[0].sum().astype(float), range(5))

    def equations(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from equations(inner)

    loops = [each.params for each in equations(jax.make_jaxpr(gradient)(*inputs)) if each.primitive.name == "scan"]
    assert [(loop["length"], str(loop["jaxpr"]).count("dot_general")) for loop in loops] == [(8, 2), (8, 2)]


def test_the_norm_of_queries_and_keys():
    assert_matches(unnormalized(make_case("padding_between", **SMALL_HEADS)), "xla")


def test_a_segment_is_blind_to_the_one_before():
    case = make_case("edges_63_64_65", **SMALL_HEADS)
    first = case.segment_ids == 1
    louder = replace(case, v=np.where(first[..., None, None], 1e6 * case.v, case.v), state=1e6 * case.state)
    before, after = run(case, "xla"), run(louder, "xla")
    np.testing.assert_array_equal(after["output"][~first], before["output"][~first])
    np.testing.assert_array_equal(after["final_state"], before["final_state"])


def test_padding_outputs_zeros_and_keeps_the_state():
    case = make_case("all_padding_row", **SMALL_HEADS)
    results = run(case, "xla")
    assert not results["output"][0].any()
    np.testing.assert_array_equal(results["final_state"][0], case.state[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_steps_follow_the_recurrence(dtype):
    case = random_case(dtype, length=2000, batch=1, key_heads=2, **SMALL_HEADS)
    assert_step_matches(jax.jit(gated_delta_step), replace(case, g=np.full_like(case.g, -1e-4)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.zeros((2, 5, 4))}, r"q must be \[B, T, Hk, K\]"),
        ({"v": np.zeros((2, 0, 4, 3))}, "none empty"),
        ({"v": np.zeros((2, 5, 3, 3))}, "3 value heads are not a multiple of 2 key heads"),
        ({"k": np.zeros((2, 5, 2, 8))}, "k has shape"),
        ({"v": np.zeros((2, 6, 4, 3))}, "v has shape"),
        ({"g": np.zeros((2, 5, 2))}, "g has shape"),
        ({"beta": np.zeros((2, 5))}, "beta has shape"),
        ({"segment_ids": np.ones((1, 5), int)}, "segment_ids has shape"),
        ({"initial_state": np.zeros((2, 4, 3, 4))}, "initial_state has shape"),
        ({"backend": "triton"}, "unknown backend 'triton'; choose auto, reference, xla, tpu, gpu"),
    ],
)
def test_bad_arguments_are_named(change, message):
    case = random_case(length=5, key_heads=2, key_size=4, value_size=3)
    with pytest.raises(ValueError, match=message):
        gated_delta_rule(**dict(zip(INPUTS[:5], case.inputs, strict=False)) | change)
