"""Holds what every command shares: its arguments, log format and exit codes."""

import argparse
import logging
import sys
from collections.abc import Callable
from typing import NoReturn

import absl.logging

from maxqwen.config.console import console_handler, show_log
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


def _log_to_terminal() -> None:
    # Orbax and Grain narrate through absl. Orbax also logs each error that it goes on to raise.
    def is_serious(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR and "/orbax/checkpoint/" not in record.pathname

    logging.basicConfig(handlers=[console_handler()], force=True)
    absl.logging.get_absl_logger().addFilter(is_serious)
    show_log()
