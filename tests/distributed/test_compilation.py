"""XLA reads its flags once, when jax first uses a device. Each case is a process in which a CUDA plug-in is found."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

OURS = "--xla_gpu_enable_triton_gemm=false"
CONFIGURE = "from maxqwen.distributed.compilation import configure_jax; configure_jax()"
COMMANDS = [f"cli.{name}" for name in ("rl", "sft", "chat", "evaluate", "serve", "job")] + ["serve.app"]
# Records the flags at the moment that counts.
WATCH = """
import os
from jax._src import xla_bridge
start = xla_bridge._init_backend
xla_bridge._init_backend = lambda name: print("read:", os.environ.get("XLA_FLAGS")) or start(name)
"""


def run(folder, script, **variables):
    """The flags that XLA read, and the log."""
    (folder / "jax_cuda13_plugin").mkdir()
    environment = os.environ | {"PYTHONPATH": str(folder), "XLA_FLAGS": ""} | variables
    command = [sys.executable, "-c", f"{WATCH}\n{script}\nimport jax; jax.devices()"]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [read] = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("read:")]
    return read, done.stderr


@pytest.mark.parametrize(
    "script",
    [
        "; ".join([*(f"import maxqwen.{module}" for module in COMMANDS), CONFIGURE]),
        "from maxqwen.rl.train import main; main(['quickstart', '--dry-run'])",
        "from benchmarks.harness import *; "
        "measure(Side(lambda: Case(lambda: sum(range(9999)), lambda _: 0)), 1, on_cpu=True)",
        "os.environ['JAX_PLATFORMS'] = 'cuda,cpu'; import tests.conftest, tests.sft.test_quantization",
    ],
    ids=["commands", "dry_run", "benchmarks", "gpu_tests"],
)
def test_the_flags_are_set_before_a_device_is_used(tmp_path, script):
    assert OURS in run(tmp_path, script)[0]


def test_a_users_flag_wins_and_a_second_call_says_nothing(tmp_path):
    theirs = "--xla_gpu_enable_triton_gemm=true"
    read, log = run(tmp_path, f"{CONFIGURE}; import jax; jax.devices(); configure_jax()", XLA_FLAGS=theirs)
    assert theirs in read and OURS not in read and "--xla_gpu_dot_merger_threshold_mb=0" in read
    assert "XLA_FLAGS" not in log


def test_too_late_a_call_names_the_flags_to_start_with(tmp_path):
    theirs = "--xla_gpu_autotune_level=0"
    read, log = run(tmp_path, f"import jax; jax.devices(); {CONFIGURE}", XLA_FLAGS=theirs)
    assert read == [theirs] and f"XLA_FLAGS='{theirs} {OURS} " in log
