"""Nothing that a run has made is replaced."""

import errno
import itertools
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from maxqwen.cli import init
from maxqwen.errors import RunError, UserError, exit_status
from maxqwen.train.loggers.journal import Journal
from maxqwen.train.run_folder import has_current_export
from tests.faults.counting import count
from tests.faults.support import contents
from tests.runs import read_metrics


class Killed(BaseException):
    pass


def start(run, *overrides, **options):
    return count("quickstart", f"output_dir={run}", "lora.rank=2", "checkpoint.every=2", *overrides, **options)


def exported(run):
    """The step of each export and adapter."""
    return {str(path.parent.relative_to(run)): int(path.read_text()) for path in run.glob("**/[ea]*/weights")}


def both(place, step):
    return {f"{place}export": step, f"{place}adapter": step}


@pytest.fixture(scope="module")
def three_steps(tmp_path_factory):
    start(folder := tmp_path_factory.mktemp("run"), "steps=3")
    return folder


@pytest.fixture
def run(three_steps, tmp_path):
    return shutil.copytree(three_steps, tmp_path / "run")


@pytest.mark.parametrize(
    ("deleted", "message"),
    [
        ([], "holds an export"),
        (["export"], "holds an adapter"),
        (["export", "adapter"], "holds the metrics of 3 steps"),
        (["export", "adapter", "settings_history.json"], "holds the metrics of 3 steps"),
    ],
)
def test_what_is_left_of_a_run_stops_a_new_one(run, deleted, message):
    for name in ("checkpoints", *deleted):
        (run / name).rename(run.parent / name)
    before = contents(run)
    with pytest.raises(UserError, match=message):
        start(run, "steps=3")
    assert contents(run) == before


@pytest.mark.parametrize(
    "name", ["exports/step_1/export/config.json", "config.json", "adapter_config.json", "config.yml"]
)
def test_so_does_a_model_or_a_users_config(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=name.partition("/")[0]):
        start(tmp_path)
    assert list(contents(tmp_path)) == [name]


def test_a_run_that_saved_nothing_starts_again_and_keeps_its_logs(tmp_path):
    for number in (1, 2):
        with pytest.raises(RunError, match="a fault"):
            start(tmp_path, f"seed={number}", failing_step=1)
    earlier = {name: digest for name, digest in contents(tmp_path).items() if not name.startswith(("att", "settings"))}
    assert start(tmp_path, "steps=1").seed == 0
    assert (
        contents(tmp_path / "attempts/2") == earlier and "seed: 1" in (tmp_path / "attempts/1/config.yml").read_text()
    )
    assert [row["step"] for row in read_metrics(tmp_path)] == [0, 1]


def test_a_run_that_is_killed_as_it_begins_its_only_save_starts_again(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("maxqwen.train.checkpoints.Checkpoints.save", Mock(side_effect=Killed))
        start(tmp_path, "steps=1")
    start(tmp_path, "steps=1")
    assert read_metrics(tmp_path / "attempts/1")[-1]["step"] == 1 and exported(tmp_path) == both("", 1)


def test_every_earlier_export_is_kept_under_its_step(run):
    start(run, "steps=4")
    start(run, "steps=5")
    earlier = both("exports/step_3/", 3) | both("exports/step_4/", 4)
    assert exported(run) == earlier | both("", 5)
    for _ in range(2):  # Going back repeats step 5, perhaps to other weights.
        shutil.rmtree(run / "checkpoints/5")
        start(run)
    assert exported(run) == earlier | both("exports/step_5/", 5) | both("exports/step_5.2/", 5) | both("", 5)


def test_a_finished_run_writes_only_the_export_that_it_lacks(run):
    (run / "export/weights").write_text("-1")
    shutil.rmtree(run / "adapter")
    start(run)
    assert exported(run) == {"export": -1, "adapter": 3}


def test_an_export_of_no_known_step_is_kept_too(run):
    (run / ".export-outdated").touch()
    start(run)
    assert exported(run) == both("exports/step_unknown/", 3) | both("", 3)


def test_a_kill_at_any_move_of_an_export_loses_none(run, tmp_path, monkeypatch):
    def kill_at(number):
        calls = itertools.count()

        def counted(original):
            def call(path, *arguments, **options):
                if path.name.startswith((".export", "export", ".adapter", "adapter")) and next(calls) == number:
                    raise Killed
                return original(path, *arguments, **options)

            return call

        for name in ("rename", "unlink"):
            monkeypatch.setattr(Path, name, counted(getattr(Path, name)))

    for number in itertools.count():
        folder = shutil.copytree(run, tmp_path / str(number))
        kill_at(number)
        try:
            start(folder, "steps=4")
            break
        except Killed:
            assert list(exported(folder).values()).count(3) == 2 and not has_current_export(folder)
        finally:
            monkeypatch.undo()
        start(folder)
        assert exported(folder) == both("exports/step_3/", 3) | both("", 4)
    assert number >= 5


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no device that is always full")
def test_a_log_on_a_full_disk_is_named(tmp_path):
    (path := tmp_path / "samples.jsonl").symlink_to("/dev/full")
    journal = Journal(path)
    with pytest.raises(RunError, match=f"{path} cannot be written: No space left on device"):
        journal.append(b"{}\n")
    journal.close()


def test_any_other_failed_write_is_named_plainly():
    assert exit_status(OSError(errno.ENOSPC, "No space left on device", "a.jsonl")) == (
        1,
        "a.jsonl: No space left on device",
    )


def test_init_leaves_nothing_behind_when_a_write_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(init, "starter_files", lambda _: {"rl.yml": "", "absent/train.jsonl": ""})
    with pytest.raises(RunError, match=r"absent/train\.jsonl cannot be written"):
        init.main([str(tmp_path)])
    assert not list(tmp_path.iterdir())
