"""What the trainer does around a step, with a real folder, checkpoints and logs."""

import json
import math
import signal

import pytest

from maxqwen.cli.training import fit
from maxqwen.errors import RunError, Stopped, UserError
from maxqwen.train.checkpoints import Checkpoints
from tests.faults.counting import Counting
from tests.faults.support import saved_steps
from tests.runs import read_metrics


def trainer(folder, steps, settings=(), **options):
    config = {"output_dir": folder, "steps": steps, "model": {"path": "."}, "checkpoint": {"every": 3, "keep": 1}}
    return Counting(config, dict(settings), **options)


def take(folder, steps, settings=(), **options):
    fit(trainer(folder, steps, settings, **options))


def scores(folder):
    return [(row["step"], row.get("eval/score")) for row in read_metrics(folder)]


def exported(folder):
    return json.loads((folder / "export/weights").read_text())


def test_saves_that_faults_force_never_push_out_the_one_that_was_due(tmp_path):
    for step in (5, 6):
        with pytest.raises(RunError, match="a fault"):
            take(tmp_path, 9, failing_step=step)
    assert saved_steps(tmp_path) == [3, 4, 5]
    take(tmp_path, 6)
    assert saved_steps(tmp_path) == [6]


def test_a_signal_in_the_first_evaluation_leaves_a_folder_that_starts_again(tmp_path):
    with pytest.raises(Stopped, match="no step had finished"):
        take(tmp_path, 1, signalled_evaluation=0)
    take(tmp_path, 1)
    assert scores(tmp_path) == [(0, 0), (1, 1)]


def test_a_last_evaluation_that_was_once_cut_short_outlasts_a_larger_steps(tmp_path):
    with pytest.raises(Stopped, match="step 1 is saved"):
        take(tmp_path, 1, signalled_evaluation=1)
    for steps in (1, 3):
        take(tmp_path, steps)
    assert scores(tmp_path) == [(0, 0), (1, 1), (2, None), (3, 3)]


def test_steps_taken_by_hand_are_logged_and_saved_on_closing(tmp_path):
    with trainer(tmp_path, 5) as first:
        assert [first.step()["loss"] for _ in range(4)] == [1, 1 / 2, 1 / 3, 1 / 4]
        assert first.evaluate()["eval/score"] == 4 and saved_steps(tmp_path) == []
    assert saved_steps(tmp_path) == [4] and first.steps_done == 4 and not (tmp_path / "export").exists()
    with pytest.raises(UserError, match="this trainer is closed"):
        first.step()
    with trainer(tmp_path, 5) as second:
        assert second.step()["loss"] == 1 / 5
        with pytest.raises(UserError, match="has taken all its 5 steps"):
            second.step()
    for _ in range(2):
        take(tmp_path, 5)
    assert scores(tmp_path) == [(1, None), (2, None), (3, None), (4, None), (5, None), (5, 5)]
    assert exported(tmp_path) == 5


@pytest.mark.parametrize("how", ["by returning True", "by calling stop"])
def test_a_callback_ends_a_run_early_and_it_can_go_on(tmp_path, how):
    seen = []

    def callback(step, metrics):
        seen.append((step, metrics["loss"]))
        if how == "by returning True":
            return step == 2
        return counting.stop() if step == 2 else 17  # As `file.write` returns a number.

    with trainer(tmp_path, 4, callbacks=[callback]) as counting:
        assert counting.fit()["eval/score"] == 2
        assert saved_steps(tmp_path) == [2] and exported(tmp_path) == 2
        counting.fit()
    assert seen == [(step, 1 / step) for step in (1, 2, 3, 4)] and exported(tmp_path) == 4
    assert json.loads((tmp_path / "exports/step_2/export/weights").read_text()) == 2


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_in_a_callback_saves_the_step_and_frees_the_folder(tmp_path, error):
    def callback(step, metrics):
        if step == 2:
            raise error

    with pytest.raises(error, match="Step 2 is saved"):
        trainer(tmp_path, 4, callbacks=[callback]).fit()
    with trainer(tmp_path, 4) as resumed:
        assert resumed.steps_done == 2


