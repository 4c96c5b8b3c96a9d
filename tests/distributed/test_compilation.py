"""XLA reads its flags once, when jax first uses a device. Each case is a process in which a CUDA plug-in is found."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import pytest

from maxqwen.distributed.compilation import compiling, compiling_meanwhile

OURS = "--xla_gpu_enable_triton_gemm=false"
CONFIGURE = "from maxqwen.distributed.compilation import configure_jax; configure_jax()"
IMPORT_COMMANDS = """
import importlib, pkgutil, maxqwen.cli, maxqwen.serve.app
for module in pkgutil.iter_modules(maxqwen.cli.__path__):
    importlib.import_module(f"maxqwen.cli.{module.name}")
"""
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
        IMPORT_COMMANDS + CONFIGURE,
        "import sys; sys.argv[1:] = ['rl', 'quickstart', '--dry-run']; from maxqwen.cli import main; main()",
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


@pytest.mark.parametrize(("theirs", "expected"), [("1", "3"), pytest.param("0", "0", marks=pytest.mark.slow)])
def test_the_gpu_plug_in_starts_with_its_log_off_and_small_programs_are_cached(tmp_path, theirs, expected):
    script = f"""{CONFIGURE}
import jax
assert os.environ["TF_CPP_MIN_LOG_LEVEL"] == "{expected}"
jax.jit(lambda x: x + 1)(1)
"""
    run(tmp_path, script, TF_CPP_MIN_LOG_LEVEL=theirs, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "cache"))
    assert list((tmp_path / "cache").iterdir())


def test_later_programs_are_lowered_while_the_block_runs_and_their_failure_is_raised():
    loading, order = threading.Event(), []

    def programs():
        order.append("first")
        yield "first", jax.jit(abs).lower(1.0)
        order.append(loading.wait(10))
        raise ValueError("cannot be lowered")

    with pytest.raises(ValueError, match="cannot be lowered"), compiling(programs()):
        order.append("block")
        loading.set()
    assert order == ["first", "block", True]


def test_a_long_block_begins_programs_and_leaves_the_rest(monkeypatch):
    monkeypatch.setattr("maxqwen.distributed.compilation._PATIENCE", 0)
    reached_second = threading.Event()

    def programs():
        yield "first", jax.jit(abs).lower(1.0)
        reached_second.set()
        time.sleep(0.3)  # The block ends meanwhile.
        yield "second", jax.jit(abs).lower(1)
        yield "third", None

    left = programs()
    with compiling_meanwhile(left) as begun:
        assert reached_second.wait(30)
    assert [program.result()(x) for program, x in zip(begun, (-2.5, -3), strict=True)] == [2.5, 3]
    assert list(left) == [("third", None)]


def test_a_block_that_fails_at_once_begins_no_program(monkeypatch):
    monkeypatch.setattr("maxqwen.distributed.compilation._PATIENCE", 0.5)
    left = iter([("first", None)])
    with pytest.raises(ValueError, match="bad data"), compiling_meanwhile(left):
        raise ValueError("bad data")
    time.sleep(0.7)
    assert list(left) == [("first", None)]


def test_too_late_a_call_names_the_flags_to_start_with(tmp_path):
    theirs = "--xla_gpu_autotune_level=0"
    read, log = run(tmp_path, f"import jax; jax.devices(); {CONFIGURE}", XLA_FLAGS=theirs)
    assert read == [theirs] and f"XLA_FLAGS='{theirs} {OURS} " in log


def test_late_calls_leave_the_environment_alone_speak_once_and_still_cache_programs(tmp_path):
    script = f"""
import jax
import logging
logging.basicConfig(level=logging.INFO)
jax.config.update("jax_compilation_cache_dir", None)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 1)(1)
import maxqwen.distributed.compilation
before = dict(os.environ)
{CONFIGURE}; configure_jax(); configure_jax()
assert dict(os.environ) == before
jax.jit(lambda x: x + 2)(1)
"""
    _, log = run(tmp_path, script, XDG_CACHE_HOME=str(tmp_path))
    assert (log.count("XLA_FLAGS="), log.count("are cached in")) == (1, 1)
    assert list((tmp_path / "maxqwen/xla").iterdir())
