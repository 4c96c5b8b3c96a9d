"""The 128K recipes from shapes alone: compiled by the real TPU compiler, and lowered for CUDA. Nothing runs."""

import re

import jax
import pytest
from jax.sharding import AbstractDevice

from maxqwen.config.architecture import read_architecture
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.data.batch import lay_out
from maxqwen.distributed.mesh import TRAINER_RULES, build_mesh, check_divides, shaped_rows
from maxqwen.layers.weight import shardings_of
from maxqwen.model import placed_for_training
from maxqwen.sft.loss import supervised_batch_loss
from maxqwen.train.memory import resident_bytes
from maxqwen.train.placement import Placement
from maxqwen.train.programs import Programs
from tests.sft.mtp_cases import documents
from tests.tpu_lowering import COLLECTIVE, result_shapes
from tests.tpu_topology import tpu_devices
from tests.workloads import model_of, sft_workload

V5P_BYTES = 95 * 2**30


def shapes_for(config, test_data, mesh):
    architecture = read_architecture(test_data / "configs/Qwen3.5-35B-A3B/config.json")
    check_divides(architecture, mesh, TRAINER_RULES)
    length = config.sft.sequence_length
    (batch,) = lay_out([documents(9)], config.sft.rows_per_step, length, length // 32)
    return placed_for_training(model_of(config, architecture, "tpu"), mesh), shaped_rows(batch, mesh)


@pytest.mark.tpu_compile
def test_the_recipe_compiles_for_v5p_32_and_fits(test_data, capfd):
    config = read_config(Config, "qwen35_35b_sft_128k", [])
    mesh = build_mesh(config.mesh, tpu_devices("v5p:2x2x4"))
    shapes, _ = shapes_for(config, test_data, mesh)
    workload, placement = sft_workload(config), Placement(mesh, None)
    programs = {name: each.compile() for name, each in Programs(workload, shapes, placement, (), str).lower()}
    assert "involuntary full rematerialization" not in capfd.readouterr().err.lower()
    sizes = [program.memory_analysis() for program in programs.values()]
    working = max(each.temp_size_in_bytes for each in sizes) + sum(each.generated_code_size_in_bytes for each in sizes)
    resident = resident_bytes(shapes, workload, placement)[0].total()
    print(f"{resident / 2**30:.1f} GiB resident and {working / 2**30:.1f} working, on each chip")
    assert resident + working < 0.9 * V5P_BYTES

    text = programs["gradient"].as_text()
    called = " ".join(re.findall(r'%(\w+)[.\d]* = .*custom_call_target="tpu_custom_call"', text))
    assert [name for name in ("gdn_forward", "gdn_backward", "splash_mha_dkv", "tgmm") if name not in called] == []
    assert " ragged-all-to-all" in text
    # No chip gets all experts, or a whole row at the model's width.
    moved = result_shapes(text, COLLECTIVE)
    assert [shape for shape in moved if shape[-3:-1] == (256, 2048) or shape[-2:] == (2**17, 2048)] == []


@pytest.mark.slow
@pytest.mark.parametrize(("card", "hopper"), [("NVIDIA B200", False), ("NVIDIA H200", True)])
def test_the_mxfp8_variant_lowers_for_16_gpus(test_data, card, hopper):
    config = read_config(Config, "qwen35_35b_sft_128k_mxfp8", [])
    # Lowering needs 16 devices, but reads only their number.
    mesh = build_mesh(config.mesh, (jax.devices("cpu") * 16)[:16])
    shapes, batch = shapes_for(config, test_data, mesh)
    gradient = jax.grad(lambda *both: supervised_batch_loss(*both, config.sft.mtp_weight)[0])
    cards = mesh.abstract_mesh.update(abstract_device=AbstractDevice(device_kind=card, num_cores=132, platform="cuda"))
    with jax.set_mesh(mesh), jax.sharding.use_abstract_mesh(cards):
        traced = jax.jit(gradient, out_shardings=shardings_of(shapes)).trace(shapes, batch)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mhlo.num_partitions = 16" in text
    assert [part for part in ("__op$block_scaled_dot", "f8E8M0FNU", "ragged_all_to_all") if part not in text] == []
    assert ("__cudnn$fmha" in text, "mosaic_gpu" in text) == (hopper, hopper)
