"""Hard inputs for the objectives, one padded row an episode as the peers take them, and our results on them."""

import jax
import numpy as np

from maxqwen.config.schema import RLConfig
from maxqwen.data.batch import Sample, pack
from maxqwen.rl.advantages import episode_weights, group_advantages
from tests.rl.losses import policy_loss

LIMIT, BETA = 12, 0.3
REWARDS = np.array([[0, 1.1, 1, 0.1], [1, 0, 0, 1], [1.1, 1.1, 1.1, 1.1], [-3, 40, 2, 39], [0, 0.01, 0, 0.01]])
LENGTHS = np.array([12, 9, 1, 7, 11, 2, 12, 5, 3, 12, 6, 4, 8, 10, 12, 6, 9, 12, 3, 7])
# On each side of every bound of a token's ratio: 0.8, 1.2, 1.28 and 5.
_TOKEN_RATIOS = [0.05, 0.78, 0.82, 1.0, 1.18, 1.24, 1.3, 4.5, 5.5]
# And of a sequence's log-ratio: -3e-4 and 4e-4. The pattern is such that each meets both signs of advantage.
_SEQUENCE_LOG_RATIOS = (
    np.array([-3.5, 4.5, 3.5, -2.5, -3.5, 4.5, 3.5, -2.5, 0, 0, 0, 0, -9, 9, 9, -9, 0, 0, 0, 0]) / 1e4
)


def make_case(*, by_sequence=False, empty_episode=False):
    rng, shape = np.random.default_rng(0), (len(LENGTHS), LIMIT)
    mask = np.arange(LIMIT) < LENGTHS[:, None]
    mask[0, 3:6] = mask[13, 1:3] = False  # as a tool's results are
    mask[17] &= not empty_episode
    log_ratios = np.log(rng.choice(_TOKEN_RATIOS, shape))
    if by_sequence:
        means = (log_ratios * mask).sum(1) / np.maximum(mask.sum(1), 1)
        log_ratios += (_SEQUENCE_LOG_RATIOS - means)[:, None]
    logprobs = -rng.uniform(4, 7, shape)
    old = logprobs - log_ratios
    arrays = {"logprobs": logprobs, "old": old, "reference": logprobs + rng.normal(size=shape)}
    arrays["sampler"] = old + rng.normal(size=shape)
    case = {name: array.astype(np.float32) for name, array in arrays.items()}
    return case | {"mask": mask, "rewards": REWARDS}


def ours(name, case, *, kl=False, importance=False):
    """The loss, its gradient by the log-probs, and the logged means, with the episodes packed into several batches."""
    mask = case["mask"]
    config = RLConfig(objective=name, kl_beta=BETA * kl)
    advantages = group_advantages(name, case["rewards"]).ravel()
    weights, divisor = episode_weights(name, mask.sum(1), LIMIT)
    samples = []
    for row, length in enumerate(LENGTHS):
        # A sampled token's id is its place in the peers' arrays, so that it can be found again after packing.
        places = np.r_[np.zeros(1 + row % 3, int), row * LIMIT + np.arange(length)]
        sampled = np.arange(len(places)) > row % 3
        sampler = case["sampler" if importance else "old"].ravel()[places]
        trained = sampled & mask.ravel()[places]
        samples.append(
            Sample(
                places, trained * weights[row], {"sampler_logprobs": sampler, "advantages": sampled * advantages[row]}
            )
        )
    batches = pack(samples, rows=4, row_length=32)
    assert len(batches) > 1 and max(batch.layout.segment_ids.max() for batch in batches) > 2

    def loss(logprobs):
        results = []
        for batch in batches:
            new, old, reference = (x.ravel()[batch.targets] for x in (logprobs, case["old"], case["reference"]))
            results.append(policy_loss(new, old, reference if kl else None, batch, config))
        total, sums = jax.tree.map(lambda *parts: sum(parts), *results)
        return total / divisor, sums

    (value, sums), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(case["logprobs"])
    means = {key: total / mask.sum() for key, total in sums.items()}
    return {"loss": value, "gradient": gradient, "advantages": advantages} | means


def assert_same(got, want):
    for key, value in want.items():
        # The gradient's entries are as small as 1e-5.
        np.testing.assert_allclose(got[key], value, rtol=1e-5, atol=1e-8 if key == "gradient" else 1e-6, err_msg=key)


def assert_hits_bounds(case, low, high, *, by_sequence=False):
    """Some ratios are clipped at each bound, some pass it in the direction that is not clipped, and some are inside."""
    mask, log_ratios = case["mask"], case["logprobs"] - case["old"]
    if by_sequence:
        log_ratios = (log_ratios * mask).sum(1, keepdims=True) / np.maximum(mask.sum(1, keepdims=True), 1)
    ratios, signs = np.exp(log_ratios), np.sign(REWARDS - REWARDS.mean(1, keepdims=True)).reshape(-1, 1)
    for region in (ratios < 1 - low, (1 - low < ratios) & (ratios < 1 + high), ratios > 1 + high):
        assert (mask & region & (signs > 0)).any() and (mask & region & (signs < 0)).any()
