"""SIGKILL at seeded moments, one rerun after another on the same folder."""

import os
import random
import signal
import sys
import threading
from functools import partial

import pytest

from tests.faults.support import KINDS, assert_same_outcome, at_call, contents, saved_steps, train
from tests.runs import read_metrics

LONG = ("steps=80", "checkpoint.every=4", "eval.every=7")  # More steps than all the killed runs together can take.
FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def kill(delay=0.0):
    if not delay:
        os.kill(os.getpid(), signal.SIGKILL)
    threading.Timer(delay, kill).start()


def kill_at_file(part, number, delay=0.0):
    """Just before that operation on a path with `part` in it, or `delay` later, when other threads may be writing."""
    seen = []

    def watch(event, arguments):
        if event in FILE_EVENTS and part in str(arguments[0]):
            seen.append(None)
            if len(seen) == number:
                kill(delay)

    sys.addaudithook(watch)


def kill_in_step(number, delay):
    at_call("maxqwen.train.learner:Learner.accumulate", number, partial(kill, delay))


def moments(seed):
    draw = random.Random(seed)
    steps = [partial(kill_in_step, draw.randint(1, 6), draw.uniform(0, 0.05)) for _ in range(7)]
    saves = [partial(kill_at_file, "-tmp", draw.randint(2, 60), draw.choice([0, 0.01, 0.03])) for _ in range(8)]
    log_rewrites = [partial(kill_at_file, ".draft", draw.randint(1, 12)) for _ in range(3)]
    exports = [partial(kill_at_file, ".export.partial", draw.randint(3, 6)) for _ in range(2)]
    return draw.sample(steps + saves + log_rewrites, 18) + exports


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_twenty_kills_change_nothing(folder, unbroken, kind):
    run, saved, cut_saves, repeated = folder / "run", [], 0, 0
    for moment in moments(kind):
        before = set(run.glob("checkpoints/*-tmp*/*"))
        train(kind, folder, *LONG, before=moment, code=-signal.SIGKILL)
        saved.append(max(saved_steps(run), default=0))
        cut_saves += bool(set(run.glob("checkpoints/*-tmp*/*")) - before)
        repeated += (run / "metrics.jsonl").exists() and len(read_metrics(run)) > saved[-1] + 1
    print(f"saved after each kill: {saved}; {cut_saves} cut a save; {repeated} left steps to repeat")
    assert saved == sorted(saved) and len(set(saved)) > 3 and cut_saves >= 3 and repeated >= 5
    assert not (run / "export").exists()
    train(kind, folder, *LONG)

    whole = unbroken(kind, *LONG)
    assert_same_outcome(run, whole)
    assert set(os.listdir(run)) - {"attempts"} == set(os.listdir(whole))
    assert sorted(os.listdir(run / "checkpoints")) == ["76", "80"]
    assert all(row["grad_norm"] > 0 for row in read_metrics(run)[1:])
    assert contents(run / "export")["model.safetensors"] != contents(folder / "model")["model.safetensors"]
