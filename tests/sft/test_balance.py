"""The balance loss: against transformers, under any split of a step, and when a run resumes."""

import json
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from maxqwen import SFTTrainer
from maxqwen.config.architecture import read_architecture, read_balance_weight
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config, OptimizerConfig
from maxqwen.data.sharing import SharedPacking
from maxqwen.distributed.mesh import put, row_sharding
from maxqwen.errors import UserError
from maxqwen.layers.weight import named_weights, with_weights
from maxqwen.plan.compiler import compiled_working_bytes
from maxqwen.plan.footprint import footprints
from maxqwen.plan.kinds import KINDS
from maxqwen.plan.layout import lay_out
from maxqwen.plan.targets import parse_target
from maxqwen.sft.balance import with_step_totals
from maxqwen.sft.loss import supervised_batch_loss
from maxqwen.train.learner import Learner
from maxqwen.train.optimizer import make_optimizer
from maxqwen.train.scorer import Scorer
from tests.faults.support import STORED
from tests.models import GOLDENS, error, load, mesh_of, shapes_of
from tests.peers.test_transformers import reference
from tests.runs import read_metrics
from tests.train.test_sharing import chats
from tests.workloads import model_of

WEIGHT = 5.0  # large, so that the routers' gradient is mostly this loss's
SAMPLES = [type(each)(each.tokens, each.scored) for each in chats()]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = shutil.copytree(GOLDENS / "moe", tmp_path_factory.mktemp("balance") / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"router_aux_loss_coef": WEIGHT}))
    tokens, live, labels = np.zeros((3, len(SAMPLES), max(len(each.tokens) for each in SAMPLES)), np.int64)
    for row, sample in enumerate(SAMPLES):
        inputs = len(sample.tokens) - 1
        tokens[row, :inputs], live[row, :inputs], labels[row] = sample.tokens[:-1], 1, -100
        labels[row, :inputs] = np.where(sample.scored[1:], sample.tokens[1:], -100)
    np.savez(folder / "in.npz", tokens=tokens, live=live, labels=labels)
    reference("balance", folder, folder / "in.npz", folder / "out.npz")
    return np.load(folder / "out.npz")


@pytest.mark.peers
@pytest.mark.slow
def test_sharded_passes_with_shared_prefixes_give_transformers_loss_and_gradient_for_the_whole_step(expected):
    batches, mesh = SharedPacking(2, 1, 128, 15).pack(SAMPLES), mesh_of(expert=2)
    shapes, scorer = shapes_of("moe", mesh), Scorer(mesh)

    def loss(model, batch):
        return supervised_batch_loss(model, batch, balance_weight=WEIGHT)

    learner = Learner(shapes, mesh, loss, make_optimizer(OptimizerConfig(), shapes, 1))
    learner.start(load("moe", mesh))
    assert len(batches) > 1
    loads = [scorer.expert_load(learner.model, put(batch, row_sharding(mesh))) for batch in batches]
    total, sums, _ = learner.accumulate(put(with_step_totals(batches, jax.device_get(loads)), row_sharding(mesh)))
    gradient = named_weights(with_weights(shapes, jax.device_get(total)).unrolled())
    routers = np.stack([gradient[f"layers.{layer}.mlp.gate.weight"] for layer in range(4)]) / sums["trained"]
    assert sums["balance"] == pytest.approx(expected["balance"], rel=1e-5)
    assert sums["loss"] / sums["trained"] == pytest.approx(expected["loss"], rel=1e-5)
    assert error(routers, expected["routers"]) < 1e-4


