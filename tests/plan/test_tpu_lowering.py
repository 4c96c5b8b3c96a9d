"""Lowers the model for TPU, which needs no libtpu. It runs Pallas's checks of the kernels, but not the compiler's."""

import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding

from benchmarks.models import QWEN35_35B_FOUR_LAYERS
from maxqwen.config.architecture import parse_architecture
from maxqwen.config.schema import MeshConfig
from maxqwen.data.batch import pack
from maxqwen.distributed.mesh import abstract_mesh, shaped_rows
from maxqwen.engine.decode import BURST, Draws, decode
from maxqwen.engine.native import sampler_shapes
from maxqwen.engine.pools import empty_pools, pool_specs
from maxqwen.engine.prefill import Rows, prefill
from maxqwen.engine.sizes import PAGE_SIZE
from maxqwen.model import Execution, Model, placed_for_training
from maxqwen.sft.loss import supervised_batch_loss
from tests.models import random_groups

pytestmark = pytest.mark.slow
PERIOD = parse_architecture(QWEN35_35B_FOUR_LAYERS)
TWO_LAYERS, BF16 = replace(PERIOD, layer_types=PERIOD.layer_types[2:]), Execution("bfloat16")
CHIPS = {"v5p": AbstractDevice("TPU v5p", 2, "tpu"), "v6e": AbstractDevice("TPU v6 lite", 1, "tpu")}


@pytest.fixture(params=[pytest.param("v5p", marks=pytest.mark.ci), "v6e"])
def mesh(request):
    axes = abstract_mesh(MeshConfig(expert=2, tensor=2), 4)
    mesh = AbstractMesh(axes.axis_sizes, axes.axis_names, axes.axis_types, abstract_device=CHIPS[request.param])
    with jax.sharding.use_abstract_mesh(mesh):
        yield mesh


def assert_lowers_with(kernels, function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    # megablox leaves its kernels unnamed, in functions that are.
    found = " ".join(set(re.findall(r'(?:kernel_name = "|func private @)(\w+)', text)))
    assert [name for name in kernels if name not in found] == [], found
    assert ("ragged_all_to_all" in text) == ("decode_experts" not in kernels)


def test_the_gradient(mesh):
    batch = shaped_rows(pack(random_groups([8], [8])[0], 2, 512)[0], mesh)
    model = placed_for_training(Model(TWO_LAYERS, BF16), mesh)
    kernels = ("gdn_forward", "gdn_backward", "splash", "gmm")
    assert_lowers_with(kernels, jax.grad(supervised_batch_loss, has_aux=True), model, batch)


def engine_inputs(mesh, width):
    """The model, its pools and where that many rows lie in them."""
    model = sampler_shapes(TWO_LAYERS, replace(BF16, mtp=True), mesh)
    pools = jax.eval_shape(lambda: empty_pools(model, 200, 4000, PAGE_SIZE, drafts=True))
    pools = jax.tree.map(lambda x, spec: x.update(sharding=NamedSharding(mesh, spec)), pools, pool_specs(pools))
    numbers = np.zeros(width, np.int32)
    return model, pools, shaped_rows(Rows(np.zeros((width, 256), np.int32), numbers, numbers), mesh)


@pytest.mark.parametrize(("drafts", "recurrence"), [(0, "gdn_step"), (3, "gdn_forward")])
def test_a_burst_of_decoding(mesh, drafts, recurrence):
    numbers, shares = np.zeros(16, np.int32), np.ones(16, np.float32)
    draws = shaped_rows(Draws(numbers, numbers, np.zeros((16, 2), np.uint32), shares, numbers, shares), mesh)
    arguments = *engine_inputs(mesh, 16), draws, np.full(2, BURST)
    assert_lowers_with((recurrence, "paged_attention", "decode_experts"), partial(decode, (0, 1), drafts), *arguments)


def test_a_prefill(mesh):
    chunk = shaped_rows((np.zeros((4, 512), np.int32), np.zeros(4, np.int32)), mesh)
    assert_lowers_with(("gdn_forward", "paged_attention", "gmm"), prefill, *engine_inputs(mesh, 4), *chunk)
