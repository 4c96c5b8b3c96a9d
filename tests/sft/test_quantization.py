import gc
import re

import jax
import numpy as np
import pytest
from flax import nnx

from benchmarks.models import QWEN35_4B, QWEN35_35B_FOUR_LAYERS, on_one_device
from maxqwen.data.batch import lay_out
from maxqwen.distributed.mesh import lower, shaped_rows
from maxqwen.layers.linear import FROM_HIDDEN, TO_HIDDEN, UNSPLIT
from maxqwen.layers.weight import named_weights
from maxqwen.ops.backends import describe_quantization
from maxqwen.ops.quantized import quantized_linear
from maxqwen.sft.loss import supervised_batch_loss
from maxqwen.sft.train import SFTTrainer
from tests.kernels.backends import targeting
from tests.kernels.test_grouped_matmul import with_gradients
from tests.models import mesh_of, shapes_of
from tests.sft.mtp_cases import documents
from tests.sft.support import settings


def test_only_the_wide_matmuls_are_quantised():
    model = shapes_of("moe", quantization="fp8", mtp=True)
    names = {path[-1] for path, layer in nnx.iter_modules(model) if getattr(layer, "quantization", None)}
    wide = {f"{part}_proj" for part in ("q", "k", "v", "o", "out", "gate", "up", "down")}
    assert names == wide | {"in_proj_qkv", "in_proj_z", "experts"}
    assert {weight.dtype.name for weight in named_weights(model).values()} == {"float32"}


@pytest.mark.parametrize(
    ("kind", "quantization", "experts", "emulated"),
    [
        ("NVIDIA H200", "fp8", "gpu", []),
        ("NVIDIA H200", "mxfp8", "gpu", ["dense", "expert"]),
        ("NVIDIA B200", "mxfp8", "xla", ["expert"]),
        ("NVIDIA A100-SXM4-80GB", "fp8", "xla", ["dense", "expert"]),
    ],
)
def test_the_log_says_what_is_emulated(kind, quantization, experts, emulated):
    with targeting("cuda", kind):
        line = describe_quantization(quantization, {"grouped matmul": experts})
    assert [part for part in ("dense", "expert") if f"{part} matmuls are emulated" in line] == emulated


@pytest.mark.parametrize(("axes", "quantization"), [(FROM_HIDDEN, "fp8"), (TO_HIDDEN, "mxfp8"), (UNSPLIT, "fp8")])
def test_on_a_mesh_small_integers_give_the_exact_product_and_gradients(axes, quantization):
    """E4M3 holds them, whichever part of an operand a scale is taken from."""
    rng = np.random.default_rng(0)
    x, weight, grad = (rng.integers(-8, 9, shape).astype(np.float32) for shape in ((2, 6, 80), (12, 80), (2, 6, 12)))
    with jax.set_mesh(mesh_of(fsdp=2, context=2, tensor=2)):
        results = jax.jit(with_gradients(lambda x, w, _: quantized_linear(x, w, axes, quantization)))(
            x, weight, grad, 0
        )
    for got, want in zip(results, (x @ weight.T, grad @ weight, np.einsum("bto,bti->oi", grad, x)), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [QWEN35_4B, QWEN35_35B_FOUR_LAYERS], ids=["dense", "moe"])
def test_the_stacked_fp32_weights_are_never_transposed(config):
    shapes, mesh = on_one_device(config | {"num_hidden_layers": 12}, quantization="fp8")
    (batch,) = lay_out([documents(9)], 1, 2048, 15)
    program = lower(
        jax.jit(jax.grad(lambda *both: supervised_batch_loss(*both)[0])), mesh, shapes, shaped_rows(batch, mesh)
    )
    text = program.compile({"xla_gpu_autotune_level": 0}).as_text()
    results = [
        (set(map(int, sizes.split(","))), op) for sizes, op in re.findall(r"f32\[([\d,]+)\]\S* ([\w-]+)\(", text)
    ]
    # Twelve layers are stacked in threes. The narrow matrices are not quantised.
    on_stacks = {op for sizes, op in results if 3 in sizes and sum(size >= 512 for size in sizes) == 2}
    assert "dynamic-update-slice" in on_stacks and "transpose" not in on_stacks


def loss_curve(test_data, folder, quantization, steps=200):
    gc.collect()  # An earlier job may still hold the card's memory.
    overrides = [f"model.path={test_data}/configs/Qwen3.5-0.8B", "model.init=random", "data.eval=null"]
    overrides += [f"model.tokenizer={test_data}/tokenizer", f"data.train={test_data}/gsm8k/train.jsonl"]
    overrides += ["optimizer.learning_rate=5e-5"]  # At 3e-4 the loss has spikes, after which the curves part.
    overrides += [f"model.quantization={quantization}", f"output_dir={folder / quantization}"]
    with SFTTrainer(settings(*overrides, "sft.sequence_length=1024", f"steps={steps}")) as trainer:
        return np.array([trainer.step()["loss"] for _ in range(steps)])


@pytest.mark.gpu
def test_the_fp8_loss_follows_the_bf16_one(test_data, tmp_path):
    bf16, fp8 = (loss_curve(test_data, tmp_path, quantization) for quantization in ("null", "fp8"))
    means = [curve.reshape(-1, 10).mean(1) for curve in (bf16, fp8)]
    print("means of 10 steps:", *np.round(means, 3), "worst step:", np.abs(fp8 / bf16 - 1).max(), sep="\n")
    assert means[0][-1] < bf16[0] / 2 and not np.array_equal(bf16, fp8)
    np.testing.assert_allclose(means[1], means[0], rtol=0.02)
