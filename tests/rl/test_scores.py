"""When a set has an accuracy, and how failed episodes show in its scores."""

import math

import numpy as np
import pytest

from maxqwen.errors import RunError
from maxqwen.rl.episodes import Episode
from maxqwen.rl.evaluation import evaluation_metrics, scores
from maxqwen.rl.evaluation.table import table
from maxqwen.rl.metrics import rollout_metrics
from maxqwen.train.loggers.terminal import TerminalLogger
from tests.rl.scripted import first_steps, play

END = "<|im_end|>"


def by_length(reply, task):
    return 1 / (2 + len(reply))


def none_if_wrong(reply, task):
    return 1 if reply == task["gold"] else None


def fails_on_x(reply, task):
    return None if reply == "x" else 0


def shown(metrics, capsys):
    TerminalLogger(0, 1)(1, metrics)
    return capsys.readouterr().out.removeprefix("step 1/1  ").strip()


@pytest.mark.parametrize(
    ("rewards", "verdicts", "accuracy"),
    [
        ([{"r": 1}, {"r": 0}], None, 0.5),
        ([{"r": 1}, {}], None, 0.5),
        ([{"r": 0}, {"r": 0}], None, 0),
        ([{"r": 1}, {"r": 0.5}], None, None),
        ([{"r": 2}, {"r": 0}], None, None),
        ([{"r": 1}, {"r": -1}], None, None),
        ([{"r": 1, "format": 0}, {"r": 0, "format": 1}], None, None),
        ([{"r": 1}, {"format": 1}], None, None),
        ([{}, {}], None, None),
        ([{"correct": 1, "cost": -3}, {"correct": 0, "format": 0.1}], None, 0.5),
        ([{"correct": 1}, {"retry": -0.25}], None, 0.5),
        ([{"correct": 1}, {"correct": -1}], None, 0.5),
        ([{"correct": 2}, {"correct": 0}], None, 0.5),
        ([{"correct": 1}, {"correct": 0.5}], None, None),
        ([{"correct": 0.5}, {"correct": 0}], None, None),
        ([{"correct": 7}, {"correct": 7}], None, None),
        ([{"correct": 7}, {"correct": 3}], None, None),
        ([{"r": 0.2}, {"r": 0.7}], [True, False], 0.5),
        ([{"correct": 1}, {"correct": 1}], [0, 1], 0.5),
        ([{"r": 1}, {"r": 1}], [True, None], 0.5),
        ([{"r": 1}, {"r": 1}], [True, 0.5], None),
        ([{"r": 1}, {"r": 1}], ["no", "no"], None),
    ],
)
def test_only_a_yes_or_no_throughout_the_set_is_an_accuracy(rewards, verdicts, accuracy):
    infos = [{"correct": verdict} for verdict in verdicts] if verdicts else [{}, {}]
    groups = [[Episode("a:1", rewards=each, info=info)] * 2 for each, info in zip(rewards, infos, strict=True)]
    metrics = evaluation_metrics("set", groups)
    assert (metrics.get("eval/set/accuracy"), metrics.get("eval/set/pass@2")) == (accuracy, accuracy)


def test_the_maths_task_has_an_accuracy_whatever_a_right_answer_earns():
    groups, _ = play(lambda *_: f"</think><answer>18</answer>{END}", "reward.correct=0.5", golds=["18", "5"])
    assert evaluation_metrics("set", groups)["eval/set/accuracy"] == 0.5


def test_a_score_is_reported_as_a_mean_with_its_error(capsys):
    lengths = iter([0, 2, 8])
    groups, _ = play(lambda *_: "a" * next(lengths) + END, f"environment.name={__name__}:by_length", golds="123")
    metrics = evaluation_metrics("set", groups)
    assert not [name for name in metrics if "accuracy" in name or "pass@" in name]
    assert metrics["eval/set/reward/mean_stderr"] == pytest.approx(np.std([0.5, 0.25, 0.1], ddof=1) / math.sqrt(3))
    assert shown(metrics, capsys) == "eval/set/reward/mean 0.283 ± 0.117  failed 0.0%"
    assert table({"set": groups}, metrics, 1).splitlines() == [
        "set  problems  mean reward    truncated  failed",
        "set  3         0.283 ± 0.117  0.0%       0.0%",
    ]


def test_a_reward_called_accuracy_is_not_shown_as_one(capsys):
    metrics = evaluation_metrics("set", [[Episode("a:1", rewards={"accuracy": 0.5})]])
    assert shown(metrics, capsys) == "eval/set/reward/mean 0.500 ± 0.000  failed 0.0%"


def test_failures_stand_beside_each_mean_and_are_wrong_in_an_accuracy(capsys, caplog):
    groups, _ = play(lambda *_: f"1{END}", f"environment.name={__name__}:none_if_wrong", golds="1112", size=2)
    assert shown(rollout_metrics(groups), capsys) == "reward/mean 1.000  failed 25.0%"
    assert "give a wrong answer a reward of 0" in caplog.text
    metrics = evaluation_metrics("set", groups)
    assert shown(metrics, capsys) == "eval/set/accuracy 0.750  failed 25.0%"
    assert table({"set": groups}, metrics, 2).endswith("75.0% ± 25.0%  75.0% ± 25.0%  0.0%       25.0%")


def test_a_set_that_only_fails_stops_a_run_and_has_no_mean():
    groups, _ = play(lambda *_: f"1{END}", f"environment.name={__name__}:none_if_wrong", golds="22")
    with pytest.raises(RunError, match=r"2 of 2 episodes failed.*'none_if_wrong' is None"):
        evaluation_metrics("set", groups)
    assert table({"set": groups}, scores("set", groups), 1).endswith("nan ± nan    0.0%       100.0%")


def test_a_step_stops_if_the_groups_that_it_draws_again_fail():
    def reply(request, _):
        return ("x" if len(request.seed) > 4 else "y") + END

    with pytest.raises(RunError, match="32 of 40 episodes failed"):
        first_steps(reply, "rl.objective=dapo", f"environment.name={__name__}:fails_on_x")
