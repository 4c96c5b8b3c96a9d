"""What is logged of episodes: the lines of samples.jsonl, an environment's own numbers, and scores by a column."""

import json

import pytest

from maxqwen import StepResult
from maxqwen.distributed.hosts import codec
from maxqwen.engine import Sampling
from maxqwen.errors import UserError
from maxqwen.rl.episodes import records
from maxqwen.rl.evaluation import evaluation_metrics, evaluation_report
from maxqwen.rl.metrics import rollout_metrics
from maxqwen.rl.rollouts import Rollouts
from maxqwen.train.loggers.terminal import step_line
from tests.envs.test_judges import play
from tests.rl.scripted import ScriptedEngine, config_with, samples_of, sets_of, tasks_for


class Search:
    turns = 0

    def reset(self, task):
        return [{"role": "user", "content": "Find it."}]

    def step(self, reply):
        self.turns += 1
        if reply.content == "x":
            raise KeyError("the key is hunter2-hunter2")
        if reply.content == "a":
            return StepResult(rewards={"correct": 1, "cost": -0.25}, info={"turns": "mine", "found": True})
        message = {"role": "tool", "content": "No.", "handle": range(3)}
        return StepResult([message], {"cost": -0.25}, done=False, metrics={"searches": 1, "accuracy": 0.5})


def test_a_line_tells_what_happened_in_an_episode(monkeypatch):
    monkeypatch.setenv("JUDGE_PASSWORD", "hunter2-hunter2")
    replies = iter("abxb")
    engine = ScriptedEngine(lambda *_: f"</think>{next(replies)}<|im_end|>")
    [problem] = sets_of("eval.limit=1").evaluation_sets(None).popitem()[1]
    rollouts = Rollouts(engine, tasks_for(config_with("environment.max_turns=2"), code=Search))
    groups = codec.decode(codec.encode(rollouts.play([problem], 3, Sampling(9), (0,))))  # as from another host
    samples_of(groups, "rl.objective=dr_grpo")
    found, searching, crashed = json.loads(json.dumps(records(groups, "train")))
    assert (found["set"], found["group"], found["ended"], found["turns"]) == ("train", 0, "done", 1)
    assert (found["rewards"], found["info.turns"], found["found"]) == ({"correct": 1, "cost": -0.25}, "mine", True)
    assert [each["advantage"] for each in (found, searching, crashed)] == [0.625, -0.625, None]
    assert (searching["ended"], searching["turns"], searching["metrics"]["searches"]) == ("max_turns", 2, 2)
    turn = [("assistant", "b"), ("tool", "No.")]
    assert [(each["role"], each["content"]) for each in searching["messages"]] == [("user", "Find it."), *turn, *turn]
    assert crashed["ended"] == "failure" and crashed["messages"][-1]["content"] == "x"
    assert "in step\n" in crashed["traceback"] and crashed["traceback"].endswith("KeyError: 'the key is ***'\n")
    metrics = rollout_metrics(groups) | evaluation_metrics("set", groups)
    assert metrics["environment/searches"] == metrics["eval/set/environment/searches"] == 2
    assert metrics["reward/mean"] == 0.125 and "environment" not in step_line(1, 1, metrics)


def test_a_reward_function_logs_numbers_that_are_not_rewards():
    def judge(reply, task):
        return StepResult(rewards={"r": 1}, metrics={"value": float(reply.content.replace("n", "nan"))})

    group = play(judge, replies="14n")
    metrics = rollout_metrics([group])
    assert (metrics["environment/value"], metrics["reward/mean"]) == (2.5, 1)
    assert "the metric 'value' is nan" in group[2].failure


def test_scores_are_split_by_a_column(tmp_path, caplog):
    rows = [("1", "Level 1"), ("2", "Level 1"), ("1", 2.0), ("1", 2), ("2", None)]
    lines = (json.dumps({"question": f"Q{n}?", "answer": gold, "Level": level}) for n, (gold, level) in enumerate(rows))
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    train = f"data.train={tmp_path}/rows.jsonl"
    loader = sets_of(train, "data.metrics_by=level")
    problems = loader.training_set()[0]
    assert "not used" not in caplog.text
    plain = sets_of(train)
    plain.training_set()
    assert loader.identity == plain.identity  # So a run may take up the setting when it resumes.
    engine = ScriptedEngine(lambda *_: "</think>#### 1<|im_end|>")
    groups = Rollouts(engine, tasks_for(config_with())).play(problems, 2, Sampling(9), (0,))
    split = {name: value for name, value in rollout_metrics(groups).items() if name.startswith("by/")}
    assert split == {"by/2/reward/mean": 1, "by/2/problems": 2, "by/Level_1/reward/mean": 0.5, "by/Level_1/problems": 2}
    for keeps_all, count in ((True, 10), (False, 4)):
        metrics, samples = evaluation_report({"set": groups}, keeps_all=keeps_all, rides_out=False)
        assert len(samples["samples/eval/set"]) == count
    assert [metrics[f"eval/set/{name}accuracy"] for name in ("", "by/Level_1/", "by/2/")] == [0.6, 0.5, 1]
    assert "by/" not in step_line(1, 1, metrics)


@pytest.mark.parametrize(("column", "message"), [("nowhere", "no row of"), ("question", "its own curves")])
def test_a_column_that_cannot_split_scores_is_refused(column, message):
    with pytest.raises(UserError, match=message):
        sets_of(f"data.metrics_by={column}").training_set()
