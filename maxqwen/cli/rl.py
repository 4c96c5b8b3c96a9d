"""`maxqwen rl`."""

from maxqwen.cli.training import training_command


def main(argv: list[str] | None = None) -> None:
    """Runs the command."""
    training_command("rl", "Trains with GRPO or one of its kin.", argv)
