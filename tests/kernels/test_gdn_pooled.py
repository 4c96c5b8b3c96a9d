"""Decode steps on states that lie in a pool, against the float64 recurrence."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.gdn import gated_delta_step
from kernels_pallas.gdn.pooled import close_states, open_states
from tests.kernels.backends import on_tpu, shaped, slow, targeting
from tests.kernels.gdn_cases import TOLERANCE, random_case, relative_error


def assert_follows(case, backend, pauses=0):
    """The last row starts `pauses` steps late, and the others wait for it at the end. Two more rows are padding."""
    step = jax.jit(partial(gated_delta_step, backend=backend), donate_argnums=5)
    rows, length = case.v.shape[:2]
    places = np.array([*range(2 * rows, 0, -2), 0, 0])
    first = np.full((2 * rows + 2, *case.state.shape[1:]), 7, np.float32)
    first[places[:rows]] = case.state
    state = open_states(jnp.asarray(first), jnp.asarray(places), case.k.dtype, backend)

    def delayed(x):
        x = np.pad(x, [(0, 2), (0, pauses), *[(0, 0)] * (x.ndim - 2)])
        x[rows - 1] = np.roll(x[rows - 1], pauses, axis=0)
        return x

    inputs, outputs = [delayed(np.asarray(x)) for x in case.inputs[:5]], []
    for t in range(length + pauses):
        output, state = step(*(x[:, t] for x in inputs), state)
        outputs.append(np.asarray(output))
    assert relative_error(np.stack(outputs, 1), delayed(case.expected["output"])) < TOLERANCE["bfloat16"]
    pool = np.asarray(jax.jit(close_states)(state, first, places))
    assert relative_error(pool[places[:rows]], case.expected["final_state"]) < TOLERANCE["float32"]
    assert (np.delete(pool, places[:rows], axis=0) == 7).all()


SMALL, LARGE = {"key_size": 32, "value_size": 32, "ratio": 2}, {"key_size": 128, "value_size": 128, "ratio": 2}


@pytest.mark.parametrize(
    ("backend", "shape"), [("xla", SMALL), ("tpu", SMALL), slow("tpu", LARGE), on_tpu("tpu", LARGE)]
)
def test_rows_that_pause(backend, shape):
    assert_follows(random_case("bfloat16", length=5, key_heads=2, **shape), backend, pauses=2)


def one_step(pool, places, *token):
    output, state = gated_delta_step(*token, open_states(pool, places, jnp.bfloat16))
    return output, close_states(state, pool, places)


TOKEN = *[shaped(64, 16, 128)] * 2, shaped(64, 32, 128), *[shaped(64, 32, dtype="float32")] * 2
ARGUMENTS = shaped(300, 32, 128, 128, dtype="float32"), shaped(64, dtype="int32"), *TOKEN


def test_the_tpus_kernel_lowers_with_the_pool_in_place():
    with targeting("tpu", "TPU v5"):
        text = jax.jit(one_step).trace(*ARGUMENTS).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("output_operand_alias<") == 1 and "stablehlo.gather" not in text
