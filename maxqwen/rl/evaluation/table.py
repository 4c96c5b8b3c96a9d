"""What `maxqwen eval` prints: the scores of one model, or of two with their paired difference."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from maxqwen.rl.episodes import Group, survivors
from maxqwen.rl.evaluation import pass_at, scores, verdict

_MEAN_REWARD = "reward/mean"
_SHARES = {"truncated": "truncated", "unfinished": "unfinished", "failed_share": "failed"}
# Prefixes of the metrics' names: of the first model, of the second, and of the first minus the second.
_FIRST = ""
_SECOND = "against/"
_DIFFERENCE = "difference/"


def all_metrics(results: Sequence[Mapping[str, list[Group]]]) -> dict[str, float]:
    """Returns the metrics of one model by their names in metrics.jsonl, and with a second model those of both."""
    metrics: dict[str, float] = {}
    for name in results[0]:
        by_prefix = {prefix: scores(name, each[name]) for prefix, each in zip((_FIRST, _SECOND), results, strict=False)}
        if len(results) > 1:
            by_prefix[_DIFFERENCE] = differences(name, results[0][name], results[1][name])
        metrics |= {prefix + key: value for prefix, part in by_prefix.items() for key, value in part.items()}
    return metrics


def differences(name: str, first: Sequence[Group], second: Sequence[Group]) -> dict[str, float]:
    """Returns the first model's scores minus the second's, each with the standard error of the problems' differences.

    Both hold the same problems in the same order. A score that only one of them has is left out.
    """
    ours = _by_problem(name, first)
    theirs = _by_problem(name, second)
    metrics = {}
    for key in (key for key in ours if key in theirs):
        values = ours[key] - theirs[key]
        metrics[key] = float(values.mean())
        metrics[f"{key}_stderr"] = float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return metrics


def table(results: Mapping[str, list[Group]], metrics: Mapping[str, float], samples: int) -> str:
    """Returns a row for each set. A set without verdicts has a mean reward in place of an accuracy."""
    columns = _columns([f"eval/{name}" for name in results], metrics, samples)
    rows = [["set", "problems", *columns.values()]]
    rows += [[name, str(len(groups)), *_cells(f"eval/{name}", metrics, columns)] for name, groups in results.items()]
    return _aligned(rows)


def comparison_table(
    results: Mapping[str, list[Group]], metrics: Mapping[str, float], samples: int, models: Sequence[str]
) -> str:
    """Returns three rows for each set: one for each of the two `models`, and one for their difference."""
    labels = {_FIRST: models[0], _SECOND: models[1], _DIFFERENCE: "difference"}
    columns = _columns([f"{prefix}eval/{name}" for name in results for prefix in labels], metrics, samples)
    rows = [["set", "problems", "model", *columns.values()]]
    for name, groups in results.items():
        for prefix, label in labels.items():
            rows.append([name, str(len(groups)), label, *_cells(f"{prefix}eval/{name}", metrics, columns)])
    return _aligned(rows)


def _by_problem(name: str, groups: Sequence[Group]) -> dict[str, np.ndarray]:
    """Returns, for each score, one value a problem. The score is their mean."""
    values = {_MEAN_REWARD: _rewards_by_problem(groups)}
    if is_right := verdict([episode for group in survivors(groups) for episode in group]):
        samples = len(groups[0])
        right = [sum(not episode.failure and is_right(episode) for episode in group) for group in groups]
        values["accuracy"] = np.array(right) / samples
        reported = scores(name, groups)
        for k in (k for k in range(1, samples + 1) if f"eval/{name}/pass@{k}" in reported):
            values[f"pass@{k}"] = np.array([pass_at(k, samples, count) for count in right])
    return {f"eval/{name}/{key}": value for key, value in values.items()}


def _rewards_by_problem(groups: Sequence[Group]) -> np.ndarray:
    """Returns each problem's mean reward, if no episode failed.

    Failed episodes are in no mean, so a problem's distance from the set's mean is weighted by the episodes it has left.
    """
    rewards = [[episode.reward for episode in group if not episode.failure] for group in groups]
    totals = np.array([sum(each) for each in rewards])
    counts = np.array([len(each) for each in rewards])
    if not counts.any():
        return np.full(len(groups), math.nan)
    mean = totals.sum() / counts.sum()
    return mean + (totals - counts * mean) / counts.mean()


def _columns(rows: Sequence[str], metrics: Mapping[str, float], samples: int) -> dict[str, str]:
    """Returns the key and heading of each score and share to show. `rows` are the prefixes of the rows' metrics."""
    headings = {"accuracy": f"avg@{samples}", f"pass@{samples}": f"pass@{samples}"}
    columns = {key: text for key, text in headings.items() if any(f"{row}/{key}" in metrics for row in rows)}
    if any(f"{row}/accuracy" not in metrics for row in rows):
        columns[_MEAN_REWARD] = "mean reward"
    columns |= _SHARES
    if not any(metrics.get(f"{row}/unfinished") for row in rows):
        del columns["unfinished"]
    return columns


def _cells(row: str, metrics: Mapping[str, float], columns: Mapping[str, str]) -> list[str]:
    sign = "+" if row.startswith(_DIFFERENCE) else ""
    cells = []
    for key in columns:
        metric = f"{row}/{key}"
        form = ".3f" if key == _MEAN_REWARD else ".1%"
        has_score = metric in metrics
        if key in _SHARES:
            cells.append(f"{metrics[metric]:.1%}" if has_score else "")
        else:
            cells.append(f"{metrics[metric]:{sign}{form}} ± {metrics[f'{metric}_stderr']:{form}}" if has_score else "-")
    return cells


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
