"""`--dry-run` on a training command: the resolved config, one row and the plan. No weights, no run folder."""

import jax

from maxqwen.config.reader import dump_config
from maxqwen.config.schema import Config
from maxqwen.errors import RunError
from maxqwen.plan import make_plan
from maxqwen.plan.kinds import Kind
from maxqwen.plan.targets import local_target, parse_target
from maxqwen.train.wiring import run_origin


def dry_run(kind: Kind, config: Config, target_name: str | None) -> None:
    """Prints all three, and raises if the run does not fit. It plans for this machine, unless a target is named."""
    if target_name:
        jax.config.update("jax_platforms", "cpu")
    target = parse_target(target_name) if target_name else local_target()
    print(f"# Config\n{dump_config(config)}", flush=True)
    first_row, workload = kind.preview(config)
    print(first_row, end="\n\n", flush=True)
    plan = make_plan(workload, run_origin(config).architecture, target)
    print(f"# Plan\n{plan}", flush=True)
    if not plan.fits:
        hint = "" if target_name else "; add --target v5p-64, or another, to plan for other hardware"
        raise RunError(f"the run does not fit {target.name}{hint}")
