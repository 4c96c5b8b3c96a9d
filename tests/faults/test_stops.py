"""What ends a run early says so, and the same command then finishes as if nothing had happened."""

import os
import resource
import signal
from functools import partial

import jax
import jax.numpy as jnp
import pytest

from maxqwen.train.learner import Learner
from tests.faults.support import KINDS, assert_same_outcome, at_call, contents, maxqwen, saved_steps, train
from tests.runs import read_metrics

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("kind", KINDS)]

GRADIENT = "maxqwen.train.learner:Learner.accumulate"
EVALUATION = {"rl": "maxqwen.rl.train:RLTrainer._evaluate", "sft": "maxqwen.sft.train:SFTTrainer._validate"}


def fault(target, number, action, *arguments):
    return partial(at_call, target, number, partial(action, *arguments))


def fill_the_disk(room):
    """The kernel then refuses to grow any file past `room`, whichever library writes it."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))


def allocate_a_petabyte():
    jnp.zeros(2**48).block_until_ready()


def poison_second_gradient():
    update, calls = Learner.update, []

    def poisoned(self, gradient, count):
        calls.append(None)
        if len(calls) == 2:
            (first, *rest), structure = jax.tree.flatten(gradient.total)
            gradient = gradient._replace(total=structure.unflatten([first * jnp.nan, *rest]))
        return update(self, gradient, count)

    Learner.update = poisoned


def test_signals_save_and_stop_even_in_an_evaluation(folder, unbroken, kind):
    run = folder / "run"
    result = train(kind, folder, before=fault(GRADIENT, 1, signal.raise_signal, signal.SIGINT), code=1)
    assert "stopped by a signal; step 1 is saved" in result.errors and saved_steps(run) == [1]
    result = train(kind, folder, before=fault(EVALUATION[kind], 1, signal.raise_signal, signal.SIGTERM), code=1)
    assert "step 3 is saved" in result.errors and saved_steps(run) == [2, 3]
    assert read_metrics(run)[-1]["step"] == 3 and "time/eval" not in read_metrics(run)[-1]
    # The evaluation that it owes comes first, so this is the last step's.
    result = train(kind, folder, before=fault(EVALUATION[kind], 2, signal.raise_signal, signal.SIGINT), code=1)
    assert "step 6 is saved" in result.errors and not (run / "export").exists()
    shown = train(kind, folder).out
    assert shown.startswith("step 6/6") and {"rl": "test/reward/mean", "sft": "eval/validation/loss"}[kind] in shown
    assert_same_outcome(run, unbroken(kind))


def test_faults_are_named_and_lose_nothing(folder, unbroken, kind):
    run = folder / "run"
    errors = train(kind, folder, before=poison_second_gradient, code=1).errors
    assert "the gradient's norm is nan" in errors and "Step 1 is saved" in errors

    errors = train(kind, folder, before=fault(GRADIENT, 3, allocate_a_petabyte), code=1).errors
    assert "the device ran out of memory" in errors and "Step 3 is saved" in errors
    assert saved_steps(run) == [1, 2, 3]  # A save that a fault forces replaces none that was due.

    last = contents(run / "checkpoints/3")
    errors = train(kind, folder, before=fault(GRADIENT, 1, fill_the_disk, 30_000), code=1).errors
    assert "the checkpoint of step 4 could not be written" in errors and "File too large" in errors
    assert saved_steps(run) == [1, 2, 3] and contents(run / "checkpoints/3") == last

    largest = max(run.glob("checkpoints/3/state/*/d/*"), key=os.path.getsize)
    largest.write_bytes(bytes(byte ^ (at % 97 == 50) for at, byte in enumerate(largest.read_bytes())))
    everything = contents(run)
    errors = train(kind, folder, code=2).errors
    assert "checkpoints/3 is damaged" in errors and "continue from step 2" in errors and contents(run) == everything
    (run / "checkpoints/3").rename(folder / "damaged")

    export = "maxqwen.weights.origin:Origin.export"
    errors = train(kind, folder, before=fault(export, 1, fill_the_disk, 10_000), code=1).errors
    assert f"the export to {run}/export is unfinished" in errors and not list(run.glob("*export*"))
    maxqwen(folder, "export", "run", "run/export")
    assert_same_outcome(run, unbroken(kind))
