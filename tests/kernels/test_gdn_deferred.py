"""The decode step that puts off the state's writes, against the float64 recurrence."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.gdn import can_defer, gated_delta_step
from kernels_pallas.gdn.deferred import WRITE_EVERY, defer
from tests.kernels.backends import lower_for_hopper, on_gpu, shaped, slow, targeting
from tests.kernels.gdn_cases import TOLERANCE, make_case, random_case, relative_error

pytestmark = pytest.mark.usefixtures("hopper_interpreter")

step = jax.jit(partial(gated_delta_step, backend="gpu"), donate_argnums=5)


def assert_follows(case, pauses=0):
    """The last row starts `pauses` steps late, and the others wait for it at the end."""
    length, outputs = case.v.shape[1], []
    state = defer(jnp.asarray(case.state), case.k.dtype)
    # Entries that are not in use may hold anything.
    state = state._replace(**{name: getattr(state, name) * np.nan for name in ("keys", "corrections", "decays")})

    def delayed(x):
        x = np.concatenate([x, np.zeros((len(x), pauses, *x.shape[2:]), x.dtype)], axis=1)
        x[-1] = np.roll(x[-1], pauses, axis=0)
        return x

    inputs = [delayed(np.asarray(x)) for x in case.inputs[:5]]
    for t in range(length + pauses):
        output, state = step(*(x[:, t] for x in inputs), state)
        outputs.append(np.asarray(output))
        if t == WRITE_EVERY - 2:
            np.testing.assert_array_equal(state.written, case.state)
    assert relative_error(np.stack(outputs, 1), delayed(case.expected["output"])) < TOLERANCE["bfloat16"]
    assert not state.counts.any()
    assert relative_error(state.written, case.expected["final_state"]) < TOLERANCE["float32"]


SMALL, LARGE = {"key_size": 32, "value_size": 32, "ratio": 2}, {"key_size": 128, "value_size": 128, "ratio": 2}


@pytest.mark.parametrize("shape", [SMALL, slow(LARGE), on_gpu(SMALL, id="card-small"), on_gpu(LARGE, id="card")])
def test_rows_that_write_at_different_steps(shape):
    assert_follows(random_case("bfloat16", length=2 * WRITE_EVERY, key_heads=2, **shape), pauses=3)


@pytest.mark.gpu
def test_2000_steps_of_slow_decay():
    assert_follows(make_case("slow_decay_2000", "bfloat16"))


def test_it_lowers_with_all_four_arrays_in_place():
    state = jax.eval_shape(partial(defer, key_dtype="bfloat16"), shaped(256, 32, 128, 128, dtype="float32"))
    token = *[shaped(256, 16, 128)] * 2, shaped(256, 32, 128), *[shaped(256, 32, dtype="float32")] * 2
    assert lower_for_hopper(gated_delta_step, *token, state).count("output_operand_alias<") == 4


def test_only_hopper_defers_and_only_states_that_need_no_padding():
    state = shaped(1, 1, 128, 128)
    with targeting():
        assert can_defer(state, jnp.bfloat16)
        assert not can_defer(state, jnp.bfloat16, "xla") and not can_defer(shaped(1, 1, 16, 32), jnp.bfloat16)
    with targeting("tpu", "TPU v5"):
        assert not can_defer(state, jnp.bfloat16)
