"""Where our side of a benchmark row spends the device's time.    python -m benchmarks.profile MODULE/variant"""

import argparse
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from benchmarks.harness import NO_ACCELERATOR, find_rows
from maxqwen.distributed.compilation import configure_jax


def kernel_times(run: Callable[[], Any]) -> tuple[Counter[str], Counter[str]]:
    """Milliseconds and launches by program, kernel and the JAX operation that it came from."""
    milliseconds: Any = Counter()
    launches: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(run())
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        for plane in data.planes:
            for line in plane.lines if plane.name.startswith("/device:") else ():
                for event in line.events if re.match("Stream|XLA Ops", line.name) else ():
                    stats = dict(event.stats)
                    name = f"{stats.get('hlo_module', '')}  {event.name[:60]}  {str(stats.get('name', ''))[-70:]}"
                    milliseconds[name] += event.duration_ns / 1e6
                    launches[name] += 1
    return milliseconds, launches


def report(run: Callable[[], Any], most: int) -> str:
    """Profiles `run`, and lists its `most` costly kernels."""
    milliseconds, launches = kernel_times(run)
    lines = [f"{time:9.3f} ms {launches[name]:6} ×  {name}" for name, time in milliseconds.most_common(most)]
    return "\n".join([f"{milliseconds.total():9.3f} ms {launches.total():6} ×  in all", *lines])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", metavar="MODULE/variant")
    parser.add_argument("--most", type=int, default=40, help="lines to print")
    arguments = parser.parse_args()
    # The profiler misses kernels that run inside a CUDA graph's loop.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_enable_command_buffer=FUSION,CUBLAS"
    configure_jax()
    if jax.default_backend() == "cpu":
        parser.error(NO_ACCELERATOR)
    for name, row in find_rows([arguments.row]).items():
        case = row.ours.prepare()
        jax.block_until_ready(case.run())
        print(name, report(case.run, arguments.most), sep="\n")
