"""Live comparisons with transformers, which runs in an environment of its own."""

import json
import os
import shutil
import subprocess
from itertools import islice
from pathlib import Path

import jax
import numpy as np
import pytest

import maxqwen
from maxqwen.chat import load_renderer
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config, ModelConfig
from maxqwen.engine.native import sampler_shapes
from maxqwen.layers.weight import named_weights, with_weights
from maxqwen.model import Execution
from maxqwen.sft.samples import Encoder
from maxqwen.sft.sets import open_sets
from maxqwen.storage.hub import resolve_model
from maxqwen.train.run_folder import read_run_config
from maxqwen.train.saved import find_model
from maxqwen.train.wiring import run_origin
from maxqwen.weights.origin import Origin
from tests.against_transformers import check_gradients, check_logits
from tests.model.test_lora import LORA, PARTS, TOKENS, origin_of
from tests.model.test_lora import fresh as new_adapters
from tests.model.test_lora import trained as trained_adapters
from tests.models import GOLDENS, MODELS, error, golden, mesh_of, shapes_of
from tests.runs import CHECKSUM, QUICKSTART, fitted, read_metrics, run
from tests.weights.test_precision import release, stored_run

pytestmark = pytest.mark.peers
HERE = Path(__file__).parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def reference(*arguments):
    python = os.environ.get("MAXQWEN_PEERS_PYTHON", HERE.parents[1] / ".venv-peers/bin/python")
    subprocess.run([python, HERE / "transformers_reference.py", *arguments], check=True)


def transformers_run(model, scratch, **inputs):
    np.savez(scratch / "in.npz", **inputs)
    reference("run", model, scratch / "in.npz", scratch / "out.npz")
    return np.load(scratch / "out.npz")


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("goldens")
    reference("goldens", folder)
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_logits(fresh, name):
    check_logits(fresh, name)


@pytest.mark.parametrize("name", ["dense", "moe"])
def test_gradients(fresh, name):
    check_gradients(fresh, name)


def test_an_export_gives_the_logits_of_the_trained_weights(tmp_path):
    overrides = [f"output_dir={tmp_path}/run", "steps=2", "data.eval=null", "optimizer.learning_rate=1e-3"]
    trained = fitted(maxqwen.RLTrainer("quickstart", overrides))
    tokens = np.random.default_rng(0).integers(400, size=(1, 100))
    expected = transformers_run(tmp_path / "run/export", tmp_path, tokens=tokens)["logits"]
    assert error(trained.logits(tokens), expected) < 1e-4
    assert error(maxqwen.load_model(QUICKSTART / "model").logits(tokens), expected) > 1e-2


def each_target_and_all(name):
    architecture = origin_of(name).architecture
    lacking = {"gdn": not architecture.gdn, "experts": not architecture.moe}
    present = tuple(target for target in PARTS if not lacking.get(target))
    return [*((target,) for target in present), present]


@pytest.mark.parametrize(
    ("loader", "names"),
    [
        ("adapters", ["dense", "moe", "dense_vision", "moe_vision"]),
        pytest.param("vision", ["dense_vision", "moe_vision"], marks=pytest.mark.slow),
    ],
)
def test_peft_loads_each_target_to_the_same_logits(tmp_path, loader, names):
    ours = {}
    for name in names:
        untrained = new_adapters(name)[1]
        for targets in each_target_and_all(name):
            model = trained_adapters(new_adapters(name, config=LORA.model_copy(update={"targets": targets}))[1])
            origin_of(name).export_adapter(model, folder := tmp_path / "-".join((name, *targets)))
            # With the other adapters there at zero, each model compiles once.
            padded = with_weights(untrained, named_weights(untrained) | named_weights(model))
            ours[folder] = padded.logits(TOKENS), untrained.logits(TOKENS)
    np.savez(tmp_path / "in.npz", tokens=TOKENS)
    reference(loader, tmp_path / "in.npz", tmp_path / "out.npz", *ours)
    for (folder, (adapted, base)), theirs in zip(ours.items(), np.load(tmp_path / "out.npz")["logits"], strict=True):
        assert error(adapted, theirs) < 1e-4 and error(base, theirs) > 1e-2, folder.name


@pytest.mark.slow
def test_peft_loads_the_adapter_of_a_run_that_began_from_a_checkpoint(tmp_path):
    stored_run(tmp_path / "a", GOLDENS / "moe_vision", "lora.rank=2", size=0.02)
    ours = {}
    for rank in (2, 4):  # The first goes on training the adapter, and the second merges it.
        (folder := tmp_path / f"rank_{rank}").mkdir()
        settings = [f"output_dir={folder}", f"model.path={tmp_path}/a/checkpoints/1", f"lora.rank={rank}"]
        origin = run_origin(config := read_config(Config, "quickstart", settings))
        origin.keep_in(folder)
        shapes = sampler_shapes(origin.architecture, Execution(lora=config.lora), mesh_of())
        model = trained_adapters(origin.weights(shapes))
        origin.export_adapter(model, folder / "adapter")
        ours[folder / "adapter"] = model.logits(TOKENS)
    shutil.rmtree(tmp_path / "a")
    np.savez(tmp_path / "in.npz", tokens=TOKENS)
    reference("adapters", tmp_path / "in.npz", tmp_path / "out.npz", *ours)
    for logits, theirs in zip(ours.values(), np.load(tmp_path / "out.npz")["logits"], strict=True):
        assert error(logits, theirs) < 1e-4


