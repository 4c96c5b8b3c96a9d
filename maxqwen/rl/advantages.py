"""From a step's episodes to its samples, each token with its advantage and its weight in the loss."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from maxqwen.config.schema import RLConfig
from maxqwen.data.batch import Sample
from maxqwen.errors import UserError
from maxqwen.rl.episodes import Group, survivors
from maxqwen.rl.objectives import OBJECTIVES

# rewards [groups, group size] -> advantages of the same shape
type Advantage = Callable[[np.ndarray], Any]


def training_samples(
    groups: Sequence[Group], config: RLConfig, max_new_tokens: int, advantage: Advantage | None = None
) -> tuple[list[list[Sample]], int]:
    """Each group's samples, and what their summed loss is divided by. Failed episodes are left out."""
    advantage = advantage or partial(group_advantages, config.objective)
    groups = survivors(groups)
    episodes = [episode for group in groups for episode in group]
    lengths = np.array([0 if config.mask_truncated and each.truncated else sum(each.lengths) for each in episodes])
    weights, count = episode_weights(config.objective, lengths, max_new_tokens)
    next_weight = iter(weights)
    trained = []
    for group, advantages in zip(groups, _advantages(groups, advantage), strict=True):
        for episode, value in zip(group, advantages, strict=True):
            episode.advantage = float(value)  # for the logs
        each_episode = zip(group, advantages, next_weight, strict=False)
        trained.append([_weighted(sample, *terms) for episode, *terms in each_episode for sample in episode.samples])
    return trained, count


def group_advantages(objective: str, rewards: np.ndarray) -> np.ndarray:
    """R - mean along the last axis, and for most objectives divided by the sample deviation + 1e-6."""
    # Measured from the group's first reward, equal rewards are exactly 0 and leave no rounding error to magnify.
    rewards = np.asarray(rewards, np.float64)
    rewards = rewards - rewards[..., :1]
    centred = rewards - rewards.mean(-1, keepdims=True)
    if not OBJECTIVES[objective].divides_by_deviation:
        return centred
    return centred / (rewards.std(-1, ddof=1, keepdims=True) + 1e-6)


def episode_weights(objective: str, lengths: np.ndarray, limit: int) -> tuple[np.ndarray, int]:
    """The weight of each episode's tokens, from how many it trains on, and what the summed loss is divided by."""
    mean = OBJECTIVES[objective].mean
    trained = lengths > 0
    count = {"sequence": trained.sum(), "token": lengths.sum(), "limit": trained.sum() * limit}[mean]
    return trained / (np.maximum(lengths, 1) if mean == "sequence" else 1), max(1, int(count))


def with_advantage(groups: Sequence[Sequence[Sample]]) -> list[list[Sample]]:
    """Leaves out the samples that can give a policy gradient nothing, such as a group of equal rewards.

    If that is all of them, the first group stays, so that the step still checks the sampler.
    """
    kept = ([each for each in group if (each.loss_weights * each.signals["advantages"]).any()] for group in groups)
    return [group for group in kept if group] or [list(groups[0])]


def _weighted(sample: Sample, advantage: float, weight: float) -> Sample:
    signals = {**sample.signals, "advantages": sample.loss_weights * advantage}
    return replace(sample, loss_weights=sample.loss_weights * weight, signals=signals)


def _advantages(groups: Sequence[Group], advantage: Advantage) -> list[np.ndarray]:
    """Groups that have lost episodes are smaller, so there is one call for each size. A lone episode gets 0."""
    by_size = defaultdict(list)
    for number, group in enumerate(groups):
        if len(group) > 1:
            by_size[len(group)].append(number)
    results = [np.zeros(len(group)) for group in groups]
    for numbers in by_size.values():
        rewards = np.array([[episode.reward for episode in groups[number]] for number in numbers], np.float64)
        for number, row in zip(numbers, _checked(advantage, rewards), strict=True):
            results[number] = row
    return results


def _checked(advantage: Advantage, rewards: np.ndarray) -> np.ndarray:
    result = np.asarray(advantage(rewards.copy()), np.float64)
    if result.shape != rewards.shape:
        raise UserError(f"the advantage must return the rewards' shape, {rewards.shape}, and returned {result.shape}")
    for given, returned in zip(rewards, result, strict=True):
        if not np.isfinite(returned).all():
            raise UserError(
                f"the advantage returned {returned.tolist()} for the rewards {given.tolist()}, and must be finite. "
                "If it divides by a deviation, add a small number to that"
            )
    return result
