"""Scores on held-out problems: the mean reward, and accuracy where episodes get a yes or a no."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from maxqwen.config.schema import EvalConfig, RolloutConfig
from maxqwen.data.problems import ProblemSet
from maxqwen.engine import Sampling
from maxqwen.rl.episodes import Episode, Group, records, survivors
from maxqwen.rl.metrics import (
    by_category,
    environment_metrics,
    episode_metrics,
    outage_metrics,
    reward_metrics,
    warn_of_unfinished,
)
from maxqwen.rl.outages import check_failures, is_outage
from maxqwen.rl.rollouts import Rollouts
from maxqwen.train.report import Report

_EVALUATION_STREAM = 1


def evaluate(
    rollouts: Rollouts, sets: Iterable[ProblemSet], config: EvalConfig, rollout: RolloutConfig, seed: int
) -> dict[str, list[Group]]:
    """Each set's episodes. Every evaluation uses the same random numbers, so that its changes come from the weights."""
    temperature = config.temperature
    if temperature is None:
        temperature = rollout.temperature if config.samples > 1 else 0.0
    sampling = Sampling(rollout.max_new_tokens, temperature, rollout.top_k, rollout.top_p, rollout.stop)
    seeds = (seed, _EVALUATION_STREAM, 0)
    return {
        each.name: rollouts.play(each.problems, config.samples, sampling, seeds, keep_samples=False) for each in sets
    }


def evaluation_report(results: Mapping[str, Sequence[Group]], *, keeps_all: bool, rides_out: bool) -> Report:
    """What a run logs of an evaluation: every set's scores, and its first few episodes or all of them."""
    metrics: dict[str, float] = {}
    samples = {}
    for name, groups in results.items():
        metrics |= evaluation_metrics(name, groups, rides_out=rides_out)
        shown = groups if keeps_all else [group[:1] for group in groups[:4]]
        samples[f"samples/eval/{name}"] = records(shown, f"eval/{name}")
    return Report(metrics, samples)


def evaluation_metrics(name: str, groups: Sequence[Group], *, rides_out: bool = False) -> dict[str, float]:
    """A set's scores in a run, which stops if most of the episodes failed, unless it `rides_out` an outage."""
    check_failures(groups, rides_out=rides_out)
    warn_of_unfinished(groups, f"eval/{name}")
    return outage_metrics(f"eval/{name}", groups) if is_outage(groups) else scores(name, groups)


def scores(name: str, groups: Sequence[Group]) -> dict[str, float]:
    """A set's metrics, by their names in metrics.jsonl. Only a set with verdicts has `accuracy` and `pass@k`."""
    kept = survivors(groups)
    is_right = verdict([episode for group in kept for episode in group])
    metrics = episode_metrics(groups) | environment_metrics(groups) | _scores(groups, is_right)
    for prefix, part in by_category(groups).items():
        metrics |= {f"{prefix}/{key}": value for key, value in _scores(part, is_right).items()}
        metrics[f"{prefix}/problems"] = len(part)
    if formats := [e.info["formatted"] is True for group in kept for e in group if "formatted" in e.info]:
        metrics["format"] = float(np.mean(formats))
    return {f"eval/{name}/{key}": value for key, value in metrics.items()}


def _scores(groups: Sequence[Group], is_right: Callable[[Episode], bool] | None) -> dict[str, float]:
    metrics = reward_metrics(groups)
    rewards = [[episode.reward for episode in group] for group in survivors(groups)]
    metrics["reward/mean_stderr"] = _standard_error(rewards)
    if is_right:
        right = [sum(not episode.failure and is_right(episode) for episode in group) for group in groups]
        metrics |= _accuracies(right, samples=len(groups[0]))
    return metrics


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one. It is unbiased."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def verdict(episodes: Sequence[Episode]) -> Callable[[Episode], bool] | None:
    """How to tell whether an episode is right; None unless the whole set says so with a yes or a no."""
    # One that earned environment.failure_reward is wrong, and says nothing about the task's rewards.
    is_right = _verdict([episode for episode in episodes if not episode.error])
    return None if is_right is None else lambda episode: not episode.error and is_right(episode)


def _verdict(episodes: Sequence[Episode]) -> Callable[[Episode], bool] | None:
    stated = [e.info["correct"] for e in episodes if e.info.get("correct") is not None]
    if any(value not in (0, 1) for value in stated):
        return None
    if stated:
        return lambda episode: episode.info.get("correct", episode.rewards.get("correct")) == 1
    names = {name for episode in episodes for name in episode.rewards}
    if "correct" in names:
        values = {episode.rewards.get("correct", 0) for episode in episodes}
        yes = {value for value in values if value > 0}
        # A yes may have a weight, as in 2 or 0. But a 7 for every episode may as well be a mark out of 10.
        is_weighted = len(yes) == 1 and min(yes) > 1 and yes != values
        return (lambda episode: episode.rewards.get("correct", 0) > 0) if yes <= {1} or is_weighted else None
    if len(names) == 1 and all(episode.reward in (0, 1) for episode in episodes):
        return lambda episode: episode.reward == 1
    return None


def _accuracies(right: Sequence[int], samples: int) -> dict[str, float]:
    """`right` counts each problem's right episodes. `accuracy` is avg@k for k samples a problem."""
    by_problem = {"accuracy": [count / samples for count in right]}
    for k in sorted({2**power for power in range(samples.bit_length())} | {samples}) if samples > 1 else ():
        by_problem[f"pass@{k}"] = [pass_at(k, samples, count) for count in right]
    metrics = {}
    for key, values in by_problem.items():
        metrics[key] = float(np.mean(values))
        metrics[f"{key}_stderr"] = _standard_error([[value] for value in values])
    return metrics


def _standard_error(problems: Sequence[Sequence[float]]) -> float:
    """Of the mean of all values. Those of one problem are not independent, so it is taken over problems."""
    if not problems:
        return math.nan
    totals = np.array([sum(values) for values in problems])
    counts = np.array([len(values) for values in problems])
    residuals = totals - counts * totals.sum() / counts.sum()
    return float(np.sqrt(np.mean(residuals**2) / max(len(problems) - 1, 1)) / counts.mean())
