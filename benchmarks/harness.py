"""What a benchmark row is, and how one side of it is checked and timed.

To add rows, write `benchmarks/NAME.py` with a top-level `ROWS`, a dictionary from variant to Row; each is then
run as `NAME/variant`. Import jax, torch and the like inside the functions that prepare a side: a peer may run
in an environment that lacks the other side's packages.
"""

import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

OURS = "ours"
NO_ACCELERATOR = (
    "needs a GPU or TPU, and jax sees only the CPU: install maxqwen[cuda] or [tpu], and check JAX_PLATFORMS"
)
_SAMPLES = 15
_SAMPLE_SECONDS = 0.02  # short calls are queued back to back for this long, so that the host's latency is not timed
_TIMING_SECONDS = 5.0  # long calls get fewer samples, but never under three


@dataclass(frozen=True)
class Case:
    """Work whose inputs are already on the device."""

    run: Callable[[], Any]  # does the work once and returns its result; need not wait for the device
    error: Callable[[Any], float]  # how far the first result is from an independent reference
    notes: Mapping[str, Any] = field(default_factory=dict)  # copied into the report after the timing
    seconds: Callable[[Any], float] | None = None  # reads a run's time from its result, if the work times itself
    runs: int | None = None  # how many are timed, if each is long


@dataclass(frozen=True)
class Side:
    """One implementation in a row, which is measured in a process of its own."""

    prepare: Callable[[], Case]
    needs: tuple[str, ...] = ("jax",)  # modules to import; with "torch" among them, torch owns the device
    install: str = "pip install 'maxqwen[cuda]'"
    environment: Mapping[str, str] = field(default_factory=dict)  # set before `needs` are imported
    tolerance: float | None = None  # in place of the row's, if this side's error is of another kind


@dataclass(frozen=True)
class Row:
    """One piece of work, with our side and the peers that it is compared with."""

    title: str
    ours: Side
    peers: Mapping[str, Side] = field(default_factory=dict)
    tolerance: float = 1e-2  # a side whose error is larger is not timed
    # The work in one run, for rates and shares of the ceilings. A case's notes may give it instead.
    flops: float | None = None
    bytes_moved: float | None = None
    tokens: int | None = None

    @property
    def sides(self) -> dict[str, Side]:
        """Every side by name, ours first."""
        return {OURS: self.ours, **self.peers}


def find_rows(names: list[str]) -> dict[str, Row]:
    """The rows that `MODULE` or `MODULE/variant` names; with no names, all of them."""
    files = sorted(file for folder in import_module(__package__).__path__ for file in Path(folder).glob("*.py"))
    modules = [file.stem for file in files if re.search(r"^ROWS\b", file.read_text(), re.MULTILINE)]
    found: dict[str, Row] = {}
    for name in names or modules:
        module, _, variant = name.partition("/")
        if module not in modules:
            raise LookupError(f"no benchmark {module!r}; choose from {', '.join(modules)}")
        rows = import_module(f"{__package__}.{module}").ROWS
        if variant and variant not in rows:
            raise LookupError(f"{module} has no row {variant!r}; choose from {', '.join(rows)}")
        found |= {f"{module}/{key}": row for key, row in rows.items() if variant in ("", key)}
    return found


def relative_error(got: Any, want: Any) -> float:
    """|got - want| / |want| for jax, torch or numpy arrays; for lists or tuples of them the worst, NaN included."""
    if isinstance(want, list | tuple):
        return float(np.max([relative_error(*pair) for pair in zip(got, want, strict=True)]))
    if tuple(got.shape) != tuple(want.shape):
        raise ValueError(f"the result has shape {tuple(got.shape)} but the reference {tuple(want.shape)}")
    got, want = (x.detach().float() if hasattr(x, "detach") else x.astype(np.float32) for x in (got, want))
    return float((((got - want) ** 2).sum() / (want**2).sum()) ** 0.5)


def measure(side: Side, tolerance: float, *, on_cpu: bool = False) -> dict[str, Any]:
    """Prepares, checks and times one side in this process."""
    if missing := [name for name in side.needs if find_spec(name) is None]:
        return {"status": "missing", "reason": f"needs {', '.join(missing)}: {side.install}"}
    os.environ.update(side.environment)
    device = _TorchDevice() if "torch" in side.needs else _JaxDevice()
    if device.name == "cpu" and not on_cpu:  # A row of full size can take all of a host's memory.
        return {"status": "missing", "reason": f"{NO_ACCELERATOR}; or pass --on-cpu"}
    versions = _versions(side.needs)  # First, since transformers takes a slow path if a kernel package fails to import.
    case = side.prepare()

    def seconds_per_call(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls - 1):
            case.run()
        result = case.run()
        device.wait(result)
        return case.seconds(result) if case.seconds else (time.perf_counter() - began) / calls

    began = time.perf_counter()
    result = case.run()
    device.wait(result)
    report = {"card": device.name, "first_call_s": time.perf_counter() - began, "peak_bytes": device.peak_bytes()}
    error = case.error(result)
    del result
    tolerance = side.tolerance or tolerance
    if not error <= tolerance:
        return {"status": "wrong", "reason": f"error {error:.3g} is over the tolerance of {tolerance:.3g}"}

    # The first call after the check can take 30 ms more, which would make a short call look like a long one.
    singles = [seconds_per_call(1) for _ in range(case.runs or 3)]
    estimate = statistics.median(singles)
    calls = 1 if case.runs else max(1, round(_SAMPLE_SECONDS / estimate))
    times = singles if calls == 1 else []
    while len(times) < (case.runs or max(3, min(_SAMPLES, int(_TIMING_SECONDS / estimate)))):
        times.append(seconds_per_call(calls))
    return {
        "status": "ok",
        "ms": 1e3 * statistics.median(times),
        "min_ms": 1e3 * min(times),
        "max_ms": 1e3 * max(times),
        "error": error,
        **report,
        **device.settings,
        **case.notes,
        "versions": versions,
    }


def _versions(modules: tuple[str, ...]) -> dict[str, str]:
    def version(name: str) -> str:
        return str(getattr(import_module(name), "__version__", None) or metadata.version(name))

    return {"python": sys.version.split()[0]} | {name: version(name) for name in modules}


class _JaxDevice:
    def __init__(self) -> None:
        jax = import_module("jax")
        import_module("maxqwen.distributed.compilation").configure_jax()
        self.settings = {"xla_flags": os.environ.get("XLA_FLAGS", "")}
        self._device = jax.devices()[0]
        self.name = self._device.device_kind
        self.wait = jax.block_until_ready

    def peak_bytes(self) -> int | None:
        return (self._device.memory_stats() or {}).get("peak_bytes_in_use")


class _TorchDevice:
    def __init__(self) -> None:
        self._cuda = import_module("torch").cuda
        self.name = self._cuda.get_device_name()
        self.settings: dict[str, str] = {}

    def wait(self, _: Any) -> None:
        self._cuda.synchronize()

    def peak_bytes(self) -> int | None:
        return self._cuda.max_memory_allocated()
