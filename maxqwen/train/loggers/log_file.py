"""maxqwen.log: what a run told the terminal, kept in its folder with the time of each line."""

import logging
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress

from etils import epath

from maxqwen.config.redaction import printable
from maxqwen.errors import RunError, exit_status
from maxqwen.train.loggers.journal import FileLogger
from maxqwen.train.loggers.protocol import Guarded, Logger, Records
from maxqwen.train.loggers.terminal import step_line

LOG_FILE = "maxqwen.log"


class RunLog(logging.Handler):
    """Takes maxqwen's log lines while its `with` block lasts. It holds them until the run has a folder."""

    def __init__(self) -> None:
        super().__init__()
        self._held: deque[bytes] = deque(maxlen=1000)
        self._append: Callable[[bytes], None] = self._held.append

    def __enter__(self) -> "RunLog":
        logging.getLogger("maxqwen").addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("maxqwen").removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        """Adds one line of the log."""
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        self.write(level + self.format(record))

    def write(self, text: str) -> None:
        """Adds the text. A full disk is left for the writers of the run's record to report."""
        with suppress(RunError, ValueError):  # The latter if another thread has just closed the file.
            self._append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {printable(text)}\n".encode())

    @contextmanager
    def kept_in(self, folder: epath.Path, total_steps: int) -> Iterator[Logger]:
        """Appends to the folder's file while the block lasts, and ends with the error that stops the run."""

        def open_file() -> Logger:
            file = _LogFile(folder, self, total_steps)
            self._append = file.append
            with suppress(RunError):
                file.append(b"".join(self._held))
            return file

        with closing(Guarded(LOG_FILE, open_file)) as logger:
            try:
                yield logger
            except BaseException as error:
                status = exit_status(error)
                self.write(f"error: {status[1] if status else ''.join(traceback.format_exception(error)).rstrip()}")
                raise
            finally:
                self._append = self._held.append


class _LogFile(FileLogger):
    """Adds a line for each step, and flushes when the other logs do."""

    def __init__(self, folder: epath.Path, log: RunLog, total_steps: int) -> None:
        super().__init__(folder)
        self.append = self.open_journal(folder / LOG_FILE).append
        self._log = log
        self._total_steps = total_steps

    def __call__(self, step: int, metrics: Mapping[str, float]) -> None:
        self._log.write(step_line(step, self._total_steps, metrics))
        self.flush_if_due()

    def episodes(self, step: int, tag: str, records: Records) -> None:
        """Does nothing, since samples.jsonl has them."""
