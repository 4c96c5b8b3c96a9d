"""A real full disk: a small tmpfs that only the test's own processes see."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.faults.support import KINDS, assert_same_outcome, at_call, saved_steps, train

ON_SMALL_DISK = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4m none "$0" && "$@"']
SAVE = "maxqwen.train.checkpoints:Checkpoints.save"


def leave_room(run, kibibytes):
    (run / "ballast").write_bytes(bytes(shutil.disk_usage(run).free - 1024 * kibibytes))


def fill_it_again_and_again(kind, folder, whole):
    run = folder / "run"

    def fails(message, target, call, room):
        errors = train(
            kind, folder, before=partial(at_call, target, call, partial(leave_room, run, room)), code=1
        ).errors
        assert message in errors and "No space left on device" in errors, errors
        (run / "ballast").unlink()

    fails("config.yml cannot be written", "maxqwen.train.recorder:Recorder.begin", 1, room=0)
    fails("step 4 could not be written", SAVE, 2, room=100)
    fails("cannot be written", "maxqwen.train.loggers.jsonl:JsonlLogger.__init__", 1, room=0)
    fails("step 4 could not be written", SAVE, 1, room=0)
    assert saved_steps(run) == [2]
    # SFT's short log lines still fit in their files' last pages, so its next save is the first write to fail.
    first_write = ".jsonl cannot be written" if kind == "rl" else "step 4 could not be written"
    fails(first_write, "maxqwen.train.learner:Learner.accumulate", 1, room=0)
    fails(f"the export to {run}/export is unfinished", "maxqwen.weights.origin:Origin.export", 1, room=12)
    train(kind, folder)
    assert_same_outcome(run, whole)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_full_disk_is_named_at_every_write_and_loses_nothing(folder, unbroken, kind):
    (folder / "run").mkdir()
    on_small_disk = [*ON_SMALL_DISK, folder / "run"]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("this user cannot mount a tmpfs in a namespace")
    subprocess.run([*on_small_disk, sys.executable, "-m", __name__, kind, folder, unbroken(kind)], check=True)


if __name__ == "__main__":
    fill_it_again_and_again(sys.argv[1], *map(Path, sys.argv[2:]))
