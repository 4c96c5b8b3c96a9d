"""GRPO: sample, score, update, sync.    python -m maxqwen.rl.train CONFIG [key=value ...] [--dry-run]"""

from contextlib import closing
from pathlib import Path

from absl import logging

from maxqwen import run_folder
from maxqwen.checkpoint import Checkpoints
from maxqwen.command import config_parser, parse_config, run_command, stop_requests
from maxqwen.config.schema import Config
from maxqwen.config.sources import keep_pins
from maxqwen.errors import RunError, UserError
from maxqwen.metrics import PhaseTimer, RunLog
from maxqwen.rl.collect import Group, rollout_metrics, training_samples
from maxqwen.rl.environment import Environment
from maxqwen.rl.evaluate import evaluation_metrics
from maxqwen.rl.job import Job
from maxqwen.runtime import CompilationCounter, configure_jax


def train(config: Config, environment: Environment | None = None) -> Job:
    folder = run_folder.run_path(config.output_dir)
    if run_folder.has_checkpoints(folder):
        config = keep_pins(config, run_folder.read_run_config(folder))
    job = Job(config, environment)
    with closing(job.engine), run_folder.exclusive(folder):
        checkpoints = Checkpoints(folder, config.checkpoint.keep)
        done = _start_or_resume(job, folder, checkpoints)
        with RunLog(folder, total_steps=config.steps, resume_step=done or None) as log:
            _run_steps(job, done, log, checkpoints)
        if not config.steps:
            return job
        job.origin.export(job.policy.learner.model, folder / "export")
    logging.info(
        "The model is in %s. For the curves: tensorboard --logdir %s", folder / "export", folder / "tensorboard"
    )
    return job


def take_step(job: Job, step: int, timer: PhaseTimer) -> tuple[dict[str, float], list[Group]]:
    with timer("step"):
        with timer("rollout"):
            groups = job.rollout(step)
        metrics = rollout_metrics(groups)
        with timer("train"):
            metrics |= job.policy.update(training_samples(groups, job.config.rl.mask_truncated), version=step - 1)
        with timer("sync"):
            job.sync(job.policy.learner.model, version=step)
    return metrics | job.engine.metrics(), groups


def _start_or_resume(job: Job, folder: Path, checkpoints: Checkpoints) -> int:
    done = max(checkpoints.steps, default=0)
    if not done:
        run_folder.check_unused(folder)
    identity = job.identity  # Now, while the source is as the run finds it.
    if done:
        run_folder.check_same_run(folder, checkpoints.origin(done), identity)
        if done > job.config.steps:
            raise UserError(f"{folder} is already at step {done}, past steps={job.config.steps}")
        logging.info("Resuming %s after step %d", folder, done)
    job.start((checkpoints, done) if done else None)
    run_folder.write_config(folder, job.resolved_config())
    return done


def _run_steps(job: Job, done: int, log: RunLog, checkpoints: Checkpoints) -> None:
    config, learner, timer = job.config, job.policy.learner, PhaseTimer()

    def due(step: int, every: int) -> bool:
        return step == config.steps or (every > 0 and step % every == 0)

    def evaluate(step: int) -> dict[str, float]:
        if job.eval_set is None:
            return {}
        with timer("eval"):
            groups = job.evaluate()
        log.samples(step, job.collector.examples([group[0] for group in groups[:4]]), tag="samples/eval")
        return evaluation_metrics(job.eval_set.name, groups)

    job.sync(learner.model, done)
    if not done:
        log.scalars(0, evaluate(0) | timer.pop())
    with CompilationCounter() as compilations, stop_requests() as stop:
        for step in range(done + 1, config.steps + 1):
            metrics, groups = take_step(job, step, timer)
            log.samples(step, job.collector.examples(groups[0]), tag="samples/train")
            if due(step, config.eval.every) and (not stop or step == config.steps):
                metrics |= evaluate(step)
            log.scalars(step, metrics | timer.pop() | {"compilations": compilations.pop()})
            if due(step, config.checkpoint.every) or stop:
                log.flush()
                checkpoints.save(step, learner.state(), job.identity)
                if stop and step < config.steps:
                    raise RunError(f"stopped by a signal; step {step} is saved, and the same command continues")


def main(argv: list[str] | None = None) -> None:
    parser = config_parser("maxqwen rl", "Trains with GRPO. The same command again resumes.")
    parser.add_argument("--dry-run", action="store_true", help="show the config, a prompt and the plan, and stop")
    parser.add_argument("--target", help="with --dry-run: plan for this hardware (v5p-64, h100-8), not this machine")
    config, arguments = parse_config(parser, argv)
    if arguments.dry_run:
        from maxqwen.plan.dry_run import dry_run

        return dry_run(config, arguments.target)
    if arguments.target:
        raise UserError("--target goes with --dry-run; a run uses this machine's devices. See also maxqwen submit")
    configure_jax()
    train(config)


if __name__ == "__main__":
    run_command(main)
