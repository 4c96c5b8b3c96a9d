"""Where a run reports: metrics.jsonl and samples.jsonl, the terminal, TensorBoard, Weights & Biases and MLflow."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from maxqwen.config.schema import LogConfig
from maxqwen.errors import RunError, UserError
from maxqwen.storage import files
from maxqwen.train.loggers.jsonl import JsonlLogger
from maxqwen.train.loggers.protocol import Guarded, Logger
from maxqwen.train.loggers.tensorboard import TensorBoardLogger
from maxqwen.train.loggers.terminal import TerminalLogger
from maxqwen.train.loggers.tracker import TRACKERS, TrackerLogger, forget_tracked_run

__all__ = ["Logger", "check_loggers", "open_loggers"]


def check_loggers(config: LogConfig) -> None:
    """Refuses a logger whose package is not installed. It imports none of them."""
    for name in config.to:
        if name in TRACKERS and importlib.util.find_spec(name) is None:
            raise UserError(f"log.to={name} needs a package that is missing. Run: pip install 'maxqwen[{name}]'")


@contextmanager
def open_loggers(
    folder: Path, config: LogConfig, settings: Mapping[str, Any], *, total_steps: int, resume_step: int | None
) -> Iterator[list[Logger]]:
    """Opens a run's loggers. `settings` are all of the run's, by their dotted keys.

    The run's files lose what was logged after `resume_step`, or everything if that is None. So log a step and flush
    before saving its checkpoint, since a resumed run does not log that step again.
    """
    path = files.user_path(folder)
    last_step = -1 if resume_step is None else resume_step
    optional: dict[str, Callable[[], Logger]] = {}
    if config.to:
        optional["TensorBoard"] = functools.partial(TensorBoardLogger, path, last_step)
    for name in config.to:
        if name in TRACKERS:
            optional[TRACKERS[name]] = functools.partial(TrackerLogger, name, path, settings, last_step)
    optional["the terminal"] = functools.partial(TerminalLogger, max(last_step, 0), total_steps)

    with ExitStack() as stack:
        # The JSONL files are the run's record, so only their failures stop it.
        record = JsonlLogger(path, last_step)
        try:
            if resume_step is None:
                forget_tracked_run(path)
            others = [stack.enter_context(closing(Guarded(name, make))) for name, make in optional.items()]
            yield [record, *others]
        except BaseException:
            with suppress(RunError):  # What stopped the run matters more than the last lines of its log.
                record.close()
            raise
        record.close()
