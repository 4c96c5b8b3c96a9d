"""Process-wide settings of jax. Each yields to the environment variable that jax has for it."""

import os
from pathlib import Path

import jax
from absl import logging


def configure_jax() -> None:
    """Call before the first use of a device."""
    # jax's own 75% leaves a quarter of the card idle.
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.92"
    if jax.config.jax_compilation_cache_dir is None and jax.config.jax_enable_compilation_cache:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "maxqwen", "xla")
        jax.config.update("jax_compilation_cache_dir", str(folder))
        logging.info("Compiled programs are cached in %s", folder)


class CompilationCounter:
    """Counts the programs that are compiled, or read from the cache, inside its `with` block."""

    def __enter__(self) -> "CompilationCounter":
        self._count = 0
        jax.monitoring.register_event_duration_secs_listener(self._listen)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_duration_listener(self._listen)

    def pop(self) -> int:
        count, self._count = self._count, 0
        return count

    def _listen(self, event: str, duration_secs: float, **_: object) -> None:
        self._count += event == "/jax/core/compile/backend_compile_duration"
