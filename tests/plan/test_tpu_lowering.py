"""Lowers the model for TPU, which needs no libtpu. It runs Pallas's checks of the kernels, but not the compiler's."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from benchmarks.models import QWEN35_35B_FOUR_LAYERS
from maxqwen.config.architecture import parse_architecture
from maxqwen.config.schema import MeshConfig
from maxqwen.data.batch import Layout, pack
from maxqwen.distributed.mesh import abstract_mesh, shaped_rows
from maxqwen.engine.native import sampler_shapes
from maxqwen.layers.cache import empty_cache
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
    assert "ragged_all_to_all" in text


def test_the_gradient(mesh):
    batch = shaped_rows(pack(random_groups([8], [8])[0], 2, 512)[0], mesh)
    model = placed_for_training(Model(TWO_LAYERS, BF16), mesh)
    kernels = ("gdn_forward", "gdn_backward", "splash", "gmm")
    assert_lowers_with(kernels, jax.grad(supervised_batch_loss, has_aux=True), model, batch)


def test_a_decode_step(mesh):
    def step(model, tokens):
        return model(tokens, Layout(tokens, tokens), empty_cache(TWO_LAYERS, 16, 512, "bfloat16"))

    tokens = shaped_rows(np.ones((16, 1), np.int32), mesh)
    assert_lowers_with(("gdn_step", "decode_attention", "gmm"), step, sampler_shapes(TWO_LAYERS, BF16, mesh), tokens)
