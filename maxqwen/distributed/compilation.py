"""How jax compiles in this process."""

import functools
import gc
import itertools
import logging
import os
import threading
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import jax
from jax.stages import Compiled, Lowered

from kernels_pallas.private_jax import xla_bridge

_log = logging.getLogger(__name__)

GPU_MEMORY_FRACTION = 0.92  # jax's own 75% leaves a quarter of the card idle.
_YOUNG_OBJECTS = 100_000  # made between two searches for garbage while a run starts. Python's own number is 700.
_PATIENCE = 5.0  # seconds before `compiling_meanwhile` begins
# docs/performance.md has what each was worth on an H200.
_GPU_FLAGS = {
    "xla_gpu_enable_triton_gemm": "false",  # cuBLAS alone is as fast, and compiles sooner
    "xla_gpu_dot_merger_threshold_mb": "0",  # merging matmuls copies their weights at every decode step
    "xla_gpu_enable_dynamic_slice_fusion": "false",  # it computes twice each matmul that the layer scan keeps
    "xla_gpu_enable_command_buffer": "+WHILE,+CONDITIONAL",  # otherwise the host reads each loop's condition
}


@functools.cache
def configure_jax() -> None:
    """Sets jax's share of GPU memory, XLA's flags and log, and the compilation cache, unless the user has set them.

    Only the first call does anything. jax reads the first two when it first uses a device. After that, the
    environment is left alone, and on a GPU a warning names the flags to start with.
    """
    started = xla_bridge.backends_are_initialized()
    if not started and not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(GPU_MEMORY_FRACTION)
    if has_gpu_plugin():
        add_gpu_flags(started=started)
        # XLA logs its remarks on slow compiles and inexact timers as errors. Real failures are raised, and still show.
        if not started and os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "1":  # as jax sets it
            os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        # jax leaves out of its cache what compiles within a second, and a start has a dozen such programs.
        if jax.config.jax_persistent_cache_min_compile_time_secs == 1:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.jax_compilation_cache_dir is None and jax.config.jax_enable_compilation_cache:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "maxqwen", "xla")
        jax.config.update("jax_compilation_cache_dir", str(folder))
        _log.info("Compiled programs are cached in %s", folder)


def has_gpu_plugin() -> bool:
    """Whether jax's plug-in for CUDA is installed."""
    return any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def add_gpu_flags(*, started: bool = False) -> None:
    """Adds our flags for GPUs to XLA's, unless the user has set them. If XLA has `started`, it can only warn."""
    flags = os.environ.get("XLA_FLAGS", "")
    missing = [f"--{name}={value}" for name, value in _GPU_FLAGS.items() if name not in flags]
    wanted = " ".join([flags, *missing]).strip()
    if not started:
        os.environ["XLA_FLAGS"] = wanted
    elif missing:
        _log.warning(
            "jax used a device before maxqwen could set XLA's flags, so GPU programs may be far slower. "
            "Start Python with XLA_FLAGS='%s'",
            wanted,
        )


@contextmanager
def compiling(
    programs: Iterable[tuple[str, Lowered]], unchecked: Container[str] = ()
) -> Iterator[dict[str, Future[Compiled]]]:
    """Lowers and compiles the programs in threads while the `with` block runs. A failure is raised when that ends.

    The first is lowered before the block starts, so that a mistake in it costs no wait. Once the block has ended, its
    dictionary holds the programs that `unchecked` names. Their failures to compile are the caller's to handle.
    """
    programs = iter(programs)
    results: dict[str, Future[Compiled]] = {}
    with ThreadPoolExecutor() as pool:
        first = [(name, pool.submit(program.compile)) for name, program in itertools.islice(programs, 1)]
        # If the block fails, the pool takes no more work, which ends this loop too.
        others = pool.submit(lambda: [(name, pool.submit(program.compile)) for name, program in programs])
        yield results
        for name, future in [*first, *others.result()]:
            if name in unchecked:
                results[name] = future
            else:
                future.result()


@contextmanager
def compiling_meanwhile(programs: Iterator[tuple[str, Lowered]]) -> Iterator[list[Future[Compiled]]]:
    """Lowers and compiles programs in threads for as long as the `with` block runs, and leaves the rest in `programs`.

    Its list gets those that were begun, and the caller waits for them. A block that ends within a few seconds
    begins none: it would gain little, and if it fails, Python cannot exit until the compiler has finished.
    """
    begun: list[Future[Compiled]] = []
    ended = threading.Event()
    pool = ThreadPoolExecutor()

    def begin() -> None:
        if not ended.wait(_PATIENCE):
            _log.info("Compiling meanwhile")
        while not ended.is_set() and (named := next(programs, None)):
            begun.append(pool.submit(named[1].compile))

    lowering = pool.submit(begin)
    try:
        yield begun
        ended.set()
        lowering.result()
    finally:
        ended.set()
        pool.shutdown(wait=False)


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Starting a run makes millions of lasting objects, which Python would search for garbage again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], _YOUNG_OBJECTS), thresholds[1], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def compile_all(programs: Iterable[tuple[str, Lowered]]) -> None:
    """Compiles the programs side by side, and waits for them."""
    with compiling(programs):
        pass


class CompilationCounter:
    """Counts the programs that are compiled, or read from the cache, inside its `with` block."""

    def __enter__(self) -> "CompilationCounter":
        self._count = 0
        jax.monitoring.register_event_duration_secs_listener(self._listen)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_duration_listener(self._listen)

    def pop(self) -> int:
        """Returns the count since the last call, and resets it."""
        count = self._count
        self._count = 0
        return count

    def _listen(self, event: str, duration_secs: float, **_: object) -> None:
        self._count += event == "/jax/core/compile/backend_compile_duration"
