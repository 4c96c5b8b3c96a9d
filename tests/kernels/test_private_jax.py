"""What the wheel may import. import-linter sees only the top name of another package, so it cannot hold these."""

import ast
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from kernels_pallas.softmax_terms.gpu import prepare
from tests.kernels.backends import lower_for_hopper, shaped
from tests.kernels.test_short_conv import with_gradients

ROOT = Path(__file__).parents[2]


def dotted_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def uses(source, package):
    return any(f"{name}.".startswith(f"{package}.") for name in dotted_names(source))


@pytest.mark.parametrize("source", ["import jax._src.core", "from jax import _src", "def f():\n jax._src.core.f()"])
def test_each_way_to_reach_a_package_is_seen(source):
    assert uses(source, "jax._src")


@pytest.mark.parametrize(
    ("package", "allowed"), [("jax._src", ["kernels_pallas/private_jax.py"]), ("unittest", []), ("tests", [])]
)
def test_only_these_files_of_the_wheel_use_a_package(package, allowed):
    files = [*ROOT.glob("maxqwen/**/*.py"), *ROOT.glob("kernels_pallas/**/*.py")]
    assert [file.relative_to(ROOT).as_posix() for file in files if uses(file.read_text(), package)] == allowed


def test_importing_it_loads_no_more_of_jax():
    script = """
import sys, jax
before = set(sys.modules)
import kernels_pallas.private_jax
print([name for name in sys.modules.keys() - before if name.startswith("jax.")])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == "[]"


def test_a_program_is_the_same_whatever_was_lowered_before_it():
    def lowered(length):
        jax.clear_caches()
        x, taps, ids = shaped(1, length, 2, 128), shaped(4, 2, 128, dtype="float32"), shaped(1, length, dtype="int32")
        return lower_for_hopper(with_gradients((128,), "auto"), x, taps, ids, x)

    first, _, again = map(lowered, (64, 128, 64))
    assert "mosaic_gpu" in first and first == again


@pytest.mark.gpu
def test_ptxas_is_asked_for_its_version_once():
    from jax._src.lib.mosaic_gpu import _mosaic_gpu_ext

    hidden, head = jnp.ones((256, 64), jnp.bfloat16), jnp.ones((776, 64), jnp.bfloat16)
    jax.jit(lambda shift: prepare(hidden, head, jnp.zeros(256, int), 1.0)[1](shift)).lower(jnp.zeros(256))
    calls = _mosaic_gpu_ext._get_ptxas_isa_version.cache_info()
    assert calls.misses == 1 and calls.hits > 30
