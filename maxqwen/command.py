"""What every command shares: its arguments, log format and exit codes."""

import argparse
import logging as stdlib_logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from absl import logging

from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.errors import exit_status


def config_parser(program: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=description)
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or the name of a bundled recipe (quickstart)")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="settings that replace the file's")
    return parser


def parse_config(parser: argparse.ArgumentParser, argv: list[str] | None) -> tuple[Config, argparse.Namespace]:
    """Overrides may come before, between or after the options."""
    arguments = parser.parse_intermixed_args(argv)
    return read_config(Config, arguments.config, arguments.overrides), arguments


def run_command(command: Callable[[], object]) -> NoReturn:
    """Exits 2 for a mistake of the user's and 1 for a run that had to stop, with a message and no traceback."""
    _log_to_terminal()
    try:
        command()
    except BaseException as error:
        if not (status := exit_status(error)):
            raise
        print(f"error: {status[1]}", file=sys.stderr)
        sys.exit(status[0])
    sys.exit(0)


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collects the first SIGTERM or Ctrl-C, so that a run can save before it exits. A second one acts at once."""
    received: list[int] = []
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        restore()
        logging.warning("Saving and stopping after this step. Send the signal again to stop now.")

    for number in previous:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()


class _Formatter(stdlib_logging.Formatter):
    def format(self, record: stdlib_logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > stdlib_logging.INFO else ""
        return level + super().format(record)


def _log_to_terminal() -> None:
    # Orbax and Grain narrate at INFO through the same absl logger.
    def ours_or_serious(record: stdlib_logging.LogRecord) -> bool:
        return record.levelno >= stdlib_logging.ERROR or record.pathname.startswith(__file__.removesuffix("command.py"))

    handler = stdlib_logging.StreamHandler()
    handler.setFormatter(_Formatter())
    stdlib_logging.basicConfig(handlers=[handler], force=True)
    logging.get_absl_logger().addFilter(ours_or_serious)
    logging.get_absl_logger().setLevel(stdlib_logging.INFO)
