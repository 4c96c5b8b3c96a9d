"""`maxqwen sft`."""

from maxqwen.cli.command import config_parser, parse_request
from maxqwen.distributed import hosts
from maxqwen.distributed.compilation import configure_jax
from maxqwen.sft.dry_run import dry_run
from maxqwen.sft.train import train
from maxqwen.train.recorder import preview, settle


def main(argv: list[str] | None = None) -> None:
    parser = config_parser("maxqwen sft", "Fine-tunes on conversations. The same command again resumes.")
    parser.add_argument("--dry-run", action="store_true", help="show the config, a row and the memory, and stop")
    request, arguments = parse_request(parser, argv)
    configure_jax()
    if arguments.dry_run:
        return dry_run(preview(request))
    config, provenance = settle(request)
    with hosts.joined():
        train(config, provenance)
