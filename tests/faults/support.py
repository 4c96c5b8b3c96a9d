"""Runs commands on a tiny model, each in a process of its own. They fork from one that has imported everything."""

import gc
import hashlib
import multiprocessing
import os
import pkgutil
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from maxqwen import cli
from tests.runs import read_metrics

STORED = Path(__file__).parent / "format_1"
KINDS = ("rl", "sft")
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["maxqwen.cli.training", "grain", "tensorboardX", __name__])
_VARYING = ("time/", "compilations", "trainer/tokens_per_second")


class Result(NamedTuple):
    code: int
    out: str
    errors: str


def workspace(folder):
    """The model, the data, and the configs `rl.yml` and `sft.yml`, whose runs go to `run/`."""
    shutil.copytree(STORED / "inputs", folder, dirs_exist_ok=True)
    return folder


def maxqwen(folder, *arguments, code=0, before=None):
    """`before` is called in the new process, to arrange a fault."""
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as errors:
        process = _CONTEXT.Process(target=_main, args=(folder, arguments, before, out.name, errors.name))
        process.start()
        process.join(300)
        process.kill()
        result = Result(process.exitcode, out.read(), errors.read())
    assert result.code == code and "Traceback" not in result.errors, result.errors
    return result


def train(kind, folder, *overrides, **options):
    return maxqwen(folder, kind, f"{kind}.yml", *overrides, **options)


def _main(folder, arguments, before, out, errors):
    gc.freeze()  # Collecting the imported modules would copy all their pages.
    for path, number in ((out, 1), (errors, 2)):
        os.dup2(os.open(path, os.O_WRONLY), number)
    os.chdir(folder)
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if before:
        before()
    sys.argv = ["maxqwen", *map(str, arguments)]
    cli.main()


def at_call(target, number, action):
    """Calls `action` just before that call of `module:Class.method`."""
    owner, method = pkgutil.resolve_name(target.rpartition(".")[0]), target.rpartition(".")[2]
    original, calls = getattr(owner, method), []

    def counted(*arguments, **options):
        calls.append(None)
        if len(calls) == number:
            action()
        return original(*arguments, **options)

    setattr(owner, method, counted)


def saved_steps(run):
    return sorted(int(path.name) for path in run.glob("checkpoints/*") if path.name.isdigit())


def newest_state(run):
    """As bytes, read by Orbax alone."""
    reader, path = ocp.PyTreeCheckpointer(), run / f"checkpoints/{saved_steps(run)[-1]}/state"
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), reader.metadata(path).item_metadata.tree)
    return jax.tree.map(np.ndarray.tobytes, reader.restore(path, restore_args=as_numpy))


def outcome(run):
    """All of a run that must not depend on how often it was stopped."""
    # Without purging, TensorBoard's reader shows every event that is on the disk.
    board = EventAccumulator(str(run / "tensorboard"), {"scalars": 0, "tensors": 0}, purge_orphaned_data=False).Reload()
    curves = {tag: [(event.step, event.value) for event in board.Scalars(tag)] for tag in board.Tags()["scalars"]}
    return {
        "metrics": [{k: None if k.startswith(_VARYING) else v for k, v in row.items()} for row in read_metrics(run)],
        "curves": {tag: [s for s, _ in curve] if tag.startswith(_VARYING) else curve for tag, curve in curves.items()},
        "texts": {tag: [(e.step, e.tensor_proto) for e in board.Tensors(tag)] for tag in board.Tags()["tensors"]},
        "samples": (run / "samples.jsonl").read_text(),
        "state": newest_state(run),
        "export": contents(run / "export"),
    }


def assert_same_outcome(run, other):
    got, want = outcome(run), outcome(other)
    assert got["metrics"] == want["metrics"]
    assert [part for part in want if got[part] != want[part]] == []


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
