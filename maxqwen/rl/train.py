"""RL: sample, score, update, sync.    python -m maxqwen.rl.train CONFIG [key=value ...] [--dry-run]"""

import runpy
import sys
from contextlib import closing
from typing import Any

from absl import logging

from maxqwen.config.resume import Provenance
from maxqwen.config.schema import Config
from maxqwen.rl.episodes import EpisodesFailed, training_samples
from maxqwen.rl.evaluate import evaluation_metrics
from maxqwen.rl.feed import Rollout
from maxqwen.rl.job import Job
from maxqwen.train.loop import Loop
from maxqwen.train.recorder import check_hosts_agree, open_run, with_earlier_pins
from maxqwen.train.report import Report
from maxqwen.train.run_folder import check_free
from maxqwen.train.timer import PhaseTimer


def train(config: Config, provenance: Provenance | None = None) -> Job:
    """Starts or resumes the run, with every setting as `config` has it. `settle` gives a command's two arguments."""
    check_free(config.output_dir)
    check_hosts_agree(config)
    job = Job(with_earlier_pins(config))
    with closing(job.engine), open_run(job.resolved_config(), job.mesh, lambda: job.identity, provenance) as run:
        job.start(run.restore if run.done else None)
        run.begin()
        training = _Training(job, run.progress)
        with job.rollouts.running(first_step=run.done + 1):
            job.publish(run.done)
            stopped = Loop(config, run, training).take_steps()
        if stopped:
            raise stopped
        if config.steps:
            run.export(job.origin, job.policy.learner.model if job.trains else None)
    return job


def take_step(job: Job, step: int, timer: PhaseTimer) -> tuple[dict[str, float], Rollout]:
    with timer("step"):
        with timer("wait"):
            rollout = job.rollouts.next()
        metrics = {"rollout/staleness": float(step - 1 - rollout.version)}
        with timer("train"):
            # Also the steps that wait their turn, so that the old weights which vouch for them can be freed.
            for each in [rollout, *job.rollouts.ready()]:
                if each.witness is not None:
                    samples, _ = training_samples(each.groups, job.config)
                    each.metrics |= job.policy.compare(each.witness, samples, each.version)
                    each.witness = None
            if job.trains:
                metrics |= job.policy.update(*training_samples(rollout.groups, job.config), version=step - 1)
        with timer("sync"):
            job.publish(version=step)
    return rollout.metrics | metrics, rollout


class _Training:
    shared_faults: tuple[type[Exception], ...] = (EpisodesFailed,)

    def __init__(self, job: Job, progress: Any) -> None:
        self._job, self.stop = job, job.cancelled
        self.learner = job.policy.learner if job.trains else None
        names = [problems.name for problems in job.eval_sets.values()]
        self.progress = progress or {"next_prompt": 0, "in_flight": [], "baselines": names}
        job.feed.position = self.progress["next_prompt"]
        if in_flight := self.progress["in_flight"]:
            logging.info("%d prompts were in flight, from %s on. They are sampled again", len(in_flight), in_flight[0])
        for name in names:
            if name not in self.progress["baselines"]:
                logging.warning("%s was added after step 0, so it has no baseline. `maxqwen eval` gives one.", name)

    def step(self, step: int) -> Report:
        job, timer = self._job, PhaseTimer()
        job.rollouts.idle_share()  # Leaves out the evaluation and the save before this step.
        metrics, rollout = take_step(job, step, timer)
        self.progress = self.progress | {"next_prompt": rollout.next_prompt, "in_flight": job.feed.in_flight(rollout)}
        metrics |= timer.pop()
        metrics["time/sampler_idle_share"] = job.rollouts.idle_share()
        metrics["time/trainer_idle_share"] = metrics["time/wait"] / metrics["time/step"]
        return Report(metrics, {"samples/train": [episode.record() for episode in rollout.groups[0]]})

    def evaluate(self) -> Report:
        if not self._job.eval_sets:
            return Report({}, {})
        timer = PhaseTimer()
        with timer("eval"):
            results = self._job.evaluate()
        metrics: dict[str, float] = {}
        samples = {}
        for name, groups in results.items():
            metrics |= evaluation_metrics(name, groups)
            samples[f"samples/eval/{name}"] = [group[0].record() for group in groups[:4]]
        return Report(metrics | timer.pop(), samples)


if __name__ == "__main__":  # The same as `maxqwen rl`.
    sys.argv.insert(1, "rl")
    runpy.run_module("maxqwen", run_name="__main__")
