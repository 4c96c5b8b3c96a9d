"""`maxqwen export`: any checkpoint of a run as a Hugging Face folder."""

import argparse
from pathlib import Path

import jax
from absl import logging

from maxqwen import files
from maxqwen.checkpoint import Checkpoints
from maxqwen.config.schema import MeshConfig
from maxqwen.errors import UserError
from maxqwen.layers.weight import map_weights, named_weights, place
from maxqwen.mesh import TRAINER_RULES, build_mesh
from maxqwen.model import Execution, Model
from maxqwen.run_folder import has_checkpoints, read_run_config, run_path
from maxqwen.weights.export import is_vacant
from maxqwen.weights.origin import WEIGHTS_KEY, Origin


def export_run(run: Path, destination: Path, step: int | None = None) -> None:
    config = read_run_config(run)
    if not is_vacant(destination):
        raise UserError(f"{destination} already exists; name a new or empty folder")
    if not has_checkpoints(run) or not (checkpoints := Checkpoints(run)).steps:
        raise UserError(f"{run} has no checkpoint yet")
    step = checkpoints.steps[-1] if step is None else step
    if step not in checkpoints.steps:
        raise UserError(f"{run} has no checkpoint of step {step}; it has {', '.join(map(str, checkpoints.steps))}")
    origin = Origin(config.model, config.seed)
    mesh = build_mesh(MeshConfig(), jax.devices("cpu")[:1])
    shapes = place(Model(origin.architecture, Execution()), mesh, TRAINER_RULES)
    if checkpoints.origin(step)[WEIGHTS_KEY] != origin.check(shapes):
        raise UserError(f"{config.model.path} is not the model that {run} began from, so it cannot shape the export")
    weights = checkpoints.restore(step, {"weights": named_weights(shapes)})["weights"]
    model = map_weights(lambda name, _: weights[name], shapes)
    origin.export(model, destination if files.is_remote(destination) else destination.resolve())
    logging.info("Step %d is in %s", step, destination)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("maxqwen export", description="Writes a checkpoint as a Hugging Face folder.")
    parser.add_argument("run", metavar="RUN_DIR")
    parser.add_argument("destination", metavar="OUT_DIR")
    parser.add_argument("--step", type=int, metavar="N", help="by default the newest")
    arguments = parser.parse_args(argv)
    # The accelerators may belong to the run itself.
    jax.config.update("jax_platforms", "cpu")
    export_run(run_path(arguments.run), run_path(arguments.destination), arguments.step)
