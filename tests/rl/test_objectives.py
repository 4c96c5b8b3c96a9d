"""Each objective against its paper's formula, worked token by token in NumPy with gradients derived by hand."""

import jax
import numpy as np
import pytest

from maxqwen.config.schema import RLConfig
from maxqwen.data.batch import Sample, pack
from maxqwen.rl.advantages import episode_weights, group_advantages
from maxqwen.rl.objectives import OBJECTIVES, length_penalty, second_moment_mask
from tests.rl.losses import policy_loss

KL, CAP, LIMIT, TAU = 0.3, 1.5, 40, 0.04
RANGES = {"grpo": (0.8, 1.2), "dr_grpo": (0.8, 1.2), "dapo": (0.8, 1.28), "gspo": (1 - 3e-4, 1 + 4e-4), "cispo": (0, 5)}
RNG = np.random.default_rng(0)
LENGTHS, ADVANTAGES = RNG.integers(1, 30, size=24), RNG.normal(size=24)
# A token's id is its place in these tables, so that it finds its log-probs wherever it is packed.
TOKENS = np.split(1 + np.arange(LENGTHS.sum()), LENGTHS.cumsum()[:-1])
NOW, OLD, REFERENCE, SAMPLER = (-3 + 0.6 * RNG.normal(size=(4, 1 + LENGTHS.sum()))).astype(np.float32)


def test_advantages_use_the_sample_standard_deviation_but_for_dr_grpo():
    rewards, centred = [[1, 0, 1, 0], [5, 5, 5, 5]], np.array([[0.5, -0.5] * 2, [0] * 4])
    for name in OBJECTIVES:
        np.testing.assert_allclose(
            group_advantages(name, rewards), centred / (1 if name == "dr_grpo" else 3**-0.5 + 1e-6)
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("reward", [1.1, 0.1, 1e9 / 3])
def test_equal_rewards_give_exactly_zero(reward, dtype):
    assert not any(group_advantages(name, np.full((1, 12), reward, dtype)).any() for name in OBJECTIVES)


def test_the_length_penalty_is_linear_over_the_last_stretch():
    assert [length_penalty(n, 100, None) for n in (1, 80, 85, 100)] == [0, 0, -0.25, -1]
    assert [length_penalty(100, 100, 0), length_penalty(75, 100, 50)] == [0, -0.5]


def masked_one_by_one():
    moments = {
        token: float(NOW[token] - OLD[token]) ** 2
        for tokens, advantage in zip(TOKENS, ADVANTAGES, strict=True)
        for token in tokens
        if (advantage > 0 and NOW[token] > OLD[token]) or (advantage < 0 and NOW[token] < OLD[token])
    }
    everything = set(moments)
    while np.mean(list(moments.values())) > TAU:
        del moments[max(moments, key=moments.get)]
    return everything - set(moments)


def by_hand(name):
    loss, gradient, branches = 0, np.zeros(NOW.shape), set()
    masked = masked_one_by_one() if name == "m2po" else ()
    for tokens, advantage in zip(TOKENS, ADVANTAGES, strict=True):
        sequence_mean = 1 / len(tokens) / len(TOKENS)
        scale = {"grpo": sequence_mean, "gspo": sequence_mean, "dr_grpo": 1 / len(TOKENS) / LIMIT}.get(
            name, 1 / LENGTHS.sum()
        )
        for token in tokens:
            moved = tokens if name == "gspo" else [token]
            ratio, pull = np.exp(np.mean(NOW[moved] - OLD[moved])), np.exp(REFERENCE[token] - NOW[token])
            weight, (low, high) = min(np.exp(OLD[token] - SAMPLER[token]), CAP), RANGES.get(name, (0, np.inf))
            if name == "cispo":
                branch, gain, slope = ratio > high, min(ratio, high) * NOW[token], min(ratio, high)
            elif token in masked:
                branch, gain, slope = "masked", 0, 0
            else:
                branch = high if advantage > 0 and ratio > high else low if advantage < 0 and ratio < low else None
                gain, slope = branch or ratio, 0 if branch else ratio
            loss += scale * (-weight * advantage * gain + KL * (pull - np.log(pull) - 1))
            gradient[moved] -= scale * weight * advantage * slope / len(moved)
            gradient[token] += scale * KL * (1 - pull)
            branches.add(branch)
    assert len(branches) == (2 if name in ("cispo", "m2po") else 3)
    return loss, gradient


def ours(name, parts=1, poison=0.0):
    config = RLConfig(objective=name, kl_beta=KL, importance_cap=CAP)
    weights, count = episode_weights(name, LENGTHS, LIMIT)
    samples = []
    for tokens, weight, advantage in zip(TOKENS, weights, ADVANTAGES, strict=True):
        tokens = np.append([0, 0], tokens)
        signals = {"sampler_logprobs": SAMPLER[tokens], "advantages": (tokens > 0) * advantage}
        samples.append(Sample(tokens, (tokens > 0) * weight, signals))
    batches = [batch for part in range(parts) for batch in pack(samples[part::parts], 10, 64)]
    if name == "m2po":
        targets, advantages = np.stack([(batch.targets, batch.signals["advantages"]) for batch in batches], 1)
        dropped = second_moment_mask((NOW - OLD)[targets.astype(int)], advantages, TAU)
        batches = [
            b.with_signals(advantages=b.signals["advantages"] * ~gone) for b, gone in zip(batches, dropped, strict=True)
        ]

    def loss(table, batch):
        now, old, reference, sampler = (
            jax.numpy.where(batch.targets > 0, jax.numpy.asarray(x)[batch.targets], poison)
            for x in (table, OLD, REFERENCE, SAMPLER)
        )
        return policy_loss(now, old, reference, batch.with_signals(sampler_logprobs=sampler), config)[0] / count

    program = jax.jit(jax.value_and_grad(loss))
    return jax.tree.map(lambda *terms: sum(terms), *(program(NOW, batch) for batch in batches))


@pytest.mark.parametrize("parts", [1, 2, 4])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_loss_and_gradient_equal_a_calculation_by_hand_however_the_batch_is_split(name, parts):
    (loss, gradient), (want_loss, want_gradient) = ours(name, parts), by_hand(name)
    assert loss == pytest.approx(want_loss, rel=1e-5)
    np.testing.assert_allclose(gradient, want_gradient, atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["grpo", "gspo", "cispo"])
def test_masked_tokens_cannot_poison_anything(name, poison):
    jax.tree.map(np.testing.assert_array_equal, ours(name, poison=poison), ours(name))


def test_the_second_moment_mask_takes_ties_together_and_nothing_when_calm():
    pushed = np.ones(4)
    assert second_moment_mask(np.array([0.1, 0.3, 0.3, -9]), pushed, 0.06).tolist() == [False, True, True, False]
    assert not second_moment_mask(np.array([0.1, 0.1, 0, -9]), pushed, 0.04).any()
    assert not second_moment_mask(np.zeros(4), pushed, 0.04).any()


def test_the_settings_and_the_table_name_the_same_objectives():
    assert set(RLConfig.model_fields["objective"].annotation.__args__) == set(OBJECTIVES)
