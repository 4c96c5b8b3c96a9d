import ctypes
import gc
import json
from pathlib import Path

import jax.numpy as jnp
import pytest

from maxqwen.train.checkpoints import Checkpoints
from tests.faults.support import KINDS, at_call, train

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads Linux's accounts")]

STEPS = (100, 500)
M_ARENA_MAX = -8


def usage():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    files = len(list(Path("/proc/self/fd").iterdir()))
    return {"bytes": 1024 * int(status["RssAnon"].split()[0]), "threads": int(status["Threads"]), "files": files}


def note_memory():
    now = usage()
    with open("memory.jsonl", "a") as notes:
        print(json.dumps(now), file=notes)


def watch_memory():
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)  # Each new thread's own heap would keep pages that nothing uses.
    for step in STEPS:
        at_call("maxqwen.train.learner:Learner.update", step, note_memory)


@pytest.mark.parametrize("kind", KINDS)
def test_host_memory_is_flat_over_500_steps(folder, kind):
    train(kind, folder, "steps=500", "eval.every=25", "checkpoint.every=25", before=watch_memory)
    early, late = map(json.loads, (folder / "memory.jsonl").read_text().splitlines())
    print(early, late)
    # Keeping each step's gradient, of 29 KB, would add 12 MB.
    assert late["bytes"] - early["bytes"] < 8e6
    assert late["threads"] <= early["threads"] + 4 and late["files"] <= early["files"]


def test_a_save_keeps_no_copy_of_the_state(tmp_path):
    checkpoints, used = Checkpoints(tmp_path), []
    for step in range(1, 13):
        checkpoints.save(step, {name: jnp.full(2_500_000, step, jnp.float32) for name in "abcd"}, {}, keep=1)
        used.append(usage()["bytes"])
    print(used)
    assert used[-1] - used[3] < 80e6  # Eight copies would add 320 MB.
