import jax
import numpy as np
import pytest

from maxqwen.batch import Batch
from maxqwen.config.schema import RLConfig
from maxqwen.rl.objectives import OBJECTIVES, policy_loss

CONFIG = RLConfig(clip=0.2, kl_beta=0.3, importance_cap=1.5)
group_advantages = OBJECTIVES["grpo"].advantages


def test_advantages_use_the_sample_standard_deviation():
    spread = np.sqrt(1 / 3) + 1e-6
    np.testing.assert_allclose(
        group_advantages([[1, 0, 1, 0], [5, 5, 5, 5]]), [[0.5 / spread, -0.5 / spread] * 2, [0] * 4]
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("reward", [1.1, 0.1, 1e9 / 3])
def test_equal_rewards_give_exactly_zero(reward, dtype):
    assert not group_advantages(np.full((1, 12), reward, dtype)).any()


def case():
    rng = np.random.default_rng(0)
    logprobs, old, reference, sampler = (-2 + 0.4 * rng.normal(size=(4, 24, 30))).astype(np.float32)
    trained = np.arange(30) < rng.integers(1, 30, size=(24, 1))
    weights, advantages = trained / trained.sum(1, keepdims=True), rng.normal(size=(24, 1)).repeat(30, 1)
    return logprobs, old, reference, Batch(None, None, None, weights, sampler, advantages, None)


def loss_and_gradient(logprobs, old, reference, batch):
    return jax.value_and_grad(lambda logprobs: policy_loss(logprobs, old, reference, batch, CONFIG)[0])(logprobs)


def test_loss_and_gradient_equal_a_calculation_token_by_token():
    logprobs, old, reference, batch = case()
    loss, gradient, branches = 0, np.zeros(logprobs.shape), set()
    for at in zip(*np.nonzero(batch.loss_weights), strict=True):
        ratio, advantage, pull = (
            np.exp(logprobs[at] - old[at]),
            batch.advantages[at],
            np.exp(reference[at] - logprobs[at]),
        )
        weight = min(np.exp(old[at] - batch.sampler_logprobs[at]), 1.5)
        bound = 1.2 if advantage > 0 and ratio > 1.2 else 0.8 if advantage < 0 and ratio < 0.8 else None
        loss += batch.loss_weights[at] * (-weight * advantage * (bound or ratio) + 0.3 * (pull - np.log(pull) - 1))
        gradient[at] = batch.loss_weights[at] * (-weight * advantage * (0 if bound else ratio) + 0.3 * (1 - pull))
        branches.add((bound, weight == 1.5))
    assert len(branches) == 6
    got_loss, got_gradient = loss_and_gradient(logprobs, old, reference, batch)
    assert got_loss == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(got_gradient, gradient, atol=1e-6)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_masked_tokens_cannot_poison_anything(poison):
    *arrays, batch = case()
    *spoiled, sampler = (jax.numpy.where(batch.loss_weights > 0, x, poison) for x in (*arrays, batch.sampler_logprobs))
    arrays = map(jax.numpy.asarray, arrays)
    clean, got = (
        loss_and_gradient(*arrays, batch),
        loss_and_gradient(*spoiled, batch._replace(sampler_logprobs=sampler)),
    )
    jax.tree.map(np.testing.assert_array_equal, got, clean)
