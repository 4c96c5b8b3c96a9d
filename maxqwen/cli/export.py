"""`maxqwen export`."""

import argparse

import jax

from maxqwen.train.export import export_run
from maxqwen.train.run_folder import run_path
from maxqwen.weights.precision import DTYPES


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("maxqwen export", description="Writes a checkpoint as a Hugging Face folder.")
    parser.add_argument("run", metavar="RUN_DIR")
    parser.add_argument("destination", metavar="OUT_DIR")
    parser.add_argument("--step", type=int, metavar="N", help="by default the newest")
    parser.add_argument("--adapter", action="store_true", help="of a LoRA run: only the adapter, as PEFT loads it")
    parser.add_argument("--dtype", choices=DTYPES, help="by default the precision that the run was evaluated in")
    arguments = parser.parse_args(argv)
    # The accelerators may belong to the run itself.
    jax.config.update("jax_platforms", "cpu")
    run, destination = run_path(arguments.run), run_path(arguments.destination)
    export_run(run, destination, arguments.step, adapter=arguments.adapter, dtype=arguments.dtype)
