import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from maxqwen.config.schema import ModelConfig
from maxqwen.data.batch import pack
from maxqwen.errors import UserError
from maxqwen.layers.weight import map_weights, named_weights
from maxqwen.sft.loss import supervised_batch_loss
from maxqwen.weights.origin import Origin
from tests.kernels.backends import slow
from tests.models import GOLDENS, load
from tests.sft.mtp_cases import documents, mtp_logprobs, with_mtp

# Qwen3.5-35B stores its own experts fused and its MTP layer's one by one.
LAYOUTS = {"mixed": ("moe_vision", "moe"), "fused": ("moe_vision", "moe_vision"), "dense": ("dense", "dense")}


@jax.jit
def forward(model, batch):
    with_weight, (sums, _) = supervised_batch_loss(model, batch, 0.25)
    return with_weight - supervised_batch_loss(model, batch)[0], sums, model.hidden_states(batch)[0]


@pytest.mark.parametrize("layout", ["mixed", slow("fused"), slow("dense")])
def test_the_loss_is_that_of_each_document_alone_by_the_formula(tmp_path, layout):
    tensors = with_mtp(tmp_path, *LAYOUTS[layout])
    # Longest first, as the packer lays them. The first token of each short one is trained, so a leak would count.
    samples = documents(23, 9, 2, 2, 1)
    (batch,) = pack(samples, 1, 40)
    added, sums, hidden = forward(load(LAYOUTS[layout][0], root=tmp_path, mtp=True), batch)
    wanted = []
    for segment, sample in enumerate(samples[:-1], 1):
        states = np.asarray(hidden[batch.layout.segment_ids == segment][:-1], np.float64)
        wanted += mtp_logprobs(tensors, states, sample.tokens)[sample.loss_weights[2:]].tolist()
    assert sums["mtp_trained"] == len(wanted) == 24
    assert sums["mtp_loss"] == pytest.approx(-sum(wanted), rel=1e-5)
    assert added == pytest.approx(-0.25 * sum(wanted), rel=1e-5)


@pytest.mark.parametrize("layout", ["mixed", "fused"])
@pytest.mark.slow
@pytest.mark.ci
def test_an_export_holds_the_trained_layer_in_the_layout_it_came_in(tmp_path, layout):
    tensors = with_mtp(tmp_path, *LAYOUTS[layout])
    model = load("moe_vision", root=tmp_path, mtp=True)
    trained = map_weights(lambda name, weight: weight[...] * (2 if name.startswith("mtp.") else 1), model)
    Origin(ModelConfig(path=str(tmp_path / "moe_vision")), 0).export(trained, tmp_path / "export")
    exported = load_file(tmp_path / "export/model.safetensors")
    assert exported.keys() == tensors.keys()
    for name, value in tensors.items():
        np.testing.assert_array_equal(exported[name], value * (2 if name.startswith("mtp.") else 1), name)


@pytest.mark.slow
def test_every_weight_of_the_layer_gets_a_gradient(tmp_path):
    with_mtp(tmp_path, "moe")
    (batch,) = pack(documents(23, 9), 1, 40)
    gradient = jax.jit(jax.grad(lambda model: supervised_batch_loss(model, batch, 0.1)[1][0]["mtp_loss"]))
    norms = {k: np.abs(v).max() for k, v in named_weights(gradient(load("moe", root=tmp_path, mtp=True))).items()}
    assert "mtp.fc.weight" in norms and [name for name, norm in norms.items() if not norm > 0] == []


def test_a_checkpoint_without_the_layer_is_refused():
    with pytest.raises(UserError, match=r"no multi-token prediction layer.*sft\.mtp_weight=0"):
        load("dense", root=GOLDENS, mtp=True)
