import jax
import numpy as np
import pytest

from maxqwen.ops.entropy import token_entropy
from tests.models import mesh_of


@pytest.mark.parametrize("axes", [{}, {"fsdp": 2, "tensor": 2, "context": 2}], ids=str)
def test_the_entropy_and_its_gradient_equal_the_formulas(monkeypatch, axes):
    monkeypatch.setattr("maxqwen.ops.entropy.TILE_TOKENS", 12)  # Several tiles, and a short last one.
    rng = np.random.default_rng(0)
    hidden, head, weights = rng.normal(size=(4, 10, 8)), rng.normal(size=(32, 8)), rng.normal(size=(4, 10))
    exponentials = np.exp(hidden @ head.T / 0.7)
    p = exponentials / exponentials.sum(-1, keepdims=True)
    entropy = -(p * np.log(p)).sum(-1)
    by_logit = -p * (np.log(p) + entropy[..., None]) * weights[..., None] / 0.7

    def run(hidden, head):
        value, backward = jax.vjp(lambda *both: token_entropy(*both, 0.7), hidden, head)
        return value, *backward(np.float32(weights))

    with jax.set_mesh(mesh_of(**axes)):
        got = jax.jit(run)(np.float32(hidden), np.float32(head))
    for ours, expected in zip(got, (entropy, by_logit @ head, np.einsum("btv,bth->vh", by_logit, hidden)), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)
