"""`maxqwen eval`: the evaluation of a run, on its own and with no trainer."""

import json
from collections.abc import Mapping
from dataclasses import replace

import jax
from absl import logging

from maxqwen.chat import load_renderer
from maxqwen.cli.command import config_parser
from maxqwen.config.schema import Config
from maxqwen.config.sources import with_settings
from maxqwen.distributed import hosts
from maxqwen.distributed.compilation import configure_jax
from maxqwen.distributed.mesh import SAMPLER_RULES, build_mesh, check_divides, describe
from maxqwen.engine import Capacity, Engine
from maxqwen.engine.lockstep import LockstepEngine
from maxqwen.engine.native import NativeEngine
from maxqwen.errors import UserError
from maxqwen.model import configured_model
from maxqwen.rl.collect import Collector
from maxqwen.rl.episodes import Group, check_failures
from maxqwen.rl.evaluate import evaluate, scores
from maxqwen.rl.sets import SetLoader
from maxqwen.rl.tasks import Tasks
from maxqwen.serve.loading import check_fits
from maxqwen.storage import files
from maxqwen.train.report import plain
from maxqwen.train.saved import find_model
from maxqwen.train.scored_model import config_to_score, describe_weights


def evaluate_model(config: Config) -> dict[str, list[Group]]:
    """Each set's episodes, played by the model at `model.path`."""
    if not config.data.eval_sources:
        raise UserError("data.eval is null, so there is nothing to evaluate on")
    saved, devices, rollout = find_model(config.model, config.seed), jax.devices(), config.rollout
    architecture, tokenizer = saved.origin.architecture, load_renderer(saved.origin.tokenizer)
    tasks = Tasks(config, tokenizer, architecture.vocab_size)
    sets = SetLoader(config.data, tasks, config.eval.limit).evaluation_sets(config.data.revision).values()
    config = with_settings(config, "lora", **(dict(saved.lora) if saved.lora else {"rank": 0}))
    trained = configured_model(config, architecture, devices[0].platform).execution
    execution = replace(trained, mtp=False, quantization=None)
    mesh = build_mesh(rollout.mesh, devices, "rollout.mesh")
    check_divides(architecture, mesh, SAMPLER_RULES, "rollout.mesh")
    slots = rollout.slots or min(256, max(map(len, sets)) * config.eval.samples)
    capacity = Capacity(slots, config.data.max_prompt_tokens, rollout.max_new_tokens, rollout.prefill_chunk)
    native = NativeEngine(architecture, execution, mesh, capacity, tokenizer.stop_ids, tokenizer.decode)
    check_fits(native, config.model.path, "Lower rollout.slots, or split it with rollout.mesh")
    logging.info("Model: %s, %s, with the native engine on %s", config.model.path, execution.dtype, describe(mesh))
    weights, step = saved.weights(native.shapes)
    logging.info("Scoring %s", describe_weights(config.model, saved, step))
    native.load(weights, step)
    engine: Engine = LockstepEngine(native) if hosts.count() > 1 else native
    return evaluate(Collector(engine, tasks, config.environment), sets, config)


def table(results: Mapping[str, list[Group]], metrics: Mapping[str, float], samples: int) -> str:
    """A row for each set. One without verdicts has a mean reward in place of an accuracy."""
    headings = {"accuracy": f"avg@{samples}", f"pass@{samples}": f"pass@{samples}"}
    columns = {key: text for key, text in headings.items() if any(f"eval/{name}/{key}" in metrics for name in results)}
    if any(f"eval/{name}/accuracy" not in metrics for name in results):
        columns["reward/mean"] = "mean reward"

    def cell(name: str, key: str) -> str:
        metric = f"eval/{name}/{key}"
        form = ".3f" if key == "reward/mean" else ".1%"
        return f"{metrics[metric]:{form}} ± {metrics[f'{metric}_stderr']:{form}}" if metric in metrics else "-"

    rows = [["set", "problems", *columns.values(), "truncated", "failed"]]
    for name, groups in results.items():
        shares = (f"{metrics[f'eval/{name}/{key}']:.1%}" for key in ("truncated", "failed_share"))
        rows.append([name, str(len(groups)), *(cell(name, key) for key in columns), *shares])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def main(argv: list[str] | None = None) -> None:
    """`maxqwen eval`. If most episodes of a set failed, it prints and writes what it has, and then stops."""
    description = "Scores model.path on data.eval. Given a run's folder or its config.yml, scores that run's model."
    parser = config_parser("maxqwen eval", description)
    parser.add_argument("--json", action="store_true", help="print every metric, by its name in metrics.jsonl")
    parser.add_argument("--completions", metavar="FILE", help="write every episode to this new JSONL file")
    arguments = parser.parse_intermixed_args(argv)
    config = config_to_score(arguments.config, arguments.overrides)
    path = arguments.completions and files.user_path(arguments.completions)
    if path and (path.exists() or not (files.is_remote(path) or path.parent.is_dir())):
        raise UserError(f"--completions: {path} must be a new file in a folder that exists")
    configure_jax()
    with hosts.joined():
        results = evaluate_model(config)
        if not hosts.leads():
            return
        if path:
            records = (
                {"set": name} | e.record() for name, groups in results.items() for group in groups for e in group
            )
            files.replace(path, (json.dumps(record).encode() + b"\n" for record in records))
        metrics = {k: v for name, groups in results.items() for k, v in scores(name, groups).items()}
        print(json.dumps(plain(metrics)) if arguments.json else table(results, metrics, config.eval.samples))
        for groups in results.values():
            check_failures(groups)
