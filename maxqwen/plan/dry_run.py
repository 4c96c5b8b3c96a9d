"""`--dry-run` on a training command: the resolved config, one prompt and the plan. No weights, no run folder."""

import jax

from maxqwen.chat import load_renderer
from maxqwen.config.reader import dump_config
from maxqwen.config.redaction import printable
from maxqwen.config.schema import Config
from maxqwen.errors import RunError
from maxqwen.plan import make_plan
from maxqwen.plan.targets import local_target, parse_target
from maxqwen.rl.sets import SetLoader
from maxqwen.rl.tasks import Tasks
from maxqwen.train.starting_point import starting_point


def dry_run(config: Config, target_name: str | None) -> None:
    """Plans for this machine, unless a target is named."""
    if target_name:
        jax.config.update("jax_platforms", "cpu")
    target = parse_target(target_name) if target_name else local_target()
    print(f"# Config\n{dump_config(config)}", flush=True)
    plan = make_plan(config, target, prompt_tokens=_show_prompt(config))
    print(f"# Plan\n{plan}", flush=True)
    if not plan.fits:
        hint = "" if target_name else "; add --target v5p-64, or another, to plan for other hardware"
        raise RunError(f"the run does not fit {target.name}{hint}")


def _show_prompt(config: Config) -> float:
    """Checks the training prompts as a run does, prints the first, and returns their mean length."""
    origin = starting_point(config)
    tasks = Tasks(config, load_renderer(origin.tokenizer), origin.architecture.vocab_size)
    problems, mean_length = SetLoader(config.data, tasks, config.eval.limit).training_set()
    first = tasks.first_prompt(problems[0])
    print(f"# Prompt 1 of {len(problems):,} ({problems[0].origin}, {len(first.tokens)} tokens)")
    print(printable(first.text), end="\n\n", flush=True)
    return mean_length
