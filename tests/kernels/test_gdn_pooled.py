"""Decode steps on states that lie in a pool, against the float64 recurrence."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.gdn import close_states, gated_delta_step, open_states, steps_in_pool
from kernels_pallas.gdn.pooled import WRITE_EVERY
from tests.kernels.backends import lower_for_hopper, on_gpu, on_tpu, shaped, slow, targeting
from tests.kernels.gdn_cases import TOLERANCE, make_case, random_case, relative_error

pytestmark = pytest.mark.usefixtures("hopper_interpreter")


def assert_follows(case, backend, pauses=0):
    """The last row starts `pauses` steps late, and the others wait for it at the end. Two more rows are padding."""
    step = jax.jit(partial(gated_delta_step, backend=backend), donate_argnums=5)
    rows, length = case.v.shape[:2]
    places = np.array([*range(2 * rows, 0, -2), 0, 0])
    first = np.full((2 * rows + 2, *case.state.shape[1:]), 7, np.float32)
    first[places[:rows]] = case.state
    state = open_states(jnp.asarray(first), jnp.asarray(places), case.k.dtype, backend)
    if backend == "gpu":  # Entries that are not in use may hold anything.
        state = state._replace(**{name: getattr(state, name) * np.nan for name in ("keys", "corrections", "decays")})

    def delayed(x):
        x = np.pad(x, [(0, 2), (0, pauses), *[(0, 0)] * (x.ndim - 2)])
        x[rows - 1] = np.roll(x[rows - 1], pauses, axis=0)
        return x

    inputs, outputs = [delayed(np.asarray(x)) for x in case.inputs[:5]], []
    for t in range(length + pauses):
        output, state = step(*(x[:, t] for x in inputs), state)
        outputs.append(np.asarray(output))
        if backend == "gpu" and t == WRITE_EVERY - 2:
            np.testing.assert_array_equal(state.pool, first)
    assert relative_error(np.stack(outputs, 1), delayed(case.expected["output"])) < TOLERANCE["bfloat16"]
    pool = np.asarray(jax.jit(close_states)(state, first, places))
    assert relative_error(pool[places[:rows]], case.expected["final_state"]) < TOLERANCE["float32"]
    assert (np.delete(pool, places[:rows], axis=0) == 7).all()


SMALL, LARGE = {"key_size": 32, "value_size": 32, "ratio": 2}, {"key_size": 128, "value_size": 128, "ratio": 2}
ON_CPU = [("xla", SMALL), ("tpu", SMALL), ("gpu", SMALL), slow("gpu", LARGE), slow("tpu", LARGE)]


@pytest.mark.parametrize(
    ("backend", "shape"), [*ON_CPU, on_gpu("gpu", SMALL), on_gpu("gpu", LARGE), on_tpu("tpu", LARGE)]
)
def test_rows_that_pause_and_end_between_two_writes(backend, shape):
    assert_follows(random_case("bfloat16", length=WRITE_EVERY + 3, key_heads=2, **shape), backend, pauses=2)


@pytest.mark.gpu
def test_2000_steps_of_slow_decay():
    assert_follows(make_case("slow_decay_2000", "bfloat16"), "gpu")


def one_step(pool, places, *token):
    output, state = gated_delta_step(*token, open_states(pool, places, jnp.bfloat16))
    return output, close_states(state, pool, places)


TOKEN = *[shaped(64, 16, 128)] * 2, shaped(64, 32, 128), *[shaped(64, 32, dtype="float32")] * 2
ARGUMENTS = shaped(300, 32, 128, 128, dtype="float32"), shaped(64, dtype="int32"), *TOKEN


def test_hoppers_kernels_lower_with_the_pool_in_place():
    text = lower_for_hopper(one_step, *ARGUMENTS)
    assert text.count("output_operand_alias<") == 4 + 1 and "stablehlo.gather" not in text


def test_the_tpus_kernel_lowers_with_the_pool_in_place():
    with targeting("tpu", "TPU v5"):
        text = jax.jit(one_step).trace(*ARGUMENTS).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("output_operand_alias<") == 1 and "stablehlo.gather" not in text


def test_hopper_works_on_a_copy_of_states_that_need_padding():
    with targeting():
        assert steps_in_pool(128, 128, jnp.bfloat16)
        assert not steps_in_pool(128, 128, jnp.bfloat16, "xla") and not steps_in_pool(16, 32, jnp.bfloat16)
