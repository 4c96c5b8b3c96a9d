"""Carries a run's config to the cluster, inside the command that the container runs."""

import base64
import tempfile
from pathlib import Path

from maxqwen.config.reader import dump_config, read_config, recipes_dir
from maxqwen.config.schema import Config
from maxqwen.config.sources import map_sources
from maxqwen.errors import UserError

# Linux takes at most 128 KiB in one argument, and xpk wraps ours in a script.
_MAX_CONFIG_BYTES = 90 * 1024


def portable(source: str) -> str:
    """Returns the source with `${recipes}` for the recipes' folder, so that any installation finds a bundled file."""
    bundled = f"{recipes_dir()}/"
    return "${recipes}/" + source.removeprefix(bundled) if source.startswith(bundled) else source


def job_command(config: Config, *, pathways: bool) -> str:
    """Returns the container's shell command, which holds the config in base64.

    xpk pastes it unquoted into YAML that holds a bash script, and Kubernetes expands `$(NAME)` in it. Base64 means
    nothing to any of the three. `exec` makes Python the process that the script sends SIGTERM to.
    """
    text = dump_config(map_sources(config, lambda _, source: portable(source))).encode()
    if len(text) > _MAX_CONFIG_BYTES:
        raise UserError(f"the resolved config is {len(text):,} bytes; a job can carry {_MAX_CONFIG_BYTES:,}")
    return f"exec python -m maxqwen.cli.job {'--pathways ' * pathways}{base64.b64encode(text).decode()}"


def decode_config(encoded: str) -> Config:
    """Returns the config that `job_command` encoded."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "submitted.yml")
        path.write_bytes(base64.b64decode(encoded, validate=True))
        return read_config(Config, str(path))
