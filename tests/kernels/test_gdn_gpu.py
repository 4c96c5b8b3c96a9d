"""The Hopper kernels: interpreted on CPU, lowered for CUDA, and run on a card under the `gpu` marker."""

from dataclasses import fields, replace
from functools import partial

import jax
import numpy as np
import pytest

from kernels_pallas.gdn import gated_delta_step
from kernels_pallas.target import current_target
from tests.kernels.gdn_cases import (
    CASES,
    TOLERANCE,
    assert_step_matches,
    make_case,
    random_case,
    run,
    unnormalized,
)

step = jax.jit(partial(gated_delta_step, backend="gpu"), donate_argnums=5)


def norm_error(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_close(case, copies=1):
    """Outputs and gradients, with the batch repeated `copies` times. Padding must get exact zeros."""
    arrays = {f.name: x for f in fields(case) if isinstance(x := getattr(case, f.name), np.ndarray)}
    results = run(replace(case, **{name: np.concatenate([x] * copies) for name, x in arrays.items()}), "gpu")
    errors = {}
    for name, expected in case.expected.items():
        first, *others = np.split(results[name], copies)
        errors[name] = norm_error(first, expected)
        assert all(np.array_equal(first, other) for other in others), f"{name} differs between equal rows"
        if case.segment_ids is not None and "state" not in name:
            assert not first[case.segment_ids == 0].any(), name
    assert all(error < TOLERANCE["bfloat16"] for error in errors.values()), errors


def with_norms(case):
    """The kernels never round the unit vectors, and given FP32 the oracle does not either."""
    case = unnormalized(case)
    return replace(case, q=case.q.astype(np.float32), k=case.k.astype(np.float32))


def with_betas(*choices):
    case = random_case("bfloat16")
    return replace(case, beta=np.random.default_rng(2).choice(np.float32(choices), case.beta.shape))


def scaled(factor):
    case = random_case("bfloat16")
    return replace(
        case, **{name: (getattr(case, name) * factor).astype(case.q.dtype) for name in ("q", "v", "d_output")}
    )


# FP16 and a division by beta appear inside the kernels; neither may show.
OWN_CASES = {
    "extreme_betas": partial(with_betas, 0, 1e-9, 1e-4, 2**-7, 0.01, 1, 1.9),
    "tiny_betas": lambda: replace(with_betas(1e-6, 1e-5), state=np.zeros((2, 2, 128, 128), np.float32)),
    "tiny_values": partial(scaled, 2.0**-20),
    "huge_values": partial(scaled, 2.0**20),
    "small_heads": partial(make_case, "padding_between", "bfloat16", key_size=32, value_size=64),
    "float32": partial(make_case, "edges_63_64_65", "float32"),
}
ALL_CASES = {name: partial(make_case, name, "bfloat16") for name in CASES} | OWN_CASES


@pytest.mark.gpu
class TestOnACard:
    @pytest.fixture(autouse=True)
    def card(self):
        if not current_target().is_hopper:
            pytest.skip("no Hopper GPU: run with JAX_PLATFORMS=cuda on an H100 or H200")

    # With 70 copies there are more sequences than cores, so the sweeps take their other tiling and the rest loop.
    @pytest.mark.parametrize("name", ALL_CASES)
    @pytest.mark.parametrize("copies", [1, 70])
    def test_hard_inputs(self, name, copies):
        assert_close(ALL_CASES[name](), copies)

    @pytest.mark.parametrize("name", ["repeated_key", "mixed_decay", "padding_between", "ratio_3"])
    @pytest.mark.parametrize("copies", [1, 70])
    def test_hard_inputs_with_the_norms(self, name, copies):
        assert_close(with_norms(ALL_CASES[name]()), copies)

    @pytest.mark.parametrize("shape", [{"ratio": 1}, {"ratio": 4}, {"key_size": 32, "value_size": 32}], ids=str)
    def test_steps(self, shape):
        assert_step_matches(step, random_case("bfloat16", length=3, key_heads=2, **shape))

    def test_2000_steps_of_slow_decay(self):
        assert_step_matches(step, make_case("slow_decay_2000", "bfloat16"))
