"""Puts the tests on 8 CPU devices and keeps TPU tooling off the network, before anything imports jax."""

import gc
import os
from pathlib import Path

import pytest

# `make test-gpu` and `make test-tpu` name their platform; everything else runs on CPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
if "tpu" not in os.environ["JAX_PLATFORMS"]:
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5p-8",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_WORKER_ID="0",
        TPU_NAME="none",
        NO_GCE_CHECK="true",
        ENABLE_RUNTIME_UPTIME_TELEMETRY="0",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Many tests, and the commands that they start, compile the same programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache/xla"))
if os.environ["JAX_PLATFORMS"] == "cpu":
    # The tests' programs are tiny, and take far longer to optimise than to run.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if "cuda" in os.environ["JAX_PLATFORMS"]:
    from maxqwen.distributed.compilation import configure_jax

    configure_jax()  # Collecting the tests already uses a device.


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Programs that jax keeps hold memory maps on CPU. Linux allows a process 65,530, and past that XLA crashes."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        import jax

        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def test_data():
    """The folder of public test files (GSM8K, released configs, chat templates), which is not in the repository."""
    folder = os.environ.get("MAXQWEN_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MAXQWEN_TEST_DATA does not name the folder of public test data")
    return Path(folder)


@pytest.fixture
def hopper_interpreter(monkeypatch):
    """Lets the Hopper kernels of the delta rule and its convolution run on CPU."""
    from tests.kernels.hopper_interpreter import interpret

    monkeypatch.setattr("kernels_pallas.hopper.cpu_interpreter", interpret)
