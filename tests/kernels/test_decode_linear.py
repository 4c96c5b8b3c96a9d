"""Hopper's linear layers for a few tokens, against float64 NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.decode_linear import accepts, decode_linear
from tests.kernels.backends import lower_for_hopper, on_gpu, random_arrays, shaped, slow, targeting
from tests.kernels.gdn_cases import relative_error

# (tokens, inputs, each weight's outputs)
RELEASED = [(16, 1024, (6144, 2048, 16, 16)), (8, 3584, (1024,)), (32, 2560, (9216, 9216, 8, 8)), (64, 9216, (2560,))]


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [(5, 256, (64, 8)), slow(16, 1024, (192, 24)), *(on_gpu(*case) for case in RELEASED)],
)
def test_each_product_is_rounded_once(tokens, inputs, outputs):
    x, *weights = random_arrays("bfloat16", (tokens, inputs), *((count, inputs) for count in outputs))
    products = decode_linear(x.astype(jnp.bfloat16), [weight.astype(jnp.bfloat16) for weight in weights])
    for product, weight in zip(products, weights, strict=True):
        assert product.dtype == jnp.bfloat16
        np.testing.assert_allclose(np.asarray(product, np.float64), x @ weight.T, rtol=2**-8, atol=2e-3)


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(3, 256, 64), on_gpu(32, 2048, 256)])
def test_an_fp32_weight_is_not_rounded(tokens, inputs, outputs):
    [x], [weight] = random_arrays("bfloat16", (tokens, inputs)), random_arrays("float32", (outputs, inputs))
    weight = weight[:, ::-1]
    [product] = decode_linear(x.astype(jnp.bfloat16), [weight.astype(np.float32)])
    assert relative_error(product, x @ weight.T) < 1e-6


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [RELEASED[0], *(slow(*case) for case in RELEASED[1:])])
def test_released_sizes_lower_to_one_kernel(tokens, inputs, outputs):
    arguments = shaped(tokens, inputs), [shaped(count, inputs) for count in outputs]
    with targeting():
        assert accepts(*arguments)
    assert lower_for_hopper(decode_linear, *arguments).count("mosaic_gpu_v2") == 1


def test_what_it_leaves_to_xla():
    with targeting():
        assert not accepts(shaped(65, 128), [shaped(64, 128)])
        assert not accepts(shaped(8, 192), [shaped(64, 192)])
        assert not any(accepts(shaped(8, 128), [shaped(outputs, 128)]) for outputs in (1, 96))
        assert not accepts(shaped(8, 128, dtype="float32"), [shaped(64, 128, dtype="float32")])
    with targeting("tpu", "TPU v5"):
        assert not accepts(shaped(8, 128), [shaped(64, 128)])
