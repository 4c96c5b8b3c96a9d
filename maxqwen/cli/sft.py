"""`maxqwen sft`."""

from maxqwen.cli.training import training_command


def main(argv: list[str] | None = None) -> None:
    """Runs the command."""
    training_command("sft", "Fine-tunes on conversations.", argv)