def test_an_open_trainer_holds_its_folder(tmp_path):
    with trainer(tmp_path, 1), pytest.raises(UserError, match="close its trainer"):
        trainer(tmp_path, 1)


@pytest.mark.parametrize(("best_is", "best"), [("auto", 2), ("lowest", 5)])
def test_the_best_checkpoint_is_kept_also_across_a_resume(tmp_path, best_is, best):
    score = [99, 1, 7, math.nan, 7, 0, 3, 2, 2, 2].__getitem__
    settings = {"eval.every": 1, "checkpoint.keep_best": "eval/score", "checkpoint.best_is": best_is}
    for steps in (6, 9):
        take(tmp_path, steps, settings, score=score)
        assert saved_steps(tmp_path) == [best, steps]
    assert Checkpoints(tmp_path).record(9)["best"] == {"metric": "eval/score", "value": score(best), "step": best}


def test_the_best_of_a_loss_is_its_lowest(tmp_path):
    take(tmp_path, 2, {"checkpoint.keep_best": "loss"})
    assert saved_steps(tmp_path) == [2]


@pytest.mark.parametrize(("name", "meant", "steps"), [("eval/scores", "eval/score", 0), ("los", "loss", 1)])
def test_a_metric_that_is_never_logged_is_refused_at_once(tmp_path, name, meant, steps):
    with pytest.raises(UserError, match=f"logs no metric {name}. Did you mean {meant}"):
        take(tmp_path, 9, {"checkpoint.keep_best": name})
    assert read_metrics(tmp_path)[-1]["step"] == steps


def test_a_step_that_proves_best_after_its_checkpoint_is_kept(tmp_path):
    settings = {"eval.every": 2, "checkpoint.keep_best": "eval/score"}
    score = [0, 0, 1, 5, 2, 0, 2].__getitem__
    take(tmp_path, 6, settings, score=score, callbacks=[lambda step, _: step == 3])
    assert Checkpoints(tmp_path).record(3)["best"]["step"] == 3
    take(tmp_path, 6, settings, score=score)
    assert saved_steps(tmp_path) == [3, 6]


@pytest.fixture
def ctrl_c_raises():
    """A shell starts its background jobs with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_just_after_an_update_saves_that_step(tmp_path, ctrl_c_raises):
    class Interrupted(Counting):
        def _train(self, step):
            result = super()._train(step)
            if step == 2:
                signal.raise_signal(signal.SIGINT)
            return result

    with pytest.raises(KeyboardInterrupt, match="Step 2 is saved"):
        Interrupted({"output_dir": tmp_path, "steps": 3, "model": {"path": "."}}).fit()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    take(tmp_path, 3)
    assert scores(tmp_path) == [(0, 0), (1, None), (2, None), (3, 3)]


def test_a_checkpoint_that_cannot_be_written_can_be_tried_again(tmp_path):
    with trainer(tmp_path, 4) as counting:
        (tmp_path / "checkpoints").write_text("in the way")
        with pytest.raises(RunError, match="checkpoint of step 3 could not be written"):
            counting.fit()
        (tmp_path / "checkpoints").unlink()
        counting.save()
        assert saved_steps(tmp_path) == [3]
        counting.fit()
    assert exported(tmp_path) == 4


def test_a_run_stays_in_its_folder_when_the_program_changes_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    with trainer("run", 1) as counting:
        monkeypatch.chdir("elsewhere")
        counting.fit()
    assert exported(tmp_path / "run") == 1 and not list((tmp_path / "elsewhere").iterdir())


def test_a_logger_among_the_callbacks_gets_all_that_is_logged_and_may_fail(tmp_path, caplog):
    rows = []

    class Mine:
        episodes = flush = close = lambda *_: None

        def __call__(self, step, metrics):
            rows.append({"step": step} | metrics)
            assert step < 2

    with trainer(tmp_path, 3, callbacks=[Mine()]) as counting:
        counting.evaluate()
        counting.fit()
    assert rows == read_metrics(tmp_path)[:3] and rows[0]["step"] == 0 and "Logging to Mine failed" in caplog.text
