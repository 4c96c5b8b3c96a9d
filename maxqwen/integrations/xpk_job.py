"""Both ends of a submitted job's command line: what `maxqwen submit` writes, and what the container then runs."""

import argparse
import base64
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from maxqwen.command import run_command
from maxqwen.config.reader import dump_config, read_config, recipes_dir
from maxqwen.config.schema import Config
from maxqwen.config.sources import map_sources
from maxqwen.errors import RESTART_CODE, RunError, Stopped, UserError
from maxqwen.run_folder import run_path

# Linux takes at most 128 KiB in one argument, and xpk wraps ours in a script.
_MAX_CONFIG_BYTES = 90 * 1024


def portable(source: str) -> str:
    """A bundled file is named as every installation finds it."""
    bundled = f"{recipes_dir()}/"
    return "${recipes}/" + source.removeprefix(bundled) if source.startswith(bundled) else source


def job_command(config: Config, *, pathways: bool) -> str:
    """xpk pastes this unquoted into YAML that holds a bash script, and Kubernetes expands `$(NAME)` in it.

    Base64 means nothing to any of the three. `exec` makes Python the process that the script sends SIGTERM to.
    """
    text = dump_config(map_sources(config, lambda _, source: portable(source))).encode()
    if len(text) > _MAX_CONFIG_BYTES:
        raise UserError(f"the resolved config is {len(text):,} bytes; a job can carry {_MAX_CONFIG_BYTES:,}")
    return f"exec python -m maxqwen.integrations.xpk_job {'--pathways ' * pathways}{base64.b64encode(text).decode()}"


def decode_config(encoded: str) -> Config:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "submitted.yml")
        path.write_bytes(base64.b64decode(encoded, validate=True))
        return read_config(Config, str(path))


def _check_mounted(output_dir: str) -> None:
    """Only the cluster knows where a storage is mounted, so `submit` cannot check this."""
    folder = run_path(output_dir).resolve()
    if not any(os.path.ismount(path) for path in (folder, *folder.parents) if path != path.parent):
        raise UserError(
            f"output_dir={output_dir} is on the container's own disk, which a restart erases. "
            "Put it under the storage's mount point, which `xpk storage list` shows"
        )


def _connect_pathways() -> None:
    try:
        import pathwaysutils
    except ImportError as error:
        raise UserError(f"--pathways needs an image with maxqwen[pathways] installed: {error}") from None
    pathwaysutils.initialize()


@contextmanager
def _watch_sigterm() -> Iterator[Callable[[], bool]]:
    """Python reports each handled signal to the wakeup file, whoever's handler it runs."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    previous = signal.set_wakeup_fd(writer)

    def arrived() -> bool:
        os.write(writer, b"\0")  # So that the read never waits.
        return signal.SIGTERM in os.read(reader, 4096)

    try:
        yield arrived
    finally:
        signal.set_wakeup_fd(previous)
        os.close(reader)
        os.close(writer)


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs a job that `maxqwen submit` made.")
    parser.add_argument("config", help="the resolved config, in base64")
    parser.add_argument("--pathways", action="store_true")
    arguments = parser.parse_args()
    config = decode_config(arguments.config)
    if "://" not in config.output_dir:
        _check_mounted(config.output_dir)
    if arguments.pathways:
        _connect_pathways()

    from maxqwen import hosts
    from maxqwen.rl.train import train
    from maxqwen.runtime import configure_jax

    configure_jax()
    with _watch_sigterm() as terminated:
        try:
            with hosts.joined():
                train(config)
        except (RunError, OSError) as error:
            # Another host may be the one that got the signal.
            if not (terminated() or isinstance(error, Stopped)):
                raise
            print(error, file=sys.stderr)
            sys.exit(RESTART_CODE)


if __name__ == "__main__":
    run_command(main)
