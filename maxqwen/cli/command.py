"""Holds what every command shares: its arguments, log format and exit codes."""

import argparse
import logging as stdlib_logging
import sys
from collections.abc import Callable
from typing import NoReturn

from absl import logging

from maxqwen.config.reader import Request, read_request, validate
from maxqwen.config.redaction import printable
from maxqwen.config.schema import Config
from maxqwen.errors import exit_status


def config_parser(program: str, description: str) -> argparse.ArgumentParser:
    """Returns a parser for a command that takes `CONFIG [key=value ...]`."""
    parser = argparse.ArgumentParser(program, description=description)
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or the name of a bundled recipe (quickstart)")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="settings that replace the file's")
    return parser


def parse_config(parser: argparse.ArgumentParser, argv: list[str] | None) -> tuple[Config, argparse.Namespace]:
    """Returns the checked config and the options. Overrides may come before, between or after the options."""
    request, arguments = parse_request(parser, argv)
    return validate(Config, request), arguments


def parse_request(parser: argparse.ArgumentParser, argv: list[str] | None) -> tuple[Request, argparse.Namespace]:
    """Returns the unchecked settings and the options, for a command that must know which it was given."""
    arguments = parser.parse_intermixed_args(argv)
    return read_request(Config, arguments.config, arguments.overrides), arguments


def run_command(command: Callable[[], object]) -> NoReturn:
    """Runs a command and exits, with 2 for a user's mistake and 1 for a run that had to stop, and no traceback."""
    _log_to_terminal()
    try:
        command()
    except BaseException as error:
        if not (status := exit_status(error)):
            raise
        print(f"error: {printable(status[1])}", file=sys.stderr)
        sys.exit(status[0])
    sys.exit(0)


class _Formatter(stdlib_logging.Formatter):
    def format(self, record: stdlib_logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > stdlib_logging.INFO else ""
        return level + printable(super().format(record))


def _log_to_terminal() -> None:
    # Orbax and Grain narrate at INFO through the same absl logger. Orbax also logs each error that it goes on to raise.
    def ours_or_serious(record: stdlib_logging.LogRecord) -> bool:
        serious = record.levelno >= stdlib_logging.ERROR and "/orbax/checkpoint/" not in record.pathname
        return serious or record.pathname.startswith(__file__.removesuffix("cli/command.py"))

    handler = stdlib_logging.StreamHandler()
    handler.setFormatter(_Formatter())
    stdlib_logging.basicConfig(handlers=[handler], force=True)
    logging.get_absl_logger().addFilter(ours_or_serious)
    logging.get_absl_logger().setLevel(stdlib_logging.INFO)
