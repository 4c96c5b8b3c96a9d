"""What the training commands share: their options, and stopping on a signal."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from maxqwen.cli.command import config_parser
from maxqwen.distributed.compilation import configure_jax
from maxqwen.errors import UserError
from maxqwen.plan.dry_run import dry_run
from maxqwen.plan.kinds import KINDS
from maxqwen.train.settings import settle_for_dry_run
from maxqwen.train.trainer import Trainer

_log = logging.getLogger(__name__)


def training_command(name: str, description: str, argv: list[str] | None) -> None:
    """Runs `maxqwen NAME`."""
    parser = config_parser(f"maxqwen {name}", f"{description} The same command again resumes.")
    parser.add_argument("--dry-run", action="store_true", help="show the config, a row and the plan, and stop")
    parser.add_argument("--target", help="with --dry-run: plan for this hardware (v5p-64, h100-8), not this machine")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.dry_run:
        configure_jax()  # A dry run may ask a device for its memory.
        config = settle_for_dry_run(name, arguments.config, arguments.overrides)
        return dry_run(KINDS[name], config, arguments.target)
    if arguments.target:
        raise UserError("--target goes with --dry-run; a run uses this machine's devices. See also maxqwen submit")
    fit(KINDS[name].trainer(arguments.config, arguments.overrides))


def fit(trainer: Trainer) -> None:
    """Trains to the end. The first SIGTERM or Ctrl-C saves and stops, and a second one acts at once."""
    with trainer, _interrupted_by_signals(trainer):
        trainer.fit()


@contextmanager
def _interrupted_by_signals(trainer: Trainer) -> Iterator[None]:
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def interrupt(*_: object) -> None:
        restore()
        trainer.interrupt()
        _log.warning("Saving and stopping. Send the signal again to stop without saving.")

    for number in previous:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        restore()
