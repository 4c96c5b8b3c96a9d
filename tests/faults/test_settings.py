"""A resume keeps the run's saved settings, except those given anew."""

import json
import logging
import shutil
from pathlib import Path

import pytest

from maxqwen.cli import rl
from maxqwen.errors import RunError, Stopped, UserError
from maxqwen.train.run_folder import read_run_config
from maxqwen.train.settings import settle, settle_for_dry_run
from tests.faults.counting import count
from tests.faults.support import KINDS, assert_same_outcome, contents, saved_steps, train

RECIPE = """\
output_dir: run
steps: 2
model: {path: "${here}/model"}
data: {train: train.jsonl, eval: {test: test.jsonl}}
optimizer: {learning_rate: 5e-5, beta1: 0.8}
checkpoint: {every: 1}
"""
FIRST = ("optimizer.learning_rate=1e-3", "checkpoint.keep=10")
RUN = Path("run")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    (project / "recipe.yml").write_text(RECIPE)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        count("recipe.yml", *FIRST)
    return project, shutil.copytree(project, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)


@pytest.fixture(autouse=True)
def project(finished, monkeypatch, caplog):
    """A run of two steps, always at the path that it was made at."""
    shutil.rmtree(finished[0])
    monkeypatch.chdir(shutil.copytree(finished[1], finished[0]))
    caplog.set_level(logging.INFO, "maxqwen")
    return finished[0]


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def settled(source, *overrides):
    return settle("rl", source, overrides)[0]


def rates():
    stretches = json.loads((RUN / "settings_history.json").read_text())["stretches"]
    return [(each["first_step"], each["settings"]["optimizer.learning_rate"]) for each in stretches]


def test_forgotten_overrides_are_kept_and_named(caplog):
    assert count("recipe.yml", "steps=4").optimizer.learning_rate == 1e-3
    assert saved_steps(RUN) == [1, 2, 3, 4]
    assert "optimizer.learning_rate=0.001 (not 5e-05); checkpoint.keep=10 (not 2)." in caplog.text
    assert "new settings: steps was 2 and is 4\n" in caplog.text
    assert count("recipe.yml") == read_run_config(RUN) and saved_steps(RUN) == [1, 2, 3, 4]


def test_an_override_wins_even_with_the_files_value_and_the_earlier_rate_is_on_record():
    count("recipe.yml", "steps=3", "optimizer.learning_rate=5e-5")
    assert settled("recipe.yml").optimizer.learning_rate == 5e-5
    assert rates() == [(1, 1e-3), (3, 5e-5)]
    shutil.rmtree(RUN / "checkpoints/3")
    count("recipe.yml", "optimizer.learning_rate=0.5")
    assert rates() == [(1, 1e-3), (3, 0.5)]


def test_an_edit_wins_once_and_so_does_undoing_it():
    edit("recipe.yml", "5e-5", "2e-4")
    assert count("recipe.yml", "steps=3").optimizer.learning_rate == 2e-4
    edit("recipe.yml", "2e-4", "5e-5")
    assert settled("recipe.yml").optimizer.learning_rate == 5e-5
    count("recipe.yml", "steps=4", "optimizer.learning_rate=0.5")
    assert settled("recipe.yml").optimizer.learning_rate == 0.5


def test_a_deleted_line_gives_the_default_unless_it_was_overridden():
    edit("recipe.yml", "optimizer: {learning_rate: 5e-5, beta1: 0.8}\n", "")
    optimizer = settled("recipe.yml").optimizer
    assert (optimizer.learning_rate, optimizer.beta1) == (1e-3, 0.9)


@pytest.mark.parametrize("name", ["run/config.yml", "copy.yml"])
def test_the_runs_own_config_may_be_edited_and_the_recipe_used_again(name):
    Path(name).write_text((RUN / "config.yml").read_text())
    edit(name, "learning_rate: 0.001", "learning_rate: 5e-5")
    with pytest.raises(UserError, match=r"learning_rate was 0\.001 and is 5e-05"):
        count(name)
    count(name, "steps=3", "optimizer.beta1=0.5")
    assert rates() == [(1, 1e-3), (3, 5e-5)]
    for source in (name, "recipe.yml"):
        config = settled(source)
        assert (config.steps, config.optimizer.beta1, config.checkpoint.keep) == (3, 0.5, 10)


