"""Shows maxqwen's own log lines, in a command and in a Python program alike."""

import logging

from maxqwen.config.redaction import printable


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return level + printable(super().format(record))


def console_handler() -> logging.Handler:
    """Returns a handler that writes plain lines to stderr, with secrets masked and control codes escaped."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    return handler


def show_log() -> None:
    """Turns on the `maxqwen` logger. A program's own level and handlers are left as they are."""
    logger = logging.getLogger("maxqwen")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(console_handler())
        logger.propagate = False  # Orbax gives the root a handler later, which would show each line again.
