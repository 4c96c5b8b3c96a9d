import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxqwen.ops.gdn import convolve
from tests.kernels.backends import lower_for_hopper, random_arrays, shaped
from tests.models import error, mesh_of

pytestmark = pytest.mark.usefixtures("hopper_interpreter")

WIDTHS = 8, 8, 16


@pytest.mark.parametrize("axes", [{"fsdp": 2, "tensor": 2}, {"tensor": 4}], ids=["split heads", "whole heads"])
def test_the_kernel_on_a_mesh_continues_from_a_tail_as_xla_does_on_one_device(axes):
    shape = (2, 9, 2, sum(WIDTHS))
    x, grad, tail, taps = random_arrays("bfloat16", shape, shape, (2, 3, *shape[2:]), (4, *shape[2:]))
    segment_ids = np.int32(np.arange(9) < np.array([[2], [9]]))

    @jax.jit(static_argnums=(0, 1))
    def run(backend, dtype):
        def joined(*inputs):
            return jnp.concatenate(convolve(*inputs, segment_ids, WIDTHS, backend), axis=-1)

        output, pull_back = jax.vjp(joined, jnp.asarray(x, dtype), jnp.float32(taps), jnp.asarray(tail, dtype))
        return output, *pull_back(jnp.asarray(grad, dtype))

    expected = run("xla", "float32")
    with jax.set_mesh(mesh_of(**axes)):
        results = run("gpu", "bfloat16")
    for got, want in zip(results, expected, strict=True):
        assert error(got, want) < 2**-8  # one rounding to bf16


@pytest.mark.parametrize(("length", "uses_kernel"), [(1, False), (128, True)])
def test_on_hopper_only_a_decode_step_goes_without_the_kernel(length, uses_kernel):
    x, tail = (shaped(4, tokens, 16, 384) for tokens in (length, 3))
    taps, segment_ids = shaped(4, 16, 384, dtype="float32"), shaped(4, length, dtype="int32")
    module = lower_for_hopper(lambda *inputs: convolve(*inputs, (128,) * 3, "auto"), x, taps, tail, segment_ids)
    assert ("mosaic_gpu" in module) == uses_kernel
