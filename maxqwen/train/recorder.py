"""Keeps a run in its folder: where it resumes from, its logs, checkpoints and export. One host writes."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from jax.sharding import Mesh

from maxqwen.config import resume
from maxqwen.config.history import History, read_history
from maxqwen.config.reader import settings_of
from maxqwen.config.resume import Provenance
from maxqwen.config.schema import Config
from maxqwen.distributed import hosts
from maxqwen.model import Model
from maxqwen.storage import files
from maxqwen.train import run_folder
from maxqwen.train.checkpoints import Checkpoints
from maxqwen.train.identity import check_same_run
from maxqwen.train.loggers import Logger, open_loggers
from maxqwen.train.loggers.log_file import RunLog
from maxqwen.train.loggers.protocol import Guarded
from maxqwen.train.report import Report
from maxqwen.train.settings import check_resume
from maxqwen.weights.origin import Origin

_log = logging.getLogger(__name__)


class StepRecord(NamedTuple):
    """What a checkpoint holds about its step, beside the weights. The defaults are those of a new run."""

    step: int = 0
    progress: Any = None  # JSON that says where the step left the data
    unlogged: Report | None = None  # the step's report, if the run stopped before the logs had it with its evaluation
    is_last: bool = False  # of the command that took it
    is_evaluated: bool = False
    best: dict[str, Any] | None = None  # the metric, value and step of the best checkpoint so far


class Recorder:
    """Locks the folder until `stack` is closed, and finds the step that the run starts from."""

    def __init__(self, config: Config, provenance: Provenance, mesh: Mesh, stack: ExitStack) -> None:
        folder = run_folder.run_path(config.output_dir)
        self.folder = folder if files.is_remote(folder) else folder.absolute()  # The program may change directory.
        self._config = config
        self._provenance = provenance
        self._stack = stack
        self._loggers: list[Logger] = []
        if hosts.leads():
            stack.enter_context(run_folder.exclusive(self.folder))
        hosts.gather(None)
        self._trains = hosts.holds(mesh)
        if self._trains:
            self._checkpoints = Checkpoints(self.folder, mesh)
            if not self._checkpoints.steps:
                run_folder.check_unused(self.folder)

    def find_start(self, identity: Callable[[], dict[str, Any]]) -> StepRecord:
        """The newest checkpoint's record. `identity` says what must not have changed since it was saved."""
        self._identity = identity() if self._trains else {}
        record = self._newest_record() if self._trains else None
        hosts.check_same(self._identity, "Give each the same copy of the model's folder")
        self.start = StepRecord()
        if record := hosts.from_leader(record):
            unlogged = Report(**record["unevaluated"]) if record["unevaluated"] else None
            is_last = record.get("last", False)
            is_evaluated = record.get("evaluated", not unlogged)
            self.start = StepRecord(
                record["step"], record["progress"], unlogged, is_last, is_evaluated, record.get("best")
            )
        return self.start

    def _newest_record(self) -> dict[str, Any] | None:
        step = max(self._checkpoints.steps, default=0)
        if not step:
            return None
        record = self._checkpoints.record(step)
        check_same_run(self.folder, record["identity"], self._identity)
        self._saved = run_folder.read_run_config(self.folder)
        self._history = read_history(self.folder, self._saved)
        check_resume(self.folder, self._config, self._provenance, self._history, step)
        _log.info("Resuming %s after step %d", self.folder, step)
        return record | {"step": step}

    def restore(self, shapes: dict[str, Any]) -> dict[str, Any]:
        """The learner's state at the step that the run starts from."""
        return self._checkpoints.restore(self.start.step, shapes)

    def begin(self, log: RunLog, own_loggers: Sequence[Logger] = ()) -> None:
        """Writes the config and opens the logs. Call it once nothing more can be refused."""
        if not hosts.leads():
            return
        config = self._config
        done = self.start.step
        self._checkpoints.remove_unfinished()
        self._history = self._continue() if done else self._start()
        self._remember(files=self._provenance.files, followed=self._provenance.followed, has_saved=done > 0)
        logged = done - bool(self.start.unlogged) if done else None
        self._loggers = self._stack.enter_context(
            open_loggers(self.folder, config.log, settings_of(config), total_steps=config.steps, resume_step=logged)
        )
        self._loggers.append(self._stack.enter_context(log.kept_in(files.user_path(self.folder), config.steps)))
        for logger in own_loggers:
            guarded = Guarded(type(logger).__name__, lambda logger=logger: logger)  # type: ignore[misc]
            self._loggers.append(self._stack.enter_context(closing(guarded)))

    def _start(self) -> History:
        run_folder.keep_attempt(self.folder, self._config)
        run_folder.write_config(self.folder, self._config)
        return History.of(self._config)

    def _continue(self) -> History:
        settings = settings_of(self._config)
        if changes := resume.changed_settings(self._history.at(self.start.step), settings):
            _log.info("It goes on with new settings: %s", changes)
        # The export is of a later step than `done` if a checkpoint was moved away. The logs still show that step.
        end = self._history.latest["steps"]
        exported = end if self.start.step < end <= run_folder.last_logged_step(self.folder) else self.start.step
        if (exported, self.start.step) != (self._config.steps, self._config.steps):
            run_folder.mark_export_outdated(self.folder, exported)
        if self.start.step == self._config.steps:
            _log.info("It has taken all its steps. A larger `steps` would continue it")
        if resume.changed_settings(settings_of(self._saved), settings):
            run_folder.write_config(self.folder, self._config)
        return self._history.continued(self.start.step, self._config)

    def _remember(self, **facts: Any) -> None:
        self._history = self._history.model_copy(update=facts)
        run_folder.write_history(self.folder, self._history)

    def log(self, step: int, report: Report) -> None:
        """Hands the report to every logger."""
        for logger in self._loggers:
            for tag, episodes in report.samples.items():
                logger.episodes(step, tag, episodes)
            logger(step, report.metrics)

    def save(self, record: StepRecord, state: dict[str, Any], keep: int | None) -> None:
        """Writes a checkpoint, and keeps the `keep` newest and the best. The trainer's hosts call it together."""
        if hosts.leads():
            for logger in self._loggers:
                logger.flush()
            run_folder.mark_export_outdated(self.folder, max(self._checkpoints.steps, default=None))
        fields = {
            "identity": self._identity,
            "progress": record.progress,
            "unevaluated": record.unlogged and record.unlogged.json(),
            "last": record.is_last,
            "evaluated": record.is_evaluated,
            "best": record.best,
        }
        self._checkpoints.save(record.step, state, fields, keep, best=record.best["step"] if record.best else None)
        if hosts.leads() and not self._history.has_saved:
            self._remember(has_saved=True)

    def amend(self, record: StepRecord) -> None:
        """Adds the result of an evaluation that came after the step's checkpoint."""
        if hosts.leads() and record.step:
            for logger in self._loggers:
                logger.flush()
            self._checkpoints.amend(record.step, {"evaluated": record.is_evaluated, "best": record.best})

    def export(self, origin: Origin, model: Model | None) -> None:
        """Writes what is missing of `export/` and `adapter/`. Every host calls it; a sampler's has no `model`."""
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
        curves = f". For the curves: tensorboard --logdir {self.folder / 'tensorboard'}" if self._config.log.to else ""
        _log.info("The model is in %s%s", self.folder / "export", curves)
