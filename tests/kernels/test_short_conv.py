import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.short_conv import short_conv
from tests.kernels.backends import assert_close, lower_for_hopper, on_gpu, random_arrays, shaped

pytestmark = pytest.mark.usefixtures("hopper_interpreter")

TOLERANCE = {"float32": 1e-5, "bfloat16": 3e-3}


def oracle(x, taps, segment_ids, grad):
    """Token by token, in float64."""
    output, x_grad, tap_grad = np.zeros_like(x), np.zeros_like(x), np.zeros_like(taps)
    for row, token in np.ndindex(segment_ids.shape):
        backs = [n for n in range(min(len(taps), token + 1)) if segment_ids[row, token - n] == segment_ids[row, token]]
        total = sum(x[row, token - n] * taps[-1 - n] for n in backs)
        gate = 1 / (1 + np.exp(-total))
        output[row, token], slope = total * gate, grad[row, token] * gate * (1 + total * (1 - gate))
        for n in backs:
            x_grad[row, token - n] += slope * taps[-1 - n]
            tap_grad[-1 - n] += slope * x[row, token - n]
    return output, x_grad, tap_grad


def with_gradients(widths, backend):
    def run(x, taps, segment_ids, grad, *tail):
        def joined(x, taps, tail=None):
            return jnp.concatenate(short_conv(x, taps, segment_ids, widths, tail=tail, backend=backend), axis=-1)

        output, pull_back = jax.vjp(joined, x, taps, *tail)
        return output, *pull_back(grad)

    return run


each_backend = pytest.mark.parametrize(
    ("backend", "dtype"), [("xla", "float32"), ("gpu", "bfloat16"), on_gpu("gpu", "bfloat16", id="card")]
)


@each_backend
@pytest.mark.parametrize(("groups", "widths", "last"), [(8, (128, 128, 256), 1), (3, (8, 8, 24), 20)])
def test_outputs_and_gradients_equal_the_oracle(backend, dtype, groups, widths, last):
    # Segments of 1 to 3 tokens, edges at 63, 64 and 65, and a row that is one segment.
    packed = np.repeat(np.arange(8), [1, 2, 3, 57, 1, 1, 62, last])
    segment_ids = np.stack([packed, np.ones_like(packed)])
    shape = (*segment_ids.shape, groups, sum(widths))
    x, taps, grad = random_arrays(dtype, shape, (4, *shape[2:]), shape)
    run = jax.jit(with_gradients(widths, backend))
    *got, tap_grad = run(jnp.asarray(x, dtype), jnp.asarray(taps, "float32"), segment_ids, jnp.asarray(grad, dtype))
    expected = oracle(x, taps, segment_ids, grad)
    assert_close([*got, tap_grad.astype(dtype)], expected, dtype, TOLERANCE)


@each_backend
@pytest.mark.parametrize(
    ("groups", "widths", "length", "size"), [(8, (128, 128, 256), 128, 4), (3, (8, 8, 24), 2, 4), (1, (8,), 70, 11)]
)
def test_a_tail_acts_as_the_tokens_before_the_first_segment(backend, dtype, groups, widths, length, size):
    # The first segment is one token, two tokens, or the row.
    segment_ids, history = 1 + (np.arange(length) >= np.array([[1], [2], [length]])), size - 1
    shape = (3, history + length, groups, sum(widths))
    whole, taps, grad = random_arrays(dtype, shape, (size, *shape[2:]), shape)
    grad[:, :history] = 0
    output, whole_grad, tap_grad = oracle(whole, taps, np.pad(segment_ids, ((0, 0), (history, 0)), "edge"), grad)
    x, grad, tail = (jnp.asarray(a, dtype) for a in (whole[:, history:], grad[:, history:], whole[:, :history]))
    got = jax.jit(with_gradients(widths, backend))(x, jnp.asarray(taps, "float32"), segment_ids, grad, tail)
    got = got[0], jnp.concatenate([got[3], got[1]], axis=1), got[2].astype(dtype)
    assert_close(got, (output[:, history:], whole_grad, tap_grad), dtype, TOLERANCE)


@pytest.mark.parametrize("tail", [[], [shaped(4, 3, 16, 512)]], ids=["", "tail"])
def test_lowers_for_hopper(tail):
    x, taps, ids = shaped(4, 2048, 16, 512), shaped(4, 16, 512, dtype="float32"), shaped(4, 2048, dtype="int32")
    assert "mosaic_gpu" in lower_for_hopper(with_gradients((128, 128, 256), "auto"), x, taps, ids, x, *tail)
