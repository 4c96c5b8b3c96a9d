"""Both ends of a submitted job's command line: what `maxqwen submit` writes, and what the container then runs."""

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
    return f"exec python -m maxqwen.cli.job {'--pathways ' * pathways}{base64.b64encode(text).decode()}"


def decode_config(encoded: str) -> Config:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "submitted.yml")
        path.write_bytes(base64.b64decode(encoded, validate=True))
        return read_config(Config, str(path))
