"""Rows split over `mesh.context`, against the same rows on one device."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest

from maxqwen.config.architecture import read_architecture
from maxqwen.data.batch import lay_out
from maxqwen.distributed.mesh import TRAINER_RULES, check_row_divides, lower, put, row_sharding, shaped_rows
from maxqwen.errors import UserError
from maxqwen.layers import lora
from maxqwen.layers.weight import place, shardings_of
from maxqwen.model import Execution, Model
from maxqwen.ops import experts
from maxqwen.sft.loss import supervised_batch_loss
from tests.model.test_lora import fresh, trained
from tests.models import GOLDENS, assert_weights_close, load, mesh_of
from tests.sft.mtp_cases import documents, with_mtp

LENGTH = 96
# With shards of 12 tokens: one document over all; ends on an edge and 1, 2 and 3 tokens to either side of one;
# a document within the convolution's reach of an edge; shards of padding alone; an empty row.
ROWS = [(96,), (12, 13, 13, 13, 8, 11, 11, 15), (22, 1, 2, 20), ()]


def gradient(model, batch):
    return jax.value_and_grad(supervised_batch_loss, has_aux=True)(model, batch, 0.3)


@pytest.fixture(scope="module")
def compute(tmp_path_factory):
    root = tmp_path_factory.mktemp("mtp")
    for name in ("dense", "moe"):
        with_mtp(root, name)
    samples = iter(documents(*(length for row in ROWS for length in row)))
    (batch,) = lay_out([[next(samples) for _ in row] for row in ROWS], len(ROWS), LENGTH, 15)

    @cache
    def compute(name, **axes):
        mesh = mesh_of(**axes)
        model = load(name, mesh, root, mtp=True)
        with jax.set_mesh(mesh):
            return jax.device_get(jax.jit(gradient)(model, put(batch, row_sharding(mesh))))

    return compute


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "axes"),
    [("moe", {"context": 8}), ("moe", {"context": 4, "expert": 2}), ("dense", {"context": 2, "tensor": 2, "fsdp": 2})],
    ids=str,
)
def test_loss_and_gradients_with_mtp_equal_the_unsharded_ones(compute, monkeypatch, name, axes):
    (want_loss, (want_sums, _)), want = compute(name)
    if "expert" in axes:
        monkeypatch.setattr(experts, "rows_per_round", lambda mesh: 80)  # five rounds, the last not full
    (loss, (sums, _)), got = compute(name, **axes)
    assert loss == pytest.approx(want_loss, rel=1e-6)
    assert sums.keys() == want_sums.keys()
    for key in sums:
        np.testing.assert_allclose(sums[key], want_sums[key], rtol=1e-6, err_msg=key)
    assert_weights_close(got, want)


@pytest.mark.slow
def test_adapters_gradients_equal_the_unsharded_ones():
    (batch,) = lay_out([[each] for each in documents(96, 50, 13, 77)], 4, LENGTH, 15)

    def compute(**axes):
        mesh = mesh_of(**axes)
        adapters, frozen = lora.split(trained(fresh("dense", mesh)[1]))
        of_adapters = jax.grad(
            lambda adapters, frozen, batch: supervised_batch_loss(lora.join(adapters, frozen), batch)[0]
        )
        with jax.set_mesh(mesh):
            return jax.device_get(jax.jit(of_adapters)(adapters, frozen, put(batch, row_sharding(mesh))))

    assert_weights_close(compute(context=2, fsdp=4), compute())


@pytest.mark.slow
def test_activation_memory_falls_nearly_in_proportion():
    architecture = read_architecture(GOLDENS / "dense/config.json")
    architecture = replace(architecture, hidden_size=256, mlp_width=1024, layer_types=architecture.layer_types * 4)
    (batch,) = lay_out([documents(9)], 1, 8192, 15)

    def activations(shards):
        mesh = mesh_of(context=shards)
        shapes = place(Model(architecture, Execution()), mesh, TRAINER_RULES)
        program = jax.jit(jax.grad(lambda *both: supervised_batch_loss(*both)[0]), out_shardings=shardings_of(shapes))
        return lower(program, mesh, shapes, shaped_rows(batch, mesh)).compile().memory_analysis().temp_size_in_bytes

    whole, split = activations(1), activations(4)
    print(f"{whole / 2**20:.0f} MiB on one device, {split / 2**20:.0f} on each of four")
    assert split < whole / 4 * 1.25


@pytest.mark.parametrize("length", [100, 16])
def test_a_row_that_does_not_split_is_refused(length):
    with pytest.raises(UserError, match=f"mesh.context=8 does not divide sft.sequence_length={length} into parts of 3"):
        check_row_divides(
            read_architecture(GOLDENS / "dense/config.json"), mesh_of(context=8), length, "sft.sequence_length"
        )
