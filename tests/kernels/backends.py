"""Where a kernel's tests run it, and how they look at code for a device that is not here."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, PartitionSpec

from tests.kernels.gdn_cases import relative_error

slow = partial(pytest.param, marks=pytest.mark.slow)
on_gpu = partial(pytest.param, marks=pytest.mark.gpu)
on_tpu = partial(pytest.param, marks=pytest.mark.tpu)

# (backend, dtype). Here the kernels of the tpu and gpu backends are interpreted.
INTERPRETED_GPU = ("gpu", "bfloat16")
ON_CARD = [on_gpu("gpu", "bfloat16", id="card"), on_gpu("xla", "float32", id="card-xla")]
ON_CHIP = [on_tpu("auto", dtype, id=f"chip-{dtype}") for dtype in ("float32", "bfloat16")]
# (platform, device kind, dtype)
TARGETS = [
    ("cuda", "NVIDIA H200", "bfloat16"),
    ("cuda", "NVIDIA H200", "float32"),
    ("cuda", "NVIDIA A100-SXM4-80GB", "bfloat16"),
    ("tpu", "TPU v5", "bfloat16"),
    ("tpu", "TPU v5", "float32"),
    ("cpu", "cpu", "bfloat16"),
]


def shaped(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def random_arrays(dtype, *shapes):
    """Float64 arrays whose values `dtype` holds exactly, so that a kernel and its oracle start from equal inputs."""
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(jnp.dtype(dtype)).astype(np.float64) for shape in shapes]


def assert_close(actual, expected, dtype, tolerance):
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        assert got.dtype == dtype
        assert relative_error(got, want) <= tolerance[dtype], f"result {index}"


def targeting(platform="cuda", kind="NVIDIA H100 80GB HBM3"):
    device = AbstractDevice(device_kind=kind, num_cores=132, platform=platform)
    return jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("device",), abstract_device=device))


def lower_for_hopper(function, *arguments):
    """Runs Mosaic GPU's front end, which checks layouts and the size of shared memory, and returns the module."""
    with targeting():
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def as_in_a_model(function):
    """`function` of replicated arrays, inside shard_map, a checkpoint and a scan."""
    mesh = jax.make_mesh((1,), ("device",), axis_types=(jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False)

    def wrapped(*arguments):
        return jax.lax.scan(jax.checkpoint(lambda carry, _: (carry, mapped(*carry))), arguments, length=1)[1][0]

    return wrapped
