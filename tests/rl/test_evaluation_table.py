"""The paired difference of two models' scores."""

import math

import numpy as np
import pytest
from scipy import stats

from maxqwen.rl.episodes import Episode
from maxqwen.rl.evaluation import evaluation_metrics
from maxqwen.rl.evaluation.table import all_metrics, comparison_table, table


def played(rewards):
    """A set whose problems got these rewards. NaN stands for an episode that failed."""
    episode = lambda r: Episode("q", failure="KeyError") if math.isnan(r) else Episode("q", rewards={"r": r})  # noqa: E731
    return {"s": [[episode(float(reward)) for reward in row] for row in rewards]}


def test_the_error_is_that_of_a_paired_t_test_over_problems():
    rng = np.random.default_rng(0)
    ease = rng.random((50, 1))
    first = rng.random((50, 4)) < ease**0.5
    second = rng.random((50, 4)) < ease
    metrics = all_metrics([played(first), played(second)])
    for key, per_problem in (("accuracy", np.mean), ("reward/mean", np.mean), ("pass@4", np.max)):
        test = stats.ttest_rel(per_problem(1.0 * first, axis=1), per_problem(1.0 * second, axis=1))
        difference = metrics[f"difference/eval/s/{key}"]
        assert difference == pytest.approx(metrics[f"eval/s/{key}"] - metrics[f"against/eval/s/{key}"])
        assert difference / metrics[f"difference/eval/s/{key}_stderr"] == pytest.approx(test.statistic)


def test_with_failures_the_difference_is_of_the_means_shown_and_its_error_agrees_with_a_bootstrap():
    rng = np.random.default_rng(0)
    ease = 3 * rng.random((400, 1))
    first, second = np.where(rng.random((2, 400, 2)) < 0.3, np.nan, ease + rng.random((2, 400, 2)))
    metrics = all_metrics([played(first), played(second)])
    assert metrics["difference/eval/s/reward/mean"] == pytest.approx(np.nanmean(first) - np.nanmean(second))
    resampled = stats.bootstrap([np.arange(400)], lambda i: np.nanmean(first[i]) - np.nanmean(second[i]), rng=rng)
    assert metrics["difference/eval/s/reward/mean_stderr"] == pytest.approx(resampled.standard_error, rel=0.03)


def test_the_table_has_both_models_and_counts_a_failure_as_wrong():
    results = [played([[1], [1], [1], [0]]), played([[1], [math.nan], [0], [0]])]
    assert comparison_table(results[0], all_metrics(results), 1, ["runs/a", "base"]).splitlines() == [
        "set  problems  model       avg@1           truncated  failed",
        "s    4         runs/a      75.0% ± 25.0%   0.0%       0.0%",
        "s    4         base        25.0% ± 25.0%   0.0%       25.0%",
        "s    4         difference  +50.0% ± 28.9%",
    ]


def test_an_accuracy_that_one_model_lacks_has_no_difference():
    results = [played([[1], [0]]), played([[0.5], [0]])]
    metrics = all_metrics(results)
    assert "difference/eval/s/accuracy" not in metrics
    assert comparison_table(results[0], metrics, 1, "ab").endswith("-              +0.250 ± 0.250")


def test_episodes_that_a_limit_ended_get_a_column_and_from_a_tenth_on_a_warning(caplog):
    result = played([[1]] * 19)
    result["s"].append([Episode("q", ended="max_prompt_tokens")])
    assert table(result, all_metrics([result]), 1).splitlines() == [
        "set  problems  avg@1         truncated  unfinished  failed",
        "s    20        95.0% ± 5.0%  0.0%       5.0%        0.0%",
    ]
    evaluation_metrics("s", result["s"])
    assert not caplog.text
    evaluation_metrics("s", result["s"][10:])
    assert "1 of 10 episodes of eval/s were cut short, 1 by data.max_prompt_tokens." in caplog.text
