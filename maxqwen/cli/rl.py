"""`maxqwen rl`."""

from maxqwen.cli.command import config_parser, parse_request
from maxqwen.distributed import hosts
from maxqwen.distributed.compilation import configure_jax
from maxqwen.errors import UserError
from maxqwen.rl.train import train
from maxqwen.train.recorder import preview, settle


def main(argv: list[str] | None = None) -> None:
    parser = config_parser("maxqwen rl", "Trains with GRPO or one of its kin. The same command again resumes.")
    parser.add_argument("--dry-run", action="store_true", help="show the config, a prompt and the plan, and stop")
    parser.add_argument("--target", help="with --dry-run: plan for this hardware (v5p-64, h100-8), not this machine")
    request, arguments = parse_request(parser, argv)
    configure_jax()  # also for a dry run, which may ask a device for its memory
    if arguments.dry_run:
        from maxqwen.plan.dry_run import dry_run

        return dry_run(preview(request), arguments.target)
    if arguments.target:
        raise UserError("--target goes with --dry-run; a run uses this machine's devices. See also maxqwen submit")
    config, provenance = settle(request)
    with hosts.joined():
        train(config, provenance)
