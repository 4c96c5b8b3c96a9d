"""The loop with a real folder, checkpoints and logs, around a training whose one weight counts its steps."""

import pytest

from maxqwen.config.schema import Config
from maxqwen.errors import RunError
from maxqwen.train.loop import Loop
from maxqwen.train.recorder import open_run
from tests.faults.counting import Counting
from tests.faults.support import saved_steps
from tests.models import mesh_of
from tests.runs import read_metrics


def take(folder, steps, failing_step=None, signalled_evaluation=None):
    config = Config(output_dir=str(folder), steps=steps, model={"path": "."}, checkpoint={"every": 3, "keep": 1})
    with open_run(config, mesh_of(), lambda: {"the kind of training": "counting"}) as run:
        run.begin()
        return Loop(config, run, Counting(run.done, failing_step, signalled_evaluation)).take_steps()


def scores(folder):
    return [(row["step"], row.get("score")) for row in read_metrics(folder)]


def test_saves_that_faults_force_never_push_out_the_one_that_was_due(tmp_path):
    for step in (5, 6):
        with pytest.raises(RunError, match="a fault"):
            take(tmp_path, 9, failing_step=step)
    assert saved_steps(tmp_path) == [3, 4, 5]
    take(tmp_path, 6)
    assert saved_steps(tmp_path) == [6]


def test_a_signal_in_the_first_evaluation_leaves_a_folder_that_starts_again(tmp_path):
    assert "no step had finished" in str(take(tmp_path, 1, signalled_evaluation=0))
    assert take(tmp_path, 1) is None and scores(tmp_path) == [(0, 0), (1, 1)]


def test_a_last_evaluation_that_was_once_cut_short_outlasts_a_larger_steps(tmp_path):
    assert "step 1 is saved" in str(take(tmp_path, 1, signalled_evaluation=1))
    for steps in (1, 3):
        take(tmp_path, steps)
    assert scores(tmp_path) == [(0, 0), (1, 1), (2, None), (3, 3)]
