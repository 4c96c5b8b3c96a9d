"""`maxqwen export`: any checkpoint of a run as a Hugging Face folder."""

import argparse
from pathlib import Path

import jax
from absl import logging

from maxqwen import files
from maxqwen.checkpoint import Checkpoints
from maxqwen.config.schema import MeshConfig
from maxqwen.errors import UserError
from maxqwen.identity import WEIGHTS
from maxqwen.layers import lora
from maxqwen.layers.weight import named_weights, with_weights
from maxqwen.mesh import build_mesh
from maxqwen.model import Model, configured_model, placed_for_training
from maxqwen.run_folder import read_run_config, run_path
from maxqwen.weights.export import is_vacant
from maxqwen.weights.origin import Origin


def export_run(run: Path, destination: Path, step: int | None = None, *, adapter: bool = False) -> None:
    config = read_run_config(run)
    if adapter and not config.lora.rank:
        raise UserError(f"{run} trained all weights (lora.rank=0), so it has no adapter")
    if not is_vacant(destination):
        raise UserError(f"{destination} already exists; name a new or empty folder")
    origin = Origin(config.model, config.seed)
    mesh = build_mesh(MeshConfig(), jax.devices("cpu")[:1])
    shapes = placed_for_training(configured_model(config, origin.architecture, "cpu"), mesh)
    model, step = read_checkpoint(run, origin, shapes, step, frozen=not adapter)
    write = origin.export_adapter if adapter else origin.export
    write(model, destination if files.is_remote(destination) else destination.resolve())
    logging.info("Step %d is in %s", step, destination)


def read_checkpoint(
    run: Path, origin: Origin, shapes: Model, step: int | None = None, *, frozen: bool = True
) -> tuple[Model, int]:
    """A run's weights, by default the newest, and their step. Without `frozen`, what did not train stays shapes."""
    if not (checkpoints := Checkpoints(run)).steps:
        raise UserError(f"{run} has no checkpoint yet")
    step = checkpoints.steps[-1] if step is None else step
    if step not in checkpoints.steps:
        raise UserError(f"{run} has no checkpoint of step {step}; it has {', '.join(map(str, checkpoints.steps))}")
    if checkpoints.record(step)["identity"][WEIGHTS] != origin.check(shapes):
        raise UserError(f"{origin.source.name} is not the model that {run} began from, so it cannot shape its weights")
    trained, rest = lora.split(shapes)
    weights = checkpoints.restore(step, {"weights": named_weights(trained)})["weights"]
    if frozen and rest is not None:
        rest = origin.weights(rest)
    return lora.join(with_weights(trained, weights), rest), step


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("maxqwen export", description="Writes a checkpoint as a Hugging Face folder.")
    parser.add_argument("run", metavar="RUN_DIR")
    parser.add_argument("destination", metavar="OUT_DIR")
    parser.add_argument("--step", type=int, metavar="N", help="by default the newest")
    parser.add_argument("--adapter", action="store_true", help="of a LoRA run: only the adapter, as PEFT loads it")
    arguments = parser.parse_args(argv)
    # The accelerators may belong to the run itself.
    jax.config.update("jax_platforms", "cpu")
    export_run(run_path(arguments.run), run_path(arguments.destination), arguments.step, adapter=arguments.adapter)