def test_another_file_gives_anew_only_what_it_says_differently():
    Path("more.yml").write_text("base_config: recipe.yml\nsteps: 9\n")
    Path("bare.yml").write_text("output_dir: run\nsteps: 9\n")  # It is no config without the saved settings.
    for source in ("more.yml", "bare.yml"):
        assert settled(source) == read_run_config(RUN).model_copy(update={"steps": 9})


def test_a_copy_of_the_project_reads_its_own_files(project, tmp_path, monkeypatch):
    count("recipe.yml", "steps=3", f"model.tokenizer={project}/words")
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy"))
    config = count("recipe.yml")
    assert (config.model.path, config.model.tokenizer) == (f"{tmp_path}/copy/model", f"{project}/words")
    assert (config.data.train, config.optimizer.learning_rate) == ("train.jsonl", 1e-3)


def test_a_commit_stays_with_its_source():
    count("recipe.yml", "steps=3", "model.path=owner/first", "model.revision=abc")
    assert (
        settled("recipe.yml").model.revision == settled("recipe.yml", "model.path=owner/first").model.revision == "abc"
    )
    assert settled("recipe.yml", "model.path=owner/second").model.revision is None


def test_a_clash_with_a_kept_setting_says_where_that_came_from():
    count("recipe.yml", "steps=3", "rl.clip=0.3")
    with pytest.raises(UserError, match=r"(?s)does not clip.*run resumes, and keeps .*rl\.clip=0\.3"):
        settled("recipe.yml", "rl.objective=m2po")


@pytest.mark.parametrize(
    "override", ["optimizer.learning_rate=0.1", "rollout.temperature=0.5", "checkpoint.keep=1", "data.eval=other.jsonl"]
)
def test_a_finished_run_refuses_what_cannot_act(override):
    before, message = contents(RUN), f"cannot act: {override.partition('=')[0]} was"
    with pytest.raises(UserError, match=message):
        count("recipe.yml", override)
    with pytest.raises(UserError, match=message):
        rl.main(["recipe.yml", override, "--dry-run"])
    assert contents(RUN) == before


def test_a_rate_that_no_saved_step_took_does_not_become_the_finished_runs():
    with pytest.raises(RunError, match="a fault"):
        count("recipe.yml", "steps=3", "optimizer.learning_rate=0.5", failing_step=3)
    with pytest.raises(UserError, match=r"learning_rate was 0\.001 and is 0\.5"):
        count("recipe.yml", "steps=2")


def test_the_last_evaluation_may_take_other_settings_but_not_another_rate():
    with pytest.raises(Stopped):
        count("recipe.yml", "steps=3", signalled_evaluation=3)
    with pytest.raises(UserError, match="cannot act"):
        count("recipe.yml", "optimizer.learning_rate=0.5")
    for _ in range(2):
        assert count("recipe.yml", "rollout.slots=2").rollout.slots == 2


def test_a_dry_run_goes_on_without_a_folder_that_it_cannot_reach(caplog):
    assert settle_for_dry_run("rl", "recipe.yml", ["output_dir=s3://lab/run"]).steps == 2
    assert "cannot tell whether a run would resume" in caplog.text


@pytest.mark.parametrize("damage", ["", '"first_step": 9'])
def test_a_damaged_record_is_named(damage):
    edit(RUN / "settings_history.json", '"first_step": 1', damage)
    with pytest.raises(UserError, match=r"settings_history\.json is damaged"):
        settled("recipe.yml")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_real_commands_keep_forgotten_overrides(folder, unbroken, kind):
    overrides = ("optimizer.learning_rate=3e-3", "checkpoint.keep=10")
    train(kind, folder, *overrides, "steps=3")
    shown = train(kind, folder, "steps=6", "--dry-run")
    assert "learning_rate: 0.003" in shown.out and "New settings: steps was 3 and is 6" in shown.errors
    train(kind, folder, "steps=6")
    assert saved_steps(folder / "run") == [2, 3, 4, 6]
    assert_same_outcome(folder / "run", unbroken(kind, *overrides))
