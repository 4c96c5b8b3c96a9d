"""Writes any checkpoint of a run as a Hugging Face folder."""

import logging
from pathlib import Path

from maxqwen.errors import UserError
from maxqwen.model import resolve_dtype
from maxqwen.storage import files
from maxqwen.train.identity import PRECISION
from maxqwen.train.run_folder import read_run_config
from maxqwen.train.saved import CheckpointModel
from maxqwen.weights.export import is_vacant
from maxqwen.weights.precision import export_dtype

_log = logging.getLogger(__name__)


def export_run(
    run: Path, destination: Path, step: int | str | None = None, *, adapter: bool = False, dtype: str | None = None
) -> None:
    """Writes the checkpoint of `step`, which is a number or "best". By default that is the newest one.

    Without `dtype`, the weights have the precision that the run evaluated them in.
    """
    config = read_run_config(run)
    if adapter and not config.lora.rank:
        raise UserError(f"{run} trained all weights (lora.rank=0), so it has no adapter")
    if not is_vacant(destination):
        raise UserError(f"{destination} already exists; name a new or empty folder")
    saved = CheckpointModel(run, step, needs_base=True)
    # Where the record does not say what `auto` meant, it becomes float32, which rounds nothing away.
    computed_in = resolve_dtype(saved.identity.get(PRECISION, config.model.compute_dtype), "cpu")
    model = saved.on_host(computed_in, frozen=not adapter)
    write = saved.origin.export_adapter if adapter else saved.origin.export
    write(model, destination if files.is_remote(destination) else destination.resolve(), dtype)
    _log.info("Step %d is in %s, in %s", saved.step, destination, export_dtype(model.execution, dtype))
