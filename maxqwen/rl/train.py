"""RL: sample, score, update, sync.    python -m maxqwen.rl.train CONFIG [key=value ...] [--dry-run]"""

from contextlib import closing

from absl import logging

from maxqwen import hosts
from maxqwen.command import config_parser, parse_config, run_command, stop_requests
from maxqwen.config.schema import Config
from maxqwen.errors import Stopped, UserError
from maxqwen.metrics import PhaseTimer
from maxqwen.rl.episodes import EpisodesFailed, training_samples
from maxqwen.rl.evaluate import evaluation_metrics
from maxqwen.rl.feed import Rollout
from maxqwen.rl.job import Job
from maxqwen.run import Run, open_run, with_earlier_pins
from maxqwen.runtime import CompilationCounter, configure_jax


def train(config: Config) -> Job:
    job = Job(with_earlier_pins(config))
    with closing(job.engine), open_run(job.config, job.mesh, lambda: job.identity) as run:
        job.start(run.restore if run.done else None)
        run.begin(job.resolved_config())
        if run.done:
            _resume(job, run)
        with job.rollouts.running(first_step=run.done + 1):
            last = _run_steps(job, run)
        if last < config.steps:
            raise Stopped(f"stopped by a signal; step {last} is saved, and the same command continues")
        if config.steps and job.trains:
            job.origin.export_run(job.policy.learner.model, run.folder)
            curves = f"tensorboard --logdir {run.folder / 'tensorboard'}"
            logging.info("The model is in %s. For the curves: %s", run.folder / "export", curves)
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


def _run_steps(job: Job, run: Run) -> int:
    """Returns the last step that it took."""
    config, timer = job.config, PhaseTimer()

    def due(step: int, every: int) -> bool:
        return step == config.steps or (every > 0 and step % every == 0)

    job.publish(run.done)
    if not run.done:
        run.scalars(0, _evaluate(job, run, 0, timer) | timer.pop())
    job.rollouts.idle_share()
    with CompilationCounter() as compilations, stop_requests() as signals:
        for step in range(run.done + 1, config.steps + 1):
            metrics, rollout = take_step(job, step, timer)
            metrics["time/sampler_idle_share"] = job.rollouts.idle_share()
            run.samples(step, [episode.record() for episode in rollout.groups[0]], "samples/train")
            stop = any(hosts.gather(bool(signals)))
            failure = None
            if due(step, config.eval.every) and (not stop or step == config.steps):
                try:
                    metrics |= _evaluate(job, run, step, timer)
                except EpisodesFailed as error:
                    failure = error
            times = timer.pop()
            times["time/trainer_idle_share"] = times["time/wait"] / times["time/step"]
            run.scalars(step, metrics | times | {"compilations": compilations.pop()})
            if due(step, config.checkpoint.every) or stop or failure:
                if job.trains:
                    run.save(step, job.policy.learner.state(), _progress(job, run, rollout))
                hosts.gather(None)  # A host that left now would die of a late SIGTERM, and end the save with it.
            if failure:
                raise failure
            if stop:
                return step
    return config.steps


def _evaluate(job: Job, run: Run, step: int, timer: PhaseTimer) -> dict[str, float]:
    if not job.eval_sets:
        return {}
    with timer("eval"):
        results = job.evaluate()
    metrics: dict[str, float] = {}
    for name, groups in results.items():
        run.samples(step, [group[0].record() for group in groups[:4]], f"samples/eval/{name}")
        metrics |= evaluation_metrics(name, groups)
    return metrics


def _progress(job: Job, run: Run, trained: Rollout) -> dict[str, object]:
    baselines = run.progress["baselines"] if run.progress else [each.name for each in job.eval_sets.values()]
    return {"next_prompt": trained.next_prompt, "in_flight": job.feed.in_flight(trained), "baselines": baselines}


def _resume(job: Job, run: Run) -> None:
    job.feed.position = run.progress["next_prompt"]
    if in_flight := run.progress["in_flight"]:
        logging.info("%d prompts were in flight, from %s on. They are sampled again", len(in_flight), in_flight[0])
    for problems in job.eval_sets.values():
        if problems.name not in run.progress["baselines"]:
            logging.warning(
                "%s was added after step 0, so it has no baseline. `maxqwen eval` gives one.", problems.name
            )


def main(argv: list[str] | None = None) -> None:
    parser = config_parser("maxqwen rl", "Trains with GRPO or one of its kin. The same command again resumes.")
    parser.add_argument("--dry-run", action="store_true", help="show the config, a prompt and the plan, and stop")
    parser.add_argument("--target", help="with --dry-run: plan for this hardware (v5p-64, h100-8), not this machine")
    config, arguments = parse_config(parser, argv)
    if arguments.dry_run:
        from maxqwen.plan.dry_run import dry_run

        return dry_run(config, arguments.target)
    if arguments.target:
        raise UserError("--target goes with --dry-run; a run uses this machine's devices. See also maxqwen submit")
    configure_jax()
    with hosts.joined():
        train(config)


if __name__ == "__main__":
    run_command(main)
