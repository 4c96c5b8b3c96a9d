"""A run in its folder: where it resumes from, its logs, checkpoints and export. One host writes, and all agree."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from absl import logging
from jax.sharding import Mesh

from maxqwen.config import resume
from maxqwen.config.history import History, read_history
from maxqwen.config.reader import Request, settings_of, validate
from maxqwen.config.resume import Provenance
from maxqwen.config.schema import Config
from maxqwen.config.sources import keep_pins
from maxqwen.distributed import hosts
from maxqwen.errors import UserError
from maxqwen.model import Model
from maxqwen.train import run_folder
from maxqwen.train.checkpoints import Checkpoints
from maxqwen.train.identity import check_same_run
from maxqwen.train.loggers import Logger, open_loggers
from maxqwen.train.report import Report
from maxqwen.weights.origin import Origin


def settle(request: Request) -> tuple[Config, Provenance]:
    """The settings that a command trains with. If it resumes a run, they are that run's, except those given anew."""
    folder, done = _find_run(request)
    if not done:
        return resume.start_settings(request)
    saved = run_folder.read_run_config(folder)
    config, provenance = resume.resume_settings(request, folder, saved, read_history(folder, saved), done)
    if provenance.kept:
        kept = resume.kept_settings(provenance.kept, settings_of(config))
        logging.info("%s keeps its saved settings: %s. To change one, give it as key=value", folder, kept)
    if provenance.unsure:
        logging.warning(
            "the run has no record of what %s said, so these are taken for overrides that it began with, and not for "
            "edits to the file: %s",
            *(request.given.file, ", ".join(provenance.unsure)),
        )
    return config, provenance


def with_earlier_pins(config: Config) -> Config:
    folder = run_folder.run_path(config.output_dir)
    return keep_pins(config, run_folder.read_run_config(folder)) if run_folder.has_checkpoints(folder) else config


def preview(request: Request) -> Config:
    """`settle` for a dry run. It also says what a resume would change, and refuses settings that could not act."""
    try:
        folder, done = _find_run(request)
    except UserError as error:  # The machine that trains may reach a bucket that this one cannot.
        logging.warning("the dry run cannot tell whether a run would resume, and shows a new one: %s", error)
        return validate(Config, request)
    config, provenance = settle(request)
    if done:
        history = read_history(folder, run_folder.read_run_config(folder))
        _check_resume(folder, config, provenance, history, done)
        changes = resume.changed_settings(history.at(done), settings_of(config))
        logging.info("%s would resume after step %d. New settings: %s", folder, done, changes or "none")
    return config


def _find_run(request: Request) -> tuple[Path, int]:
    """The folder that a command names, and the step of its newest checkpoint or 0."""
    if not (output_dir := request.settings.get("output_dir")):
        return Path(), 0
    folder = run_folder.run_path(output_dir)
    return folder, max(run_folder.saved_steps(folder), default=0)


def _check_resume(folder: Path, config: Config, provenance: Provenance, history: History, done: int) -> None:
    if done > config.steps:
        raise UserError(f"{folder} is already at step {done}, past steps={config.steps}")
    if done == config.steps:
        resume.check_can_act(
            folder, config, provenance, history, work_is_left=not run_folder.has_current_export(folder)
        )


@contextmanager
def open_run(
    config: Config, mesh: Mesh, identity: Callable[[], dict[str, Any]], provenance: Provenance | None = None
) -> Iterator["Run"]:
    """`config` is resolved, and `mesh` is the trainer's. `identity` says what must not change when the run resumes."""
    with ExitStack() as stack:
        folder = run_folder.run_path(config.output_dir)
        if hosts.leads():
            stack.enter_context(run_folder.exclusive(folder))
        hosts.gather(None)
        yield Run(config, provenance or Provenance(), mesh, identity, stack)


def check_hosts_agree(config: Config) -> None:
    """For all hosts together. Their paths may resolve differently, so this takes the config as it was given."""
    if any(other != config.model_dump(mode="json") for other in hosts.gather(config.model_dump(mode="json"))):
        raise UserError("the hosts were started with different settings; give each the same config and overrides")


