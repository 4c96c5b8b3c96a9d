"""Accuracy on held-out problems."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from maxqwen.config.schema import Config
from maxqwen.data import ProblemSet
from maxqwen.engine import Sampling
from maxqwen.rl.collect import Collector
from maxqwen.rl.episodes import Episode, Group, episode_metrics, reward_metrics, survivors

_EVALUATION_STREAM = 1


def evaluate(collector: Collector, sets: Iterable[ProblemSet], config: Config) -> dict[str, list[Group]]:
    """Every evaluation uses the same draws, so that its changes come from the weights."""
    samples, temperature, rollout = config.eval.samples, config.eval.temperature, config.rollout
    if temperature is None:
        temperature = rollout.temperature if samples > 1 else 0.0
    sampling = Sampling(rollout.max_new_tokens, temperature, rollout.top_k, rollout.top_p, rollout.stop)
    seed = (config.seed, _EVALUATION_STREAM, 0)
    return {each.name: collector.collect(each.problems, samples, sampling, seed, train=False) for each in sets}


def evaluation_metrics(name: str, groups: Sequence[Group]) -> dict[str, float]:
    """`accuracy` is avg@k for k samples a problem. A failed episode counts as wrong."""
    metrics = episode_metrics(groups) | reward_metrics(groups)
    samples, right = len(groups[0]), [sum(map(_is_right, group)) for group in groups]
    scores = {"accuracy": [count / samples for count in right]}
    for k in sorted({2**power for power in range(samples.bit_length())} | {samples}) if samples > 1 else ():
        scores[f"pass@{k}"] = [pass_at(k, samples, count) for count in right]
    for key, values in scores.items():
        # Samples of one problem are not independent, so the standard error is over problems.
        metrics |= {key: np.mean(values), f"{key}_stderr": np.sqrt(np.var(values) / max(len(values) - 1, 1))}
    if formats := [e.info["formatted"] is True for group in survivors(groups) for e in group if "formatted" in e.info]:
        metrics["format"] = np.mean(formats)
    return {f"eval/{name}/{key}": float(value) for key, value in metrics.items()}


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one. It is unbiased."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _is_right(episode: Episode) -> bool:
    verdict = episode.info.get("correct", episode.rewards.get("correct", episode.reward) > 0)
    return bool(verdict) and not episode.failure
