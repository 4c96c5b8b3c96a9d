import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from maxqwen.ops.logprobs import token_logprobs
from tests.kernels.backends import on_gpu, random_arrays
from tests.models import error, mesh_of


@jax.jit(static_argnames=("remat", "backend"))
def with_gradients(hidden, head, targets, wanted, weights, remat="full", backend="auto"):
    def total(hidden, head):
        logprobs, entropy = token_logprobs(hidden, head, targets, wanted, 0.7, remat, backend)
        return (logprobs * weights).sum(), (logprobs, entropy)

    gradients, values = jax.grad(total, (0, 1), has_aux=True)(hidden, head)
    return *values, *gradients


def oracle(hidden, head, targets, wanted, weights):
    table = log_softmax(hidden @ head.T / 0.7, axis=-1)
    logit_gradient = (wanted * weights)[..., None] * (np.eye(len(head))[targets] - np.exp(table)) / 0.7
    return (
        wanted * np.take_along_axis(table, targets[..., None], -1)[..., 0],
        wanted * -(np.exp(table) * table).sum(-1),
        logit_gradient @ head,
        np.einsum("btv,bth->vh", logit_gradient, hidden),
    )


@pytest.mark.parametrize("axes", [{}, {"fsdp": 2, "tensor": 4}], ids=str)
@pytest.mark.parametrize("remat", ["full", "elementwise"])
# At the three scales, no target lies far enough below the peak logit to overflow an exponential, or a few do, or most.
@pytest.mark.parametrize(("share", "scale"), [(0.0, 3), (0.001, 3), (0.6, 3), (1.0, 3), (1.0, 0.5), (1.0, 30)])
def test_values_and_gradients_equal_float64(axes, remat, share, scale, monkeypatch):
    monkeypatch.setattr("maxqwen.ops.logprobs.KEPT_TILES", 2)  # of 5 or 3
    rng = np.random.default_rng(0)
    hidden, head = scale * rng.normal(size=(2, 2500, 8)), rng.normal(size=(40, 8))
    targets, weights = rng.integers(40, size=(2, 2500)), rng.normal(size=(2, 2500))
    wanted = rng.random((2, 2500)) < share
    expected = oracle(hidden, head, targets, wanted, weights)
    with jax.set_mesh(mesh_of(**axes)):
        results = with_gradients(np.where(wanted[..., None], hidden, np.nan), head, targets, wanted, weights, remat)
    for got, want in zip(results, expected, strict=True):
        assert error(got, want) < 1e-4 if share else not np.asarray(got).any()


@pytest.mark.parametrize("backend", ["gpu", on_gpu("auto", id="card")])
@pytest.mark.parametrize("live_tiles", range(11))
def test_the_kernels_spans_cover_any_number_of_tiles(backend, live_tiles, monkeypatch):
    monkeypatch.setattr("maxqwen.ops.logprobs.TILE_TOKENS", 16)
    hidden, head, weights = random_arrays("bfloat16", (1, 160, 8), (40, 8), (1, 160))
    targets, wanted = np.arange(160)[None] * 7 % 40, np.arange(160)[None, ::-1] < 16 * live_tiles - 3
    got = with_gradients(jnp.bfloat16(hidden), head, targets, wanted, weights, "elementwise", backend)
    expected = oracle(hidden, head, targets, wanted, weights)
    for result, want, tolerance in zip(got, expected, (1e-5, 1e-5, 5e-3, 5e-3), strict=True):
        assert np.linalg.norm(np.float64(result) - want) <= tolerance * np.linalg.norm(want)


@pytest.mark.parametrize("backend", ["xla", "gpu", on_gpu("auto", id="card")])
@pytest.mark.parametrize("remat", ["full", "elementwise"])
def test_a_nearly_certain_token_keeps_its_small_gradient_in_bf16(remat, backend):
    """Its probability rounds to 1 in bf16, and the gradient is what is missing from that."""
    head, targets = np.eye(16, dtype=np.float32), np.arange(16)[None]
    ones = np.ones((1, 16), np.float32)
    *_, hidden_gradient, head_gradient = with_gradients(
        jnp.bfloat16(7 * head[None]), head, targets, ones > 0, ones, remat, backend
    )
    expected = (head - np.exp(log_softmax(10.0 * head, axis=-1))) / 0.7
    np.testing.assert_allclose(np.float32(hidden_gradient[0]), expected, rtol=0.01)
    np.testing.assert_allclose(head_gradient, 7 * expected.T, rtol=0.01)


@pytest.mark.parametrize(
    ("axes", "backend"), [({}, "xla"), ({"tensor": 4}, "xla"), ({}, "gpu"), on_gpu({}, "auto", id="card")], ids=str
)
@pytest.mark.parametrize("offset", [-200, 0, 200])
@pytest.mark.parametrize("below", [49, 51, 90])
def test_an_unlikely_target_keeps_a_small_gradient_in_bf16(axes, backend, offset, below):
    """The softmax is shifted by the target's logit, or by 0 on a shard that lacks it, unless the peak is far off."""
    head, targets = np.eye(16, dtype=np.float32), np.zeros((1, 1), np.int32)
    hidden = jnp.bfloat16(0.7 * (offset + np.r_[-below, 0, np.full(14, -4)]))[None, None]
    with jax.set_mesh(mesh_of(**axes)):
        logprob, _, *gradients = with_gradients(
            hidden, head, targets, targets == 0, targets + 1e-8, "elementwise", backend
        )
    table = log_softmax(np.float64(hidden[0, 0]) / 0.7)
    expected = 1e-8 * (head[0] - np.exp(table)) / 0.7
    np.testing.assert_allclose(logprob, table[0], rtol=1e-6)
    np.testing.assert_allclose(np.float32(gradients[0][0, 0]), expected, rtol=0.02)
    np.testing.assert_allclose(gradients[1], np.outer(expected, np.float64(hidden)), rtol=0.02)


@pytest.mark.parametrize(("remat", "kept_tokens"), [("full", 0), ("elementwise", 8192)])
def test_the_full_logits_never_exist(remat, kept_tokens):
    tokens, vocabulary = (8, 4096), 248_320
    floats = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((*tokens, 64), (vocabulary, 64), tokens)]
    targets, wanted = jax.ShapeDtypeStruct(tokens, jnp.int32), jax.ShapeDtypeStruct(tokens, bool)
    compiled = with_gradients.lower(*floats[:2], targets, wanted, floats[2], remat).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * (np.prod(tokens) / 6 + kept_tokens) * vocabulary