@pytest.mark.slow
def test_an_adapter_that_peft_made_loads_to_its_logits(tmp_path):
    tokens, adapter = golden("dense_vision")["tokens"], tmp_path / "adapter"
    np.savez(tmp_path / "in.npz", tokens=tokens)
    reference("new_adapter", GOLDENS / "dense_vision", adapter, tmp_path / "in.npz", tmp_path / "out.npz")
    saved = find_model(ModelConfig(path=str(adapter)))
    model, _ = saved.weights(sampler_shapes(saved.origin.architecture, Execution(lora=saved.lora), mesh_of()))
    (theirs,) = np.load(tmp_path / "out.npz")["logits"]
    assert error(model.logits(tokens), theirs) < 1e-4 and error(golden("dense_vision")["logits"], theirs) > 1e-2


@pytest.mark.slow
def test_transformers_loads_an_export_in_its_precision(tmp_path):
    expected = {}
    for name in ("dense", "moe_vision"):
        origin = Origin(ModelConfig(path=str(release(name, tmp_path / name))), seed=0)
        for dtype in ("float32", "bfloat16"):
            origin.export(origin.weights(shapes_of(name, dtype=dtype)), tmp_path / f"{name}-{dtype}")
            expected[tmp_path / f"{name}-{dtype}"] = [f"torch.{dtype}"]
    reference("dtypes", tmp_path / "dtypes.json", *expected)
    assert json.loads((tmp_path / "dtypes.json").read_text()) == list(expected.values())


@pytest.fixture
def one_device(monkeypatch):
    devices = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: devices)


@pytest.mark.slow
def test_smollm2_matches_transformers_and_trains_on_gsm8k(test_data, tmp_path, one_device):
    overrides = [f"output_dir={tmp_path}/run", f"model.path={SMOLLM}", f"data.train={test_data}/gsm8k/train.jsonl"]
    overrides += ["steps=2", "data.eval=null", "data.max_prompt_tokens=320", "rollout.max_new_tokens=64"]
    overrides += ["rl.prompts_per_step=2", "rl.group_size=2", "trainer.row_length=384", "trainer.rows_per_device=1"]
    # In so few tokens this model earns no real reward.
    trained = fitted(maxqwen.RLTrainer("qwen35_0.8b_gsm8k", [*overrides, *CHECKSUM]))
    rows = read_metrics(tmp_path / "run")[1:]
    assert len(rows) == 2 and all(row["grad_norm"] > 0 and row["policy/logprob_gap"] < 1e-3 for row in rows)
    assert len(read_run_config(tmp_path / "run").model.revision) == 40

    model = maxqwen.load_model(SMOLLM)
    assert not np.array_equal(model.head, trained.head)
    question = {"role": "user", "content": "A van holds 6 people. How many do 8 vans hold? Explain."}
    renderer = load_renderer(resolve_model(SMOLLM))
    prompt = renderer.encode(renderer.render([question]))
    expected = transformers_run(SMOLLM, tmp_path, tokens=[prompt], new_tokens=48)
    assert error(model.logits([prompt]), expected["logits"]) < 1e-4
    [[reply]] = maxqwen.load_sampler(SMOLLM).chat([[question]], max_new_tokens=48, temperature=0)
    greedy = [token for token in expected["greedy"].tolist() if token not in renderer.stop_ids]
    assert reply == renderer.decode(greedy) and len(greedy) > 10


@pytest.mark.slow
def test_smollm2_follows_the_loss_of_transformers_in_sft(test_data, tmp_path, one_device):
    settings = [f"output_dir={tmp_path}/run", f"model.path={SMOLLM}", f"data.train={test_data}/gsm8k/train.jsonl"]
    settings += ["steps=20", "data.eval=null", "sft.sequence_length=384", "sft.rows_per_step=1", "sft.long_rows=skip"]
    optimizer = {"learning_rate": 1e-4, "schedule": "constant", "warmup_fraction": 0, "weight_decay": 0}
    settings += [f"optimizer.{k}={v}" for k, v in (optimizer | {"beta2": 0.99, "max_grad_norm": 1}).items()]
    run("quickstart_sft", *settings, module="maxqwen.sft.train", optimised=True)
    ours = [row["loss"] for row in read_metrics(tmp_path / "run") if "loss" in row]

    config = read_config(Config, "quickstart_sft", settings)
    stream, _ = open_sets(
        config.data, config.sft, Encoder(config.sft, None, load_renderer(resolve_model(SMOLLM)), 10**6), 1
    )
    steps = [step.batches[0] for step in islice(stream.steps(stream.start), 20)]
    rows = jax.tree.map(lambda *parts: np.concatenate(parts), *steps)
    arrays = {"ids": rows.layout.segment_ids, "tokens": rows.tokens, "targets": rows.targets}
    np.savez(tmp_path / "in.npz", **arrays, trained=rows.loss_weights > 0, rate=optimizer["learning_rate"])
    reference("sft", SMOLLM, tmp_path / "in.npz", tmp_path / "out.npz")
    theirs = np.load(tmp_path / "out.npz")["losses"]
    print(np.round(theirs, 3), "largest difference:", np.abs(ours / theirs - 1).max())
    assert rows.layout.segment_ids.max() > 1 and theirs[-5:].mean() < 0.9 * theirs[0]
    np.testing.assert_allclose(ours, theirs, rtol=0.01)
