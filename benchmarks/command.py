"""Sides that run `maxqwen rl` itself, on random weights, and time it by the metrics that it logs.

If MAXQWEN_BASELINE names a checkout of another commit, these rows also run that one's command.
"""

import atexit
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Case, Side

ROOT = Path(__file__).parents[1]
# This process only waits, and must leave the device's memory to the command.
_NO_MEMORY = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_PHASES = ("time/step", "time/rollout", "time/train", "time/sync", "rollout/length", "trainer/row_fill")


class Run:
    """A command in progress. `arguments` follow `maxqwen rl`, and `tree` is the checkout whose code it runs."""

    def __init__(self, tree: Path, config: dict[str, Any], arguments: list[str], *launcher_options: str) -> None:
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        (folder / "config.json").write_text(json.dumps(config))
        settings = [f"model.path={folder}", "model.init=random", "data.eval=null", f"output_dir={folder}/run"]
        command = [sys.executable, "-m", "benchmarks.launcher", *launcher_options, str(tree), *arguments, *settings]
        environment = {name: value for name, value in os.environ.items() if name not in _NO_MEMORY}
        self._process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=2)
        self._metrics = folder / "run/metrics.jsonl"
        self._step = 0
        atexit.register(self.kill)

    def next_step(self) -> dict[str, float]:
        """Waits for the next step, and returns its metrics."""
        self._step += 1
        while self._process.poll() is None:
            lines = self._metrics.read_text().split("\n")[:-1] if self._metrics.exists() else []
            if found := [metrics for metrics in map(json.loads, lines) if metrics["step"] == self._step]:
                return found[0]
            time.sleep(0.05)
        raise RuntimeError(f"the command exited with {self._process.returncode} before step {self._step}")

    def kill(self) -> None:
        """Ends the command without a checkpoint."""
        self._process.kill()
        self._process.wait()


def steps(tree: Path, config: dict[str, Any], arguments: list[str], *options: str, timed: str = "time/step") -> Case:
    """A run is the command's next step, and its time is the metric that `timed` names."""
    command = Run(tree, config, arguments, *options)
    notes: dict[str, Any] = {"peak_bytes": None}

    def run() -> dict[str, float]:
        metrics = command.next_step()
        notes.update({name: metrics[name] for name in _PHASES})
        return metrics

    return Case(run, _error, notes, seconds=lambda metrics: metrics[timed], runs=3)


def start(tree: Path, config: dict[str, Any], arguments: list[str]) -> Case:
    """A run is a new command, until it has logged step 1. The first run fills the compilation cache."""

    def run() -> dict[str, float]:
        command = Run(tree, config, arguments)
        metrics = command.next_step()
        command.kill()
        return metrics

    return Case(run, _error, {"peak_bytes": None}, runs=1)


def sides(prepare: Callable[..., Case], *arguments: Any, **options: Any) -> tuple[Side, dict[str, Side]]:
    """Our side, and the peer `baseline` if there is one. `prepare` gets the checkout before the other arguments."""

    def side(tree: Path) -> Side:
        return Side(partial(prepare, tree, *arguments, **options), environment=_NO_MEMORY)

    baseline = os.environ.get("MAXQWEN_BASELINE")
    return side(ROOT), {"baseline": side(Path(baseline).absolute())} if baseline else {}


def toy_task(environment: str) -> list[str]:
    """The settings for the quickstart's questions, under an environment of `launcher.py`."""
    quickstart = ROOT / "configs/quickstart"
    sources = [f"model.tokenizer={quickstart}/model", f"data.train={quickstart}/train.jsonl"]
    return [*sources, f"environment.name=benchmarks.launcher:{environment}", "environment.max_turns=1"]


def _error(metrics: dict[str, float]) -> float:
    return metrics["policy/logprob_gap"] if metrics["grad_norm"] > 0 else 1.0
