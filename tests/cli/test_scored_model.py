"""Which weights `maxqwen eval` scores."""

import json
import shutil
from pathlib import Path

import pytest

from maxqwen.cli import evaluate
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.errors import RunError, UserError
from maxqwen.rl.episodes import Episode
from maxqwen.train.run_folder import write_config
from maxqwen.train.saved import find_model
from maxqwen.train.scored_model import config_to_score, describe_weights
from tests.runs import QUICKSTART

STORED = Path(__file__).parents[1] / "faults/format_1/rl"


@pytest.fixture
def moved(tmp_path, monkeypatch):
    """A finished run from random weights, which is not where its config says."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED, "runs/x")
    write_config(Path("runs/x"), read_config(Config, "quickstart", ["output_dir=runs/old", "model.init=random"]))


def scored(source, *overrides):
    model = config_to_score(source, overrides).model
    return describe_weights(model, find_model(model), 0)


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
    config = config_to_score("runs/x/config.yml", [])
    with pytest.raises(UserError, match="runs/x has no checkpoint"):
        evaluate.evaluate_model(config)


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
    monkeypatch.setattr(evaluate, "evaluate_model", lambda _: results)
    with pytest.raises(RunError, match="1 of 1 episodes failed, most often with KeyError"):
        evaluate.main(["quickstart", "--json", "--completions", str(tmp_path / "all.jsonl")])
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["eval/a/reward/mean"], metrics["eval/a/failed_share"], metrics["eval/b/accuracy"]) == (None, 1, 1)
    assert len((tmp_path / "all.jsonl").read_text().splitlines()) == 2
