"""The trainer that every kind of training shares. A kind adds where its batches come from and its loss."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
import optax

from maxqwen.chat import load_renderer
from maxqwen.config.console import show_log
from maxqwen.config.reader import Overrides
from maxqwen.config.resume import Provenance
from maxqwen.config.schema import Config
from maxqwen.config.sources import resolved
from maxqwen.data.given import given_sets
from maxqwen.distributed import hosts
from maxqwen.distributed.compilation import CompilationCounter, configure_jax, without_full_collections
from maxqwen.distributed.devices import device_bytes
from maxqwen.engine.sync import snapshot
from maxqwen.errors import Cancelled, RunError, Stopped, UserError
from maxqwen.layers import lora
from maxqwen.model import Model
from maxqwen.train import memory, run_folder, settings
from maxqwen.train.best import best_so_far
from maxqwen.train.engines import head_start
from maxqwen.train.identity import describe_run
from maxqwen.train.interrupts import ctrl_c_after_block, drop_arrays_from_traceback
from maxqwen.train.loggers import Logger, check_loggers
from maxqwen.train.loggers.log_file import RunLog
from maxqwen.train.optimizer import checked_optimizer
from maxqwen.train.passes import PassChooser
from maxqwen.train.placement import announce, check_towers_divide, place, workload_model
from maxqwen.train.programs import Programs
from maxqwen.train.recorder import Recorder, StepRecord
from maxqwen.train.report import Report, numbers
from maxqwen.train.settings import Source
from maxqwen.train.wiring import run_origin
from maxqwen.train.workload import Workload

_log = logging.getLogger(__name__)

type Callback = Callable[[int, dict[str, float]], object]


class DataFacts(NamedTuple):
    """What a run records of the sets that it has opened."""

    train_commit: str | None
    eval_commits: dict[str, str | None]  # by source
    identity: dict[str, Any]  # what must not change when the run resumes


class Trainer(ABC):
    """Builds a run from its settings, or resumes the one in `output_dir`, and takes its steps."""

    _command: ClassVar[str]
    _shared_faults: ClassVar[tuple[type[Exception], ...]] = ()  # those that every host raises at the same point
    _reference: Model | None = None  # the model that the run started from, if its workload has a reference

    def __init__(
        self,
        config: Source,
        overrides: Overrides | None,
        *,
        train: Any,
        eval: Any,
        optimizer: optax.GradientTransformation | None,
        callbacks: Iterable[Callback] | Callback,
        more_settings: Mapping[str, Any],
    ) -> None:
        callbacks = [callbacks] if callable(callbacks) else list(callbacks)
        self._callbacks = [each for each in callbacks if not isinstance(each, Logger)]
        self._own_loggers = [each for each in callbacks if isinstance(each, Logger)]
        self._optimizer = checked_optimizer(optimizer)
        self._in_callback = False
        self._save_has_failed = False
        self._interrupted = threading.Event()
        self._should_stop = False
        self._is_open = False
        show_log()
        set_names, given = given_sets(train, eval)
        configure_jax()
        config, provenance = settings.settle(self._command, config, overrides, {**set_names, **more_settings})
        check_loggers(config.log)
        self._stack = ExitStack()
        try:
            with without_full_collections():
                self._open(config, provenance, given)
        except BaseException as error:
            self._release(error)
            raise
        self._is_open = True

    @property
    def config(self) -> Config:
        """Every setting, as the run's config.yml has it."""
        return self._config

    @property
    def steps_done(self) -> int:
        """The number of steps that the weights have had, those before a resume included."""
        return self._last.step

    @property
    def model(self) -> Model:
        """The current weights, as `load_model` returns a model. The next step invalidates them."""
        self._check_open()
        return self._learner.model

    def step(self) -> dict[str, float]:
        """Takes one step, logs it, calls the callbacks and returns its metrics. It neither evaluates nor saves."""
        if self.steps_done >= self._config.steps:
            raise UserError(f"the run has taken all its {self._config.steps} steps. A larger `steps` would continue it")
        with self._working():
            self._log_unlogged_step()
            return self._take_step(evaluates=False)

    def evaluate(self) -> dict[str, float]:
        """Scores the current weights and returns the metrics. It logs them only as the baseline, before any step."""
        with self._working():
            if not self.steps_done and not self._last.is_evaluated:
                return self._log_evaluation()
            metrics = numbers(self._evaluate().metrics)
            self._compilations.pop()
            return metrics

    def fit(self) -> dict[str, float]:
        """Takes the remaining steps, with their evaluations and checkpoints, and exports the model.

        Returns the metrics of the last step that it took or evaluated. After `stop`, the step in hand is the last.
        """
        config = self._config
        self._should_stop = False
        with self._working():
            metrics = self._log_unlogged_step()
            if not self.steps_done and not self._last.is_evaluated:
                metrics = self._log_evaluation()
            while self.steps_done < config.steps and not any(hosts.gather(self._should_stop)):
                metrics = self._take_step(evaluates=self._is_due(self.steps_done + 1, config.eval.every))
                if self._is_due(self.steps_done, config.checkpoint.every):
                    self._save(config.checkpoint.keep)
            if not self._last.is_evaluated:
                metrics |= self._log_evaluation()
            self._check_interrupted()
            self._save(config.checkpoint.keep)
            if self.steps_done:
                self._recorder.export(self._origin, self._local_model())
        return metrics

    def stop(self) -> None:
        """Makes `fit` finish early, after the step in hand. A callback or another thread may call it."""
        self._should_stop = True

    def interrupt(self) -> None:
        """Makes the work in hand save the last finished step and raise, with no export. Commands do so on a signal."""
        self._interrupted.set()

    def save(self) -> None:
        """Writes a checkpoint of the last step, unless there is one."""
        with self._working():
            self._save(self._config.checkpoint.keep)

    def close(self) -> None:
        """Saves the last step, stops the run's threads, and frees its folder and its device memory."""
        if self._is_open:
            self.save()
            self._release(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None and self._is_open:
            self._fail(error)
        try:
            self.close()
        except BaseException as failure:
            if self._is_open:
                self._release(failure)
            raise

    # What each kind of training supplies.

    @abstractmethod
    def _make_workload(self) -> Workload:
        """What the run asks of the devices."""

    @abstractmethod
    def _open_data(self, given: Mapping[str, Any]) -> DataFacts:
        """Opens and checks the sets. `given` has the rows that came from Python, by their names in the settings."""

    @abstractmethod
    def _begin(self, progress: Any) -> None:
        """Starts the flow of batches from where an earlier step's `progress` left it, or from the start."""

    @abstractmethod
    def _train(self, step: int) -> tuple[Report, Any]:
        """Takes that step. Returns its report, and as JSON where it left the data."""

    @abstractmethod
    def _evaluate(self, *, is_final: bool = False) -> Report:
        """Scores the current weights. An outage may cost the scores, but not if the run ends with them."""

    # Starting.

    def _open(self, config: Config, provenance: Provenance, given: Mapping[str, Any]) -> None:
        self._stack.enter_context(hosts.joined())
        log = self._stack.enter_context(RunLog())
        run_folder.check_free(config.output_dir)
        settings.check_hosts_agree(config)
        self._config = settings.with_absolute_model(settings.with_earlier_pins(config))
        self._build(given)
        self._recorder = Recorder(self._config, provenance, self._learner.mesh, self._stack)
        self._origin.keep_in(self._recorder.folder)
        self._last = self._recorder.find_start(self._identity)
        self._saved_step = self._last.step
        self._load_weights()
        # The learner's count of updates when the last step finished. While it stands, the weights are that step's.
        self._finished_updates = self._learner.updates
        self._begin(self._last.progress)
        self._recorder.begin(log, self._own_loggers)
        self._compilations = self._stack.enter_context(CompilationCounter())

    def _build(self, given: Mapping[str, Any]) -> None:
        """Everything but the weights. Whatever can be refused is refused before any of those are fetched."""
        devices = jax.devices()
        self._origin = run_origin(self._config)
        self._workload = replace(self._make_workload(), own_optimizer=self._optimizer)
        model = workload_model(self._workload, self._origin.architecture, devices[0].platform)
        memory.check_fits_machine(model, self._workload, devices)
        self._placement = place(self._workload, model, devices)
        memory.check_fits_devices(model, self._workload, self._placement)
        announce(self._workload, model, self._placement, memory.parameter_count(model))
        self._renderer = load_renderer(self._origin.tokenizer)
        with head_start(self._workload, model, self._placement, self._renderer) as early:
            self._data = self._open_data(given)
        if vision := self._workload.vision:
            check_towers_divide(self._workload, model, self._placement)
            memory.check_fits_devices(model, self._workload, self._placement)
            state = "trains" if self._config.images.train_tower else "is frozen"
            _log.info("An image takes up to %d tokens, and the vision tower %s", vision.most_tokens, state)
        elif self._config.images.train_tower:
            raise UserError("images.train_tower is set, but the data has no images")
        best = self._config.checkpoint.keep_best
        if best and best.startswith("eval/") and not self._data.eval_commits:
            raise UserError(f"checkpoint.keep_best={best} needs an evaluation set, and this run has none")
        device = min(hosts.gather(device_bytes(devices[0])))  # so that all hosts choose alike
        self._chooser = PassChooser(self._workload, model, self._placement, devices[0].platform, device)
        self._programs = Programs(
            self._chooser.workload,
            model,
            self._placement,
            self._renderer.stop_ids,
            self._renderer.decode,
            head_start=early,
        )
        if self._programs.engine:
            self._stack.callback(self._programs.engine.close)
        self._learner = self._programs.learner
        commits = self._origin.source.commit, self._origin.tokenizer.commit
        self._config = resolved(self._config, *commits, self._data.train_commit, self._data.eval_commits)

    def _identity(self) -> dict[str, Any]:
        """What must not change when the run resumes."""
        identity = describe_run(self._config, self._workload, self._origin, self._programs.shapes) | self._data.identity
        return identity | {"the optimizer": self._learner.describe_optimizer()}

    def _load_weights(self) -> None:
        _log.info("Compiling, and loading the weights")
        with self._programs.compiling(self._chooser):
            if hosts.holds(self._learner.mesh):
                self._start_learner()
        self._workload = self._programs.workload
        self._scorer = self._programs.scorer

    def _start_learner(self) -> None:
        has_frozen = lora.split(self._programs.shapes)[1] is not None
        frozen = None
        if self._workload.has_reference or has_frozen or not self.steps_done:
            first = self._origin.weights(self._programs.shapes)
            frozen = lora.split(first)[1]
            if self._workload.has_reference:
                # Under LoRA it is the model with its adapters off, which takes no memory.
                is_frozen = self._config.lora.rank and not self._origin.continues_adapter
                self._reference = frozen if is_frozen else snapshot(first)
            if not self.steps_done:
                return self._learner.start(first)
            del first  # Frees it before the checkpoint is read.
        self._learner.restore(self._recorder.restore(self._learner.state_shapes()), frozen)

    def _local_model(self) -> Model | None:
        """The current weights; None on a host that only samples."""
        return self._learner.model if hosts.holds(self._learner.mesh) else None

    # A step, and what follows it.

    def _take_step(self, *, evaluates: bool) -> dict[str, float]:
        self._check_interrupted()
        step = self.steps_done + 1
        with ctrl_c_after_block(self._interrupted):
            report, progress = self._train(step)
            self._last = StepRecord(step, progress, report, is_last=step == self._config.steps, best=self._last.best)
            self._finished_updates = self._learner.updates
        metrics = self._finish_step(report, evaluates=evaluates)
        self._in_callback = True
        for callback in self._callbacks if hosts.leads() else ():
            answer = callback(step, dict(metrics))
            self._should_stop |= isinstance(answer, bool | np.bool_) and bool(answer)
        self._in_callback = False
        return metrics

    def _finish_step(self, report: Report, *, evaluates: bool) -> dict[str, float]:
        """Logs the step even if its evaluation is cut short. A resume then logs it again, and evaluates."""
        try:
            if evaluates:
                self._check_interrupted()
                report = report.joined(self._evaluate())
        finally:
            report = report.joined(Report({"compilations": self._compilations.pop()}, {}))
            self._recorder.log(self.steps_done, report)
        self._last = self._last._replace(unlogged=None, is_evaluated=evaluates and not report.lacks_scores)
        return self._keep_if_best(report)

    def _log_unlogged_step(self) -> dict[str, float]:
        last = self._last
        if not last.unlogged:
            return {}
        evaluates = last.is_last or self._is_due(last.step, self._config.eval.every)
        return self._finish_step(last.unlogged, evaluates=evaluates)

    def _log_evaluation(self) -> dict[str, float]:
        """For step 0, and for a last step that was taken without knowing that it would be the last."""
        report = self._evaluate(is_final=True)
        self._compilations.pop()
        if report.metrics or not self.steps_done:
            self._recorder.log(self.steps_done, report)
        self._last = self._last._replace(is_evaluated=True)
        metrics = self._keep_if_best(report)
        if self._saved_step == self.steps_done:
            self._recorder.amend(self._last)
        return metrics

    def _keep_if_best(self, report: Report) -> dict[str, float]:
        metrics = numbers(report.metrics)
        checkpoint = self._config.checkpoint
        earlier = self._last.best
        # The leading host decides, since only the trainer's hosts have every metric.
        agreed = hosts.from_leader(metrics) if checkpoint.keep_best else metrics
        self._last = self._last._replace(best=best_so_far(checkpoint, earlier, self.steps_done, agreed))
        if self._last.best and self._last.best != earlier:
            if self._saved_step == self.steps_done:
                self._recorder.amend(self._last)
            self._save(checkpoint.keep)
        return metrics

    def _is_due(self, step: int, every: int) -> bool:
        return step == self._config.steps or (every > 0 and step % every == 0)

    def _check_interrupted(self) -> None:
        """All hosts call it together, since a signal may reach only one."""
        if any(hosts.gather(self._interrupted.is_set())):
            raise Cancelled

    def _save(self, keep: int | None) -> None:
        if self._saved_step == self.steps_done:
            return
        self._save_has_failed = True  # until it has come to its end
        if hosts.holds(self._learner.mesh):
            self._recorder.save(self._last, self._learner.state(), keep)
        hosts.gather(None)  # A host that left now would die of a late SIGTERM, and end the save with it.
        self._save_has_failed = False
        self._saved_step = self.steps_done
        self._compilations.pop()  # The checksums' program is no step's.

    # Ending.

    def _check_open(self) -> None:
        if not self._is_open:
            raise UserError("this trainer is closed. A new one with the same output_dir continues the run")

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Work that fails may have left the sampler or the data half way, so it closes the trainer."""
        self._check_open()
        if self._in_callback and hosts.count() > 1:
            raise UserError("on many hosts only the first calls the callbacks, so one cannot step, evaluate or save")
        self._save_has_failed = False
        try:
            try:
                yield
            except Cancelled:
                self._save(self._config.checkpoint.keep)
                saved = f"step {self._saved_step} is saved" if self._saved_step else "no step had finished"
                raise Stopped(f"stopped by a signal; {saved}, and the same command continues") from None
        except BaseException as error:
            # A checkpoint that could not be written has harmed nothing, and the only copy of the weights is here.
            can_go_on = self._save_has_failed and isinstance(error, RunError) and hosts.count() == 1
            if self._is_open and not can_go_on:
                self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        """Saves the last finished step, if the weights are still that step's and no host would be waited for."""
        try:
            is_second_ctrl_c = self._interrupted.is_set() and isinstance(error, KeyboardInterrupt)
            if not isinstance(error, Stopped) and not is_second_ctrl_c:
                self._save_before(error)
        finally:
            self._release(error)

    def _save_before(self, error: BaseException) -> None:
        together = hosts.count() == 1 or isinstance(error, self._shared_faults)
        try:
            if together and not self._save_has_failed and self._learner.updates == self._finished_updates:
                # These weights may be what went wrong, so they do not replace the last ones that were due.
                self._save(keep=None)
        except (RuntimeError, ValueError) as second:  # Also jax's, for arrays that a failed update has consumed.
            if isinstance(second, RunError):
                error.add_note(f"Then {second}")
        if self._saved_step:
            error.add_note(f"Step {self._saved_step} is saved, and the same command continues from there.")

    def _release(self, error: BaseException | None) -> None:
        self._is_open = False
        try:
            self._stack.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)
        finally:
            # A notebook keeps the trainer, or a traceback that points at it, for long after.
            drop_arrays_from_traceback(error)
            kept = ("_config", "_last", "_is_open", "_interrupted")
            self.__dict__ = {name: value for name, value in vars(self).items() if name in kept}
