"""The 8-bit products against a float64 model of the formats, which lists E4M3's values and picks the nearest."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.fp8 import quantize, quantized_matmul
from kernels_pallas.grouped_matmul import grouped_matmul
from tests.kernels import backends
from tests.kernels.backends import on_gpu, shaped, slow
from tests.kernels.test_grouped_matmul import ROWS, SIZES, model_shapes, oracle, with_gradients

FORMATS = ["fp8", "mxfp8"]
# Eight subnormals, then 3 bits of mantissa under each exponent. The last code is NaN.
E4M3 = np.array([m * 2.0**-9 for m in range(8)] + [(8 + m) * 2.0 ** (e - 9) for e in range(15) for m in range(8)])[:-1]
TOLERANCE = {"float32": 2e-6, "bfloat16": 2**-8}


def rounded(x, quantization):
    """Along the last axis."""
    size = 32 if quantization == "mxfp8" else x.shape[-1]
    blocks = []
    for block in np.split(x, range(size, x.shape[-1], size), -1):
        scale = 2.0 ** np.ceil(np.log2(np.maximum(np.abs(block).max(-1, keepdims=True) / E4M3[-1], 2.0**-126)))
        magnitude = np.abs(block) / scale
        above = np.searchsorted(E4M3, magnitude).clip(1, len(E4M3) - 1)
        lead = 2 * magnitude - E4M3[above] - E4M3[above - 1]
        # A tie goes to the even code.
        blocks.append(np.sign(block) * scale * E4M3[above - ((lead < 0) | ((lead == 0) & (above % 2 == 1)))])
    return np.concatenate(blocks, -1)


def hard_rows():
    edges = np.concatenate([E4M3, (E4M3[1:] + E4M3[:-1]) / 2])
    tops = np.float32([448, np.nextafter(np.float32(448), np.float32(449)), 256, 511.9, 3e38, 1e-30])
    wide = np.random.default_rng(0).normal(size=len(edges)) * 10.0 ** np.linspace(-12, 12, len(edges))
    return np.float32([edges, -edges[::-1], wide, 0 * edges, *(edges / 448 * top for top in tops)])


@pytest.mark.parametrize("quantization", FORMATS)
@pytest.mark.parametrize("device", ["cpu", on_gpu("card")])
def test_ties_zeros_and_extremes_round_exactly_as_the_format_says(quantization, device):
    x = hard_rows()
    got = jax.jit(lambda x: quantize(x, quantization).restored(x))(x)
    np.testing.assert_array_equal(got, rounded(x.astype(np.float64), quantization))


@pytest.mark.parametrize("quantization", FORMATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_so(quantization, bad):
    x = jnp.ones((2, 32)).at[0, 3].set(bad)
    finite = np.isfinite(jax.jit(quantized_matmul, static_argnums=2)(x, jnp.ones((2, 32)), quantization))
    assert finite.tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize("quantization", FORMATS)
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [("float32", (50, 72, 40)), ("bfloat16", (50, 72, 40)), on_gpu("bfloat16", (1024, 2560, 512), id="card")],
    ids=str,
)
def test_a_dense_product_and_its_gradients(quantization, dtype, sizes):
    rows, inner, columns = sizes
    x, weight, grad = backends.random_arrays(dtype, (rows, inner), (columns, inner), (rows, columns))
    x[0], x[:, 1], grad = x[0] * 2**10, x[:, 1] * 2**6, grad * 2.0**-30
    run = jax.jit(with_gradients(lambda x, weight, _: quantized_matmul(x, weight, quantization)))
    actual = run(*(jnp.asarray(each, dtype) for each in (x, weight, grad)), None)
    pairs = (x, weight), (grad, weight.T), (grad.T, x.T)
    backends.assert_close(
        actual, [rounded(a, quantization) @ rounded(b, quantization).T for a, b in pairs], dtype, TOLERANCE
    )


@pytest.mark.parametrize("quantization", FORMATS)
@pytest.mark.parametrize(
    ("backend", "dtype", "inner", "columns"),
    [
        ("xla", "float32", 72, 40),
        slow("gpu", "bfloat16", 72, 40),
        on_gpu("gpu", "bfloat16", 512, 512, id="card"),
        on_gpu("gpu", "bfloat16", 72, 40, id="card-small"),
    ],
)
def test_a_grouped_product_and_its_gradients(quantization, backend, dtype, inner, columns):
    sizes = np.int32(SIZES["ragged"])
    lhs, rhs, grad = backends.random_arrays(dtype, (ROWS, inner), (len(sizes), inner, columns), (ROWS, columns))
    rhs *= 4.0 ** np.arange(len(sizes))[:, None, None] / 1024
    by_column, round_rows = rounded(rhs.swapaxes(1, 2), quantization), partial(rounded, quantization=quantization)
    expected = (
        oracle(round_rows(lhs), by_column.swapaxes(1, 2), grad, sizes)[0],
        oracle(lhs, round_rows(rhs), round_rows(grad), sizes)[1],
        oracle(lhs, rhs, grad, sizes)[2],
    )
    lhs[sizes.sum() :] = grad[sizes.sum() :] = rhs[sizes == 0] = np.nan
    run = jax.jit(with_gradients(partial(grouped_matmul, backend=backend, quantization=quantization)))
    actual = run(*(jnp.asarray(x, dtype) for x in (lhs, rhs, grad)), sizes)
    backends.assert_close(actual, expected, dtype, TOLERANCE)


def test_on_hopper_the_operands_reach_the_products_in_8_bits():
    dense = backends.lower_for_hopper(partial(quantized_matmul, quantization="fp8"), shaped(256, 128), shaped(64, 128))
    assert "(tensor<256x128xf8E4M3FN>, tensor<64x128xf8E4M3FN>) -> tensor<256x64x" in dense
    product = with_gradients(partial(grouped_matmul, quantization="fp8"))
    grouped = backends.lower_for_hopper(product, *model_shapes(131_072, 256, 2048, 1024))
    calls = [line for line in grouped.splitlines() if "custom_call @mosaic_gpu" in line]
    assert sorted("f8E4M3FN>" in call for call in calls) == [False, True, True]


def dense_layer(x, weight, quantization):
    return quantized_matmul(x, weight[0], quantization)


def expert_layer(x, weight, quantization):
    return grouped_matmul(x, weight, jnp.full(len(weight), len(x) // len(weight)), quantization=quantization)


@pytest.mark.parametrize("layer", [dense_layer, expert_layer])
def test_numpy_arrays_need_no_jit(layer):
    x, weight = np.ones((4, 32), np.float32), np.ones((2, 32, 32), np.float32)
    value, gradient = jax.value_and_grad(lambda x: layer(x, weight, "fp8").sum())(x)
    assert value == layer(x, weight, "fp8").sum() == 4 * 32 * 32 and (gradient == 32).all()
