import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.softmax_terms import prepare
from tests.kernels.backends import lower_for_hopper, on_gpu, random_arrays, shaped

TEMPERATURE = 0.7


def with_shift(backend):
    def run(hidden, head, targets, shift):
        target_logit, terms = prepare(hidden, head, targets, TEMPERATURE, backend=backend)
        return target_logit, terms(shift)

    return run


# (tokens, vocabulary, hidden size): whole tiles; a vocabulary that ends inside a tile; nothing aligned.
SHAPES = [(256, 512, 128), (300, 584, 64), (3, 21, 24)]
# The 0.8B's head, and an eighth of the 35B's.
FULL_SIZES = [(1024, 248_320, 1024), (1024, 31_040, 2048)]


@pytest.mark.parametrize(
    ("backend", "shape"),
    [(backend, shape) for backend in ("xla", "gpu") for shape in SHAPES]
    + [on_gpu("gpu", shape, id=f"card-{shape}") for shape in SHAPES + FULL_SIZES],
    ids=str,
)
# Below zero, a padding column's logit of 0 would outweigh the real ones.
@pytest.mark.parametrize("offset", [0, -40])
def test_the_terms_equal_float64(backend, shape, offset):
    tokens, vocabulary, size = shape
    hidden, head = random_arrays("bfloat16", (tokens, size), (vocabulary, size))
    hidden /= 2 ** round(np.log2(size) / 2)
    hidden[:, 0], head[:, 0] = offset, 1
    # The first and last rows, then another shard's on either side, then rows all over the tiles.
    targets = np.r_[0, vocabulary - 1, vocabulary, -1, np.arange(tokens) * 37 % vocabulary][:tokens]
    logits, is_target = hidden @ head.T / TEMPERATURE, np.arange(vocabulary) == targets[:, None]
    shift = np.float32(offset / TEMPERATURE + np.linspace(-20, 20, tokens))
    numerators = np.exp(logits - shift[:, None])

    target_logit, terms = jax.jit(with_shift(backend))(jnp.bfloat16(hidden), jnp.bfloat16(head), targets, shift)

    close = {"rtol": 2e-5, "atol": 2e-5}
    np.testing.assert_allclose(target_logit, logits.sum(-1, where=is_target), **close)
    np.testing.assert_allclose(terms.peak, logits.max(-1), **close)
    np.testing.assert_allclose(shift + np.log(terms.total), shift + np.log(numerators.sum(-1)), **close)
    np.testing.assert_allclose(terms.weighted / terms.total, np.average(logits, -1, numerators), **close)
    assert terms.numerators.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(terms.numerators), np.where(is_target, 0, numerators), rtol=5e-3)


@pytest.mark.parametrize(("tokens", "vocabulary", "size"), FULL_SIZES)
def test_lowers_for_hopper(tokens, vocabulary, size):
    inputs = (
        shaped(tokens, size),
        shaped(vocabulary, size),
        shaped(tokens, dtype="int32"),
        shaped(tokens, dtype="float32"),
    )
    assert "mosaic_gpu" in lower_for_hopper(with_shift("auto"), *inputs)