@pytest.fixture
def named(tmp_path, monkeypatch):
    """The stored runs' inputs, with a model whose config.json names a weight as the released ones do."""
    shutil.copytree(STORED / "inputs", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    config = json.loads((tmp_path / "model/config.json").read_text())
    (tmp_path / "model/config.json").write_text(json.dumps(config | {"router_aux_loss_coef": 0.5}))
    return tmp_path


@pytest.mark.slow
def test_a_new_run_takes_the_model_s_weight_and_its_passes_change_nothing(named):
    def first_step(rows):
        settings = {"trainer.rows_per_device": rows, "output_dir": f"run{rows}", "data.eval": None}
        with SFTTrainer("sft.yml", settings | {"sft.rows_per_step": 16}) as trainer:
            return trainer.step()

    one, two = first_step(2), first_step(1)
    assert one["moe/balance_loss"] > 1 and one["compilations"] == two["compilations"] == 0
    for name in ("loss", "grad_norm", "moe/balance_loss"):
        assert two[name] == pytest.approx(one[name], rel=1e-5)
    with pytest.raises(UserError, match=r"sft.balance_weight was 0.5 and is 0.0"):
        SFTTrainer("sft.yml", {"output_dir": "run1", "sft.balance_weight": 0})


@pytest.mark.slow
def test_a_stored_run_goes_on_without_it(named):
    shutil.copytree(STORED / "sft", named / "run")
    with pytest.raises(UserError, match=r"sft.balance_weight was 0.0 and is 0.5"):
        SFTTrainer("sft.yml", ["lora.rank=2", "steps=4", "sft.balance_weight=0.5"])
    for _ in range(2):  # The second resumes from a checkpoint of this version.
        with SFTTrainer("sft.yml", ["lora.rank=2", "steps=4"]) as trainer:
            assert "moe/balance_loss" not in trainer.step()
    assert read_metrics(named / "run")[-1]["step"] == 4


@pytest.mark.slow
def test_a_new_run_from_a_checkpoint_takes_the_weight_of_that_one_s_model(named, monkeypatch):
    shutil.copytree(STORED / "sft", named / "earlier")
    monkeypatch.setattr("maxqwen.train.programs.Programs.lower", lambda _: ())
    with SFTTrainer("sft.yml", ["model.path=earlier/checkpoints/2", "lora.rank=2"]) as trainer:
        assert trainer._workload.balance_weight == 0.5


def test_a_plan_and_a_dry_run_take_the_weight_that_the_run_would(named):
    sft = KINDS["sft"]
    config = read_config(Config, "sft.yml", ["lora.rank=2"])
    assert sft.workload(config).balance_weight == sft.preview(config)[1].balance_weight == 0.5
    shutil.copytree(STORED / "sft", named / "run")
    assert (sft.workload(config).balance_weight, sft.preview(config)[1].balance_weight) == (0.5, 0)


def test_a_compiled_plan_counts_the_program_of_the_load(named):
    def compiled(temporary):
        sizes = dict.fromkeys(["argument", "output", "alias", "generated_code"], 0) | {"temp": temporary}
        report = SimpleNamespace(**{f"{kind}_size_in_bytes": size for kind, size in sizes.items()})
        return SimpleNamespace(memory_analysis=lambda: report)

    config = read_config(Config, "sft.yml", ["trainer.rows_per_device=1"])
    model = model_of(config, read_architecture("model/config.json"), "cpu")
    layout = lay_out(KINDS["sft"].workload(config), model, parse_target("h100"))
    assert layout.workload.counts_expert_load(1)
    working = compiled_working_bytes(layout, [("gradient", compiled(1)), ("load", compiled(2**30))])
    [peak] = footprints(layout, working).values()
    assert (peak.program, peak.by_kind["activations"]) == ("load", 2**30)


def test_a_dense_model_refuses_a_weight(tmp_path):
    with pytest.raises(UserError, match="has no experts"):
        SFTTrainer("quickstart_sft", [f"model.path={GOLDENS}/dense", "sft.balance_weight=1", f"output_dir={tmp_path}"])


def test_the_weight_is_read_from_a_released_config(test_data, tmp_path):
    assert read_balance_weight(test_data / "configs/Qwen3.5-35B-A3B/config.json") == 0.001
    (tmp_path / "config.json").write_text('{"router_aux_loss_coef": "a lot"}')
    with pytest.raises(UserError, match=r"config\.json: router_aux_loss_coef must be"):
        read_balance_weight(tmp_path / "config.json")
