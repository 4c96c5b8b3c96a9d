"""`maxqwen export`: writes a checkpoint as a Hugging Face folder."""

import argparse

import jax

from maxqwen.errors import UserError
from maxqwen.train.export import export_run
from maxqwen.train.run_folder import run_path
from maxqwen.train.saved import checked_step, named_checkpoint
from maxqwen.weights.precision import DTYPES


def main(argv: list[str] | None = None) -> None:
    """Runs the command, on the CPU."""
    parser = argparse.ArgumentParser("maxqwen export", description="Writes a checkpoint as a Hugging Face folder.")
    parser.add_argument("run", metavar="RUN_DIR", help="a run's folder, or RUN_DIR/checkpoints/N")
    parser.add_argument("destination", metavar="OUT_DIR")
    parser.add_argument("--step", metavar="N", help="a step's number, or best; by default the newest")
    parser.add_argument("--adapter", action="store_true", help="of a LoRA run: only the adapter, as PEFT loads it")
    parser.add_argument("--dtype", choices=DTYPES, help="by default the precision that the run was evaluated in")
    arguments = parser.parse_args(argv)
    # The accelerators may belong to the run itself.
    jax.config.update("jax_platforms", "cpu")
    named = named_checkpoint(arguments.run)
    if named and arguments.step is not None:
        raise UserError(f"{arguments.run} names a step already, so leave out --step")
    run, step = named or (run_path(arguments.run), checked_step(arguments.step))
    export_run(run, run_path(arguments.destination), step, adapter=arguments.adapter, dtype=arguments.dtype)
