"""Resuming the runs in format_1/. Users have folders like these, so they must keep opening: never make them again."""

import shutil
import subprocess
import sys

import pytest
from safetensors.numpy import load_file, save_file

from maxqwen.cli import sft
from maxqwen.errors import UserError
from maxqwen.plan import kinds
from maxqwen.train import identity
from maxqwen.train.checkpoints import Checkpoints
from maxqwen.train.export import export_run
from maxqwen.train.run_folder import has_current_export, read_run_config
from maxqwen.train.settings import settle
from tests.faults.support import KINDS, STORED, contents, outcome, saved_steps, train
from tests.runs import read_metrics

MADE_WITH = {"rl": [], "sft": ["lora.rank=2"]}


@pytest.fixture
def run(folder, kind, monkeypatch):
    monkeypatch.chdir(folder)
    return shutil.copytree(STORED / kind, folder / "run")


def assert_refused(kind, run, message, *overrides):
    """Here, since a refusal comes before anything is compiled."""
    before = contents(run)
    with pytest.raises(UserError, match=message):
        kinds.KINDS[kind].trainer(f"{kind}.yml", [*MADE_WITH[kind], *overrides])
    assert contents(run) == before


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_checkpoint_gives_the_export_that_was_stored_with_it(run, folder):
    export_run(run, folder / "again", dtype="bfloat16")
    weights = [contents(at)["model.safetensors"] for at in (folder / "again", run / "export", folder / "model")]
    assert weights[0] == weights[1] != weights[2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_run_continues_with_more_steps(run, folder, kind):
    errors = train(kind, folder, "steps=3", "optimizer.learning_rate=0").errors
    assert "steps was 2 and is 3" in errors and "optimizer.learning_rate was 0.001 and is 0.0" in errors
    *earlier, last = read_metrics(run)
    assert earlier == read_metrics(STORED / kind) and last["step"] == 3 and last["grad_norm"] > 0
    now, then = outcome(run), outcome(STORED / kind)
    assert now["curves"]["loss"][:2] == then["curves"]["loss"] and saved_steps(run) == [2, 3]
    assert now["state"]["weights"] == then["state"]["weights"] and now["state"]["mu"] != then["state"]["mu"]
    assert has_current_export(run)
    for name in ("export", "adapter"):
        assert contents(run / "exports/step_2" / name) == contents(STORED / kind / name)


@pytest.mark.parametrize(
    ("kind", "override", "message"),
    [
        ("rl", "rl.objective=gspo", "rl.objective was dr_grpo and is gspo"),
        ("rl", "rl.kl_beta=0", "rl.kl_beta was 0.01 and is 0.0"),
        ("rl", "reward.require_tags=true", "reward.require_tags was false and is true"),
        ("rl", "environment.name=null", "environment.name was checksum and is maths"),
        ("rl", "data.instruction=Go.", 'data.instruction was "" and is Go.'),
        ("rl", "data.train=test.jsonl", "data.train was 40 problems .* and is 3 problems"),
        ("rl", "steps=1", "already at step 2"),
        ("sft", "data.train=validation.jsonl", "data.train was 40 conversations and is 6"),
        ("sft", "sft.sequence_length=128", "sft.sequence_length was 64 and is 128"),
        ("sft", "lora.rank=0", "lora was rank 2.* and is off"),
        ("sft", "seed=1", "seed was 0 and is 1"),
        ("sft", "model.init=random", r"the model's weights was \w+ and is random"),
    ],
)
def test_a_changed_setting_is_named(run, kind, override, message):
    assert_refused(kind, run, message, override)


@pytest.mark.parametrize(
    ("kind", "file", "old", "new", "message"),
    [
        ("rl", "problems.jsonl", '"26"', '"27"', r"data.train was 40 problems \(\w+\) and is 40 problems"),
        ("sft", "solutions.jsonl", "marbles", "stamps", "conversations that it has read from data.train have changed"),
        ("rl", "model/config.json", "10000.0", "500.0", "rope.theta was 10000.0 and is 500.0"),
        ("rl", "model/chat_template.jinja", "<think>", "<think> ", "the tokenizer or its chat template was"),
        ("sft", "run/checkpoints/2/run/metadata", '"used": 4', '"used": 5', "2 is damaged.*no earlier one"),
        ("rl", "run/checkpoints/2/run/metadata", '"format": 1', '"format": 2', "has format 2.*Upgrade maxqwen"),
    ],
)
def test_a_changed_file_is_named(run, folder, kind, file, old, new, message):
    edit(folder / file, old, new)
    assert_refused(kind, run, message)


@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_run_refuses_another_rate(run, kind):
    message = "cannot act: optimizer.learning_rate was 0.001 and is 0.1. Raise steps"
    assert_refused(kind, run, message, "steps=2", "optimizer.learning_rate=0.1")


@pytest.mark.parametrize("kind", ["sft"])
def test_with_no_record_of_the_file_the_saved_settings_win_and_only_a_larger_steps_is_new(run, folder, caplog):
    edit(folder / "sft.yml", "1e-3", "5e-5")
    config, _ = settle("sft", "sft.yml")
    assert (config.optimizer.learning_rate, config.lora.rank, config.steps) == (1e-3, 2, 6)
    assert "no record of what sft.yml said" in caplog.text and "file: optimizer.learning_rate\n" in caplog.text
    with pytest.raises(UserError, match=r"learning_rate was 0.001 and is 5e-05.*give them again"):
        sft.main(["sft.yml", "steps=2", "--dry-run"])


@pytest.mark.parametrize("kind", ["rl"])
def test_with_no_record_a_path_that_is_gone_yields_to_the_files(run):
    edit(run / "config.yml", "name: reward.py", "name: /moved/away/reward.py")
    assert settle("rl", "rl.yml")[0].environment.name == "reward.py:checksum"


@pytest.mark.parametrize("kind", ["rl"])
def test_other_weights_and_the_other_kind_of_training_are_named(run, folder):
    assert_refused("sft", run, "different run: the kind of training was RL and is SFT. Undo")
    path = folder / "model/model.safetensors"
    save_file({name: -tensor for name, tensor in load_file(path).items()}, path)
    assert_refused("rl", run, "different run: the model's weights was")


@pytest.mark.parametrize("kind", ["sft"])
def test_a_setting_that_the_run_lacks_had_its_default(run):
    edit(run / "config.yml", "  mtp_weight: 0.0\n", "")
    assert read_run_config(run).sft.mtp_weight == 0
    now = Checkpoints(run).record(2)["identity"]
    older = {key: value for key, value in now.items() if key not in ("sft.mtp_weight", "the model's norm_eps")}
    identity.check_same_run(run, older, now)
    with pytest.raises(UserError, match=r"run: sft.mtp_weight was 0.0 and is 0.3\. Undo"):
        identity.check_same_run(run, older, now | {"sft.mtp_weight": 0.3})


@pytest.mark.parametrize("kind", ["rl"])
def test_a_newer_format_explains_an_unknown_setting(run):
    edit(run / "config.yml", "steps: 2", "steps: 2\nnovelty: true")
    with pytest.raises(UserError, match="novelty"):
        read_run_config(run)
    edit(run / "checkpoints/2/run/metadata", '"format": 1', '"format": 2')
    with pytest.raises(UserError, match="from a newer maxqwen"):
        read_run_config(run)


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_run_is_refused_before_it_takes_a_device(run, kind, monkeypatch):
    script = (
        "from pathlib import Path; from maxqwen.train.run_folder import exclusive\n"
        "with exclusive(Path('run')): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with monkeypatch.context() as patch:
            patch.setattr("jax.devices", pytest.fail)
            assert_refused(kind, run, "another run is writing to run")
        first.kill()
    assert_refused(kind, run, "already at step 2", "steps=1")  # A kill leaves no lock behind.