class Run:
    def __init__(
        self,
        config: Config,
        provenance: Provenance,
        mesh: Mesh,
        identity: Callable[[], dict[str, Any]],
        stack: ExitStack,
    ) -> None:
        self.folder = run_folder.run_path(config.output_dir)
        self._config, self._provenance = config, provenance
        self._steps, self._stack = config.steps, stack
        self._log: list[Logger] = []
        start = None
        if hosts.holds(mesh):
            self._checkpoints = Checkpoints(self.folder, mesh)
            start = self._find_start(identity)
        hosts.check_same(self._identity if start else {}, "Give each the same copy of the model's folder")
        # `was_last` says that step `done` was the last of the command that took it.
        self.done, self.was_last, self.progress, unevaluated = hosts.from_leader(start)
        # The report of step `done`, if the run stopped before that step had been evaluated and logged.
        self.unevaluated = Report(**unevaluated) if unevaluated else None

    def _find_start(self, identity: Callable[[], dict[str, Any]]) -> tuple[int, bool, Any, Any]:
        done = max(self._checkpoints.steps, default=0)
        if not done:
            run_folder.check_unused(self.folder)
        self._identity = identity()  # Now, while the source is as the run finds it.
        if not done:
            return 0, False, None, None
        record = self._checkpoints.record(done)
        check_same_run(self.folder, record["identity"], self._identity)
        self._saved = run_folder.read_run_config(self.folder)
        self._history = read_history(self.folder, self._saved)
        _check_resume(self.folder, self._config, self._provenance, self._history, done)
        logging.info("Resuming %s after step %d", self.folder, done)
        return done, record.get("last", False), record["progress"], record["unevaluated"]

    def restore(self, shapes: dict[str, Any]) -> dict[str, Any]:
        return self._checkpoints.restore(self.done, shapes)

    def begin(self) -> None:
        """The first change to the folder's files, so call it once nothing more can be refused."""
        if not hosts.leads():
            return
        self._checkpoints.remove_unfinished()
        self._history = self._continue() if self.done else self._start()
        self._remember(files=self._provenance.files, followed=self._provenance.followed, has_saved=self.done > 0)
        logged = self.done - bool(self.unevaluated) if self.done else None
        self._log = self._stack.enter_context(
            open_loggers(
                self.folder, self._config.log, settings_of(self._config), total_steps=self._steps, resume_step=logged
            )
        )

    def _start(self) -> History:
        run_folder.keep_attempt(self.folder, self._config)
        run_folder.write_config(self.folder, self._config)
        return History.of(self._config)

    def _continue(self) -> History:
        settings = settings_of(self._config)
        if changes := resume.changed_settings(self._history.at(self.done), settings):
            logging.info("It goes on with new settings: %s", changes)
        # The export is of a later step than `done` if a checkpoint was moved away. The logs still show that step.
        end = self._history.latest["steps"]
        exported = end if self.done < end <= run_folder.last_logged_step(self.folder) else self.done
        if (exported, self.done) != (self._steps, self._steps):
            run_folder.mark_export_outdated(self.folder, exported)
        if self.done == self._steps:
            logging.info("It has taken all its steps. A larger `steps` would continue it")
        if resume.changed_settings(settings_of(self._saved), settings):
            run_folder.write_config(self.folder, self._config)
        return self._history.continued(self.done, self._config)

    def _remember(self, **facts: Any) -> None:
        self._history = self._history.model_copy(update=facts)
        run_folder.write_history(self.folder, self._history)

    def log(self, step: int, report: Report) -> None:
        for logger in self._log:
            for tag, samples in report.samples.items():
                logger.episodes(step, tag, samples)
            logger(step, report.metrics)

    def save(
        self, step: int, state: dict[str, Any], progress: Any, unevaluated: Report | None, keep: int | None
    ) -> None:
        """For the trainer's hosts, together."""
        if self._log:
            for logger in self._log:
                logger.flush()
            run_folder.mark_export_outdated(self.folder, max(self._checkpoints.steps, default=None))
        record = {"identity": self._identity, "progress": progress, "unevaluated": unevaluated and unevaluated.json()}
        self._checkpoints.save(step, state, record | {"last": step == self._steps}, keep)
        if self._log and not self._history.has_saved:
            self._remember(has_saved=True)

    def export(self, origin: Origin, model: Model | None) -> None:
        """For all hosts together; `model` is None on one that only samples. A whole export is never replaced."""
        missing = None
        if hosts.leads():
            run_folder.keep_outdated_export(self.folder)
            missing = [name for name in ("adapter", "export") if not run_folder.has_current_export(self.folder, name)]
        missing = hosts.from_leader(missing)
        if model is None:
            return
        if "adapter" in missing and model.execution.lora:
            origin.export_adapter(model, self.folder / "adapter")
        if "export" in missing:
            origin.export(model, self.folder / "export")
        curves = f"tensorboard --logdir {self.folder / 'tensorboard'}"
        logging.info("The model is in %s. For the curves: %s", self.folder / "export", curves)
