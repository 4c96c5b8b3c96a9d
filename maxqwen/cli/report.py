"""`maxqwen report`: writes a run's curves and episodes as one HTML page."""

import argparse

from maxqwen.errors import UserError
from maxqwen.storage import files
from maxqwen.train.webpage import write_page


def main(argv: list[str] | None = None) -> None:
    """Runs the command, and prints where the page is."""
    parser = argparse.ArgumentParser("maxqwen report", description="Writes a run's curves and episodes as a web page.")
    parser.add_argument("run", metavar="RUN_DIR")
    parser.add_argument("--output", metavar="FILE", help="by default RUN_DIR/report.html")
    parser.add_argument("--episodes", metavar="N", type=int, default=5000, help="the most to include (%(default)s)")
    arguments = parser.parse_args(argv)
    if arguments.episodes < 0:
        raise UserError(f"--episodes must be 0 or more, not {arguments.episodes}")
    run = files.user_path(arguments.run)
    path = files.user_path(arguments.output) if arguments.output else run / "report.html"
    if arguments.output and not (files.is_remote(path) or path.parent.is_dir()):
        raise UserError(f"--output: the folder {path.parent} does not exist")
    write_page(run, path, arguments.episodes)
    print(path)
