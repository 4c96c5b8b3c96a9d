"""Writes any checkpoint of a run as a Hugging Face folder."""

from pathlib import Path

import jax
from absl import logging

from maxqwen.config.schema import MeshConfig
from maxqwen.config.sources import with_settings
from maxqwen.distributed.mesh import build_mesh
from maxqwen.errors import UserError
from maxqwen.layers import lora
from maxqwen.layers.weight import named_weights, with_weights
from maxqwen.model import Model, configured_model, placed_for_training
from maxqwen.storage import files
from maxqwen.train.checkpoints import Checkpoints
from maxqwen.train.identity import PRECISION
from maxqwen.train.run_folder import read_run_config
from maxqwen.weights.base import find_base
from maxqwen.weights.export import is_vacant
from maxqwen.weights.origin import Origin
from maxqwen.weights.precision import export_dtype


def export_run(
    run: Path, destination: Path, step: int | None = None, *, adapter: bool = False, dtype: str | None = None
) -> None:
    """Writes a checkpoint, by default the newest and in the precision that the run evaluated it in."""
    config = read_run_config(run)
    if adapter and not config.lora.rank:
        raise UserError(f"{run} trained all weights (lora.rank=0), so it has no adapter")
    if not is_vacant(destination):
        raise UserError(f"{destination} already exists; name a new or empty folder")
    checkpoints = Checkpoints(run)
    step = _chosen_step(run, checkpoints, step)
    identity = checkpoints.record(step)["identity"]
    # Where the record does not say what `auto` meant, it becomes float32 on the CPU, which rounds nothing away.
    config = with_settings(config, "model", compute_dtype=identity.get(PRECISION, config.model.compute_dtype))
    origin = find_base(config.model, config.seed, identity, run)
    mesh = build_mesh(MeshConfig(), jax.devices("cpu")[:1])
    shapes = placed_for_training(configured_model(config, origin.architecture, "cpu"), mesh)
    model, _ = read_checkpoint(run, origin, shapes, step, frozen=not adapter)
    write = origin.export_adapter if adapter else origin.export
    write(model, destination if files.is_remote(destination) else destination.resolve(), dtype)
    logging.info("Step %d is in %s, in %s", step, destination, export_dtype(model.execution, dtype))


def read_checkpoint(
    run: Path, origin: Origin, shapes: Model, step: int | None = None, *, frozen: bool = True
) -> tuple[Model, int]:
    """A run's weights, by default the newest, and their step. Without `frozen`, what did not train stays shapes."""
    checkpoints = Checkpoints(run)
    step = _chosen_step(run, checkpoints, step)
    origin.require(checkpoints.record(step)["identity"], run)
    origin.check(shapes)
    trained, rest = lora.split(shapes)
    weights = checkpoints.restore(step, {"weights": named_weights(trained)})["weights"]
    if frozen and rest is not None:
        rest = origin.weights(rest)
    return lora.join(with_weights(trained, weights), rest), step


def _chosen_step(run: Path, checkpoints: Checkpoints, step: int | None) -> int:
    if not checkpoints.steps:
        raise UserError(f"{run} has no checkpoint yet")
    if step is not None and step not in checkpoints.steps:
        raise UserError(f"{run} has no checkpoint of step {step}; it has {', '.join(map(str, checkpoints.steps))}")
    return checkpoints.steps[-1] if step is None else step
