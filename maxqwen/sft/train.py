"""SFT: tokenize, pack, update.    python -m maxqwen.sft.train CONFIG [key=value ...] [--dry-run]"""

import runpy
import sys
import threading
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

from absl import logging

from maxqwen.config.resume import Provenance
from maxqwen.config.schema import Config
from maxqwen.errors import UserError
from maxqwen.sft.job import Job
from maxqwen.sft.stream import Position, Step
from maxqwen.train.identity import different_run
from maxqwen.train.learner import Learner
from maxqwen.train.loop import Loop, check_stop
from maxqwen.train.recorder import Run, check_hosts_agree, open_run, with_earlier_pins
from maxqwen.train.report import Report
from maxqwen.train.run_folder import check_free
from maxqwen.train.timer import PhaseTimer


def train(config: Config, provenance: Provenance | None = None) -> Job:
    """Starts or resumes the run, with every setting as `config` has it. `settle` gives a command's two arguments."""
    check_free(config.output_dir)
    check_hosts_agree(config)
    job = Job(with_earlier_pins(config))
    with open_run(job.resolved_config(), job.mesh, lambda: job.identity, provenance) as run:
        position = _saved_position(job, run) if run.done else job.train_set.start
        job.start(run.restore if run.done else None)
        run.begin()
        with closing(job.train_set.steps(position)) as data:
            if stopped := Loop(config, run, _Training(job, data)).take_steps():
                raise stopped
        if config.steps:
            run.export(job.origin, job.learner.model)
    return job


class _Training:
    shared_faults: tuple[type[Exception], ...] = (UserError,)  # Every host reads every conversation.

    def __init__(self, job: Job, data: Iterator[Step]) -> None:
        self._job, self._data, self.stop = job, data, threading.Event()
        self.learner: Learner | None = job.learner
        self.progress: Any = None

    def step(self, step: int) -> Report:
        timer = PhaseTimer()
        with timer("step"):
            try:
                with timer("wait"):
                    batches, position, metrics = next(self._data)
            except UserError as error:
                if step > 1:
                    error.add_note("A resume allows a row mended in place, or a new sft.long_rows.")
                raise
            metrics |= self._job.update(batches)
        self.progress = {"position": position._asdict(), "digest": self._job.train_set.digest(position)}
        metrics |= timer.pop()
        return Report(metrics | {"trainer/tokens_per_second": metrics["trainer/tokens"] / metrics["time/step"]}, {})

    def evaluate(self) -> Report:
        metrics: dict[str, float] = {}
        timer = PhaseTimer()
        for name, stream in self._job.eval_sets.items():
            with timer("eval"):
                results = self._job.validate(stream, partial(check_stop, self.stop))
            if results["long_rows"]:
                logging.info("%d conversations of %s are too long", results["long_rows"], name)
            metrics |= {f"eval/{name}/{key}": value for key, value in results.items()}
        return Report(metrics | timer.pop(), {})


def _saved_position(job: Job, run: Run) -> Position:
    position = Position(**run.progress["position"])
    if job.train_set.digest(position) != run.progress["digest"]:
        raise different_run(run.folder, ["conversations that it has read from data.train have changed"])
    return position


if __name__ == "__main__":  # The same as `maxqwen sft`.
    sys.argv.insert(1, "sft")
    runpy.run_module("maxqwen", run_name="__main__")
