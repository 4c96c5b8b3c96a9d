"""`maxqwen eval`: scores a saved model, or compares two."""

import json

from maxqwen.cli.command import config_parser
from maxqwen.distributed import hosts
from maxqwen.distributed.compilation import configure_jax
from maxqwen.errors import UserError
from maxqwen.rl.evaluation.offline import episode_records, evaluate_saved
from maxqwen.rl.evaluation.subject import config_to_score
from maxqwen.rl.evaluation.table import all_metrics, comparison_table, table
from maxqwen.rl.metrics import warn_of_unfinished
from maxqwen.rl.outages import check_failures
from maxqwen.storage import files
from maxqwen.train.report import plain


def main(argv: list[str] | None = None) -> None:
    """Runs the command. If most episodes of a set failed, it prints and writes what it has, and then stops."""
    description = "Scores model.path on data.eval. Given a run's folder or its config.yml, scores that run's model."
    parser = config_parser("maxqwen eval", description)
    add = parser.add_argument
    add("--step", metavar="N", help="score this checkpoint of the run: a step's number, or best")
    add("--against", metavar="MODEL", help="compare with this saved model, or with base: the one that it began from")
    add("--json", action="store_true", help="print every metric, by its name in metrics.jsonl")
    add("--completions", metavar="FILE", help="write every episode to this new JSONL file")
    arguments = parser.parse_intermixed_args(argv)
    config = config_to_score(arguments.config, arguments.overrides, arguments.step)
    path = arguments.completions and files.user_path(arguments.completions)
    if path and (path.exists() or not (files.is_remote(path) or path.parent.is_dir())):
        raise UserError(f"--completions: {path} must be a new file in a folder that exists")
    configure_jax()
    with hosts.joined():
        results = evaluate_saved(config, arguments.against)
        if not hosts.leads():
            return
        models = [config.model.path, arguments.against][: len(results)]
        if path:
            files.replace(path, (json.dumps(record).encode() + b"\n" for record in episode_records(results, models)))
        metrics = all_metrics(results)
        if arguments.json:
            print(json.dumps(plain(metrics)))
        elif len(results) > 1:
            print(comparison_table(results[0], metrics, config.eval.samples, models))
        else:
            print(table(results[0], metrics, config.eval.samples))
        for model, result in zip(models, results, strict=True):
            for name, groups in result.items():
                warn_of_unfinished(groups, f"{model} on {name}")
                check_failures(groups)
