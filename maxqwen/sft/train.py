"""SFT: tokenize, pack, update.    python -m maxqwen.sft.train CONFIG [key=value ...] [--dry-run]"""

from collections.abc import Iterator
from contextlib import closing

from absl import logging

from maxqwen import hosts
from maxqwen.command import config_parser, parse_config, run_command, stop_requests
from maxqwen.config.schema import Config
from maxqwen.errors import Stopped, UserError
from maxqwen.metrics import PhaseTimer
from maxqwen.run import Run, open_run, with_earlier_pins
from maxqwen.runtime import CompilationCounter, configure_jax
from maxqwen.sft.dry_run import dry_run
from maxqwen.sft.job import Job
from maxqwen.sft.stream import Position, Step


def train(config: Config) -> Job:
    job = Job(with_earlier_pins(config))
    with open_run(job.config, job.mesh, lambda: job.identity) as run:
        position = _saved_position(job, run) if run.done else job.train_set.start
        job.start(run.restore if run.done else None)
        run.begin(job.resolved_config())
        with closing(job.train_set.steps(position)) as data:
            last = _run_steps(job, run, data, position)
        if last < config.steps:
            raise Stopped(f"stopped by a signal; step {last} is saved, and the same command continues")
        if config.steps:
            job.origin.export_run(job.learner.model, run.folder)
            curves = f"tensorboard --logdir {run.folder / 'tensorboard'}"
            logging.info("The model is in %s. For the curves: %s", run.folder / "export", curves)
    return job


def _run_steps(job: Job, run: Run, data: Iterator[Step], position: Position) -> int:
    """Returns the last step that it took."""
    config, timer, saved = job.config, PhaseTimer(), run.done

    def due(step: int, every: int) -> bool:
        return step == config.steps or (every > 0 and step % every == 0)

    if not run.done:
        run.scalars(0, _validate(job, 0, timer) | timer.pop())
    with CompilationCounter() as compilations, stop_requests() as signals:
        for step in range(run.done + 1, config.steps + 1):
            with timer("step"):
                try:
                    with timer("wait"):
                        batches, position, metrics = next(data)
                except UserError as error:
                    if step - 1 > saved:
                        _save(job, run, step - 1, position)
                    advice = (
                        f". Step {step - 1} is saved. A resume allows a row mended in place, or a new sft.long_rows"
                    )
                    raise UserError(f"{error}{advice if step > 1 else ''}") from None
                metrics |= job.update(batches)
            stop = any(hosts.gather(bool(signals)))
            if due(step, config.eval.every) and (not stop or step == config.steps):
                metrics |= _validate(job, step, timer)
            times = timer.pop()
            metrics["trainer/tokens_per_second"] = metrics["trainer/tokens"] / times["time/step"]
            run.scalars(step, metrics | times | {"compilations": compilations.pop()})
            if due(step, config.checkpoint.every) or stop:
                _save(job, run, saved := step, position)
            if stop:
                return step
    return config.steps


def _validate(job: Job, step: int, timer: PhaseTimer) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, stream in job.eval_sets.items():
        with timer("eval"):
            results = job.validate(stream)
        long = f" ({results['long_rows']} conversations are too long)" if results["long_rows"] else ""
        logging.info("eval/%s/loss after step %d: %.4f%s", name, step, results["loss"], long)
        metrics |= {f"eval/{name}/{key}": value for key, value in results.items()}
    return metrics


def _save(job: Job, run: Run, step: int, position: Position) -> None:
    run.save(step, job.learner.state(), {"position": position._asdict(), "digest": job.train_set.digest(position)})


def _saved_position(job: Job, run: Run) -> Position:
    position = Position(**run.progress["position"])
    if job.train_set.digest(position) != run.progress["digest"]:
        raise UserError(
            f"{run.folder} holds a different run: conversations that it has read from data.train have changed. "
            "Undo that to resume, or set another output_dir"
        )
    return position


def main(argv: list[str] | None = None) -> None:
    parser = config_parser("maxqwen sft", "Fine-tunes on conversations. The same command again resumes.")
    parser.add_argument("--dry-run", action="store_true", help="show the config, a row and the memory, and stop")
    config, arguments = parse_config(parser, argv)
    configure_jax()
    if arguments.dry_run:
        return dry_run(config)
    with hosts.joined():
        train(config)


if __name__ == "__main__":
    run_command(main)
