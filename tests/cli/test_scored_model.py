"""Which weights `maxqwen eval` scores."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

from maxqwen.cli import evaluate
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.errors import RunError, UserError
from maxqwen.rl.episodes import Episode
from maxqwen.rl.evaluation.subject import config_to_score
from maxqwen.train.run_folder import write_config
from maxqwen.train.saved import SavedModel, find_model
from tests.faults.support import maxqwen, train, workspace
from tests.runs import QUICKSTART, read_metrics

STORED = Path(__file__).parents[1] / "faults/format_1/rl"


@pytest.fixture
def moved(tmp_path, monkeypatch):
    """A finished run from random weights, which is not where its config says."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED, "runs/x")
    write_config(Path("runs/x"), read_config(Config, "quickstart", ["output_dir=runs/old", "model.init=random"]))


def scored(source, *overrides):
    model = config_to_score(source, overrides).model
    return find_model(model).description


@pytest.mark.parametrize("source", ["runs/x", "runs/x/", "runs/x/config.yml", "./runs/x/config.yml"])
def test_a_runs_folder_or_config_means_its_trained_model(moved, source):
    assert scored(source, "eval.limit=3") == "the weights in runs/x/export"


@pytest.mark.parametrize("override", ["model.path={}", "model={{path: {}}}"])
def test_a_model_that_is_named_wins(moved, override):
    shutil.copytree("runs/x/export", "other")
    assert scored("runs/x/config.yml", override.format("other")) == "the weights in other"
    assert scored("runs/x", override.format(QUICKSTART / "model")).startswith("random weights")


def test_a_run_without_weights_is_not_scored_as_its_base(moved):
    shutil.rmtree("runs/x/export")
    shutil.rmtree("runs/x/checkpoints")
    with pytest.raises(UserError, match="runs/x has no checkpoint"):
        evaluate.main(["runs/x/config.yml"])


def test_a_recipe_whose_run_is_trained_says_that_it_scores_the_base(moved, caplog):
    config_to_score("quickstart", ["output_dir=runs/new"])
    config_to_score("quickstart", ["output_dir=runs/x", "model.path=runs/x"])
    assert not caplog.text
    assert scored("quickstart", "output_dir=runs/x") == f"the weights in {QUICKSTART / 'model'}"
    assert "scores the base model" in caplog.text and "maxqwen eval runs/x" in caplog.text


def test_a_recipe_that_is_called_config_is_no_run(tmp_path):
    (tmp_path / "config.yml").write_text("base_config: quickstart")
    assert scored(str(tmp_path / "config.yml")) == f"the weights in {QUICKSTART / 'model'}"


def test_a_set_that_fails_costs_no_other_sets_scores(tmp_path, monkeypatch, capsys):
    results = {"a": [[Episode("a:1", failure="KeyError")]], "b": [[Episode("b:1", rewards={"r": 1})]]}
    monkeypatch.setattr(evaluate, "evaluate_saved", lambda *_: [results])
    with pytest.raises(RunError, match="1 of 1 episodes failed, most often with KeyError"):
        evaluate.main(["quickstart", "--json", "--completions", str(tmp_path / "all.jsonl")])
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["eval/a/reward/mean"], metrics["eval/a/failed_share"], metrics["eval/b/accuracy"]) == (None, 1, 1)
    assert len((tmp_path / "all.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    "arguments",
    [("runs/x/checkpoints/2", []), ("runs/x/config.yml", [], "2"), ("quickstart", ["model.path=runs/x"], "2")],
)
def test_one_step_of_a_run_can_be_named(moved, arguments):
    assert find_model(config_to_score(*arguments).model).description == "the checkpoint of step 2 in runs/x"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs/x", "--step=1"], "runs/x has no checkpoint of step 1; it has 2"),
        (["runs/x", "--step=last"], "--step takes a step's number or best, not 'last'"),
        (["runs/x", "--step=best"], "runs/x has kept no best checkpoint"),
        (["runs/x/export", "--step=2"], "runs/x/export is not one"),
        (["quickstart", "output_dir=runs/x", "--step=2"], "maxqwen eval runs/x --step N"),
        (["quickstart", "--against=base"], "neither a run nor an adapter"),
        (["runs/x", "--against=runs/y"], "runs/y: no such folder"),
        (["runs/x", "optimizer.learning_rate=1"], "does not read optimizer.learning_rate"),
    ],
)
def test_a_model_that_is_not_there_is_named(moved, arguments, message):
    with pytest.raises(UserError, match=message):
        evaluate.main(arguments)


@pytest.mark.slow
def test_two_models_score_as_each_does_alone_and_take_the_devices_in_turn(tmp_path):
    def metrics(*arguments, **options):
        return json.loads(maxqwen(tmp_path, "eval", *arguments, "--json", **options).out)

    train("rl", workspace(tmp_path), "steps=4", "eval.every=2", "eval.samples=2", "optimizer.learning_rate=0.05")
    logged = {row["step"]: row.get("eval/test/reward/mean") for row in read_metrics(tmp_path / "run")}
    assert len({logged[0], logged[2], logged[4]}) == 3
    both = metrics("run", "--step=2", "--against=base", "--completions=both.jsonl", before=_watch_loads)
    assert (both["eval/test/reward/mean"], both["against/eval/test/reward/mean"]) == (logged[2], logged[0])
    lines = [json.loads(line) for line in (tmp_path / "both.jsonl").read_text().splitlines()]
    rewards = [[line["reward"] for line in lines if line["model"] == name] for name in ("run/checkpoints/2", "base")]
    differences = np.subtract(*rewards).reshape(3, 2).mean(axis=1)
    assert both["difference/eval/test/reward/mean_stderr"] == pytest.approx(stats.sem(differences))
    other = metrics("run", "--against=run/checkpoints/2")
    assert other["difference/eval/test/reward/mean"] == pytest.approx(logged[4] - logged[2])


@pytest.mark.slow
def test_models_with_different_tokenizers_are_compared_on_the_prompts_that_both_take(tmp_path):
    shutil.copytree(workspace(tmp_path) / "model", tmp_path / "wordy")
    template = tmp_path / "wordy/chat_template.jinja"
    template.write_text(
        "{% if 'Ben' in messages[-1].content %}{{ 'How many? ' * 20 }}{% endif %}" + template.read_text()
    )
    result = maxqwen(tmp_path, "eval", "rl.yml", "data.long_prompts=skip", "--against=wordy", "--completions=all.jsonl")
    assert "test  2         difference  +0.000 ± 0.000" in result.out
    origins = [json.loads(line)["origin"] for line in (tmp_path / "all.jsonl").read_text().splitlines()]
    assert [origin[-1] for origin in origins] == ["1", "3", "1", "3"]


def _watch_loads():
    """Fails the command if the second model meets more arrays on the devices than the first did."""
    read = SavedModel.weights
    held = []

    def weights(self, shapes):
        held.append(sum(array.nbytes for array in jax.live_arrays()))
        assert held[-1] <= held[0] + 100, held
        return read(self, shapes)

    SavedModel.weights = weights
