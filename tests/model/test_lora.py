import functools
import json

import jax
import numpy as np
import pytest

import maxqwen
from maxqwen.config.architecture import read_architecture
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config, LoRAConfig, ModelConfig
from maxqwen.engine import Capacity, Request, Sampling, generate
from maxqwen.engine.native import NativeEngine, sampler_shapes
from maxqwen.engine.sync import reload, route_to, staging_mesh, with_frozen_weights
from maxqwen.errors import UserError
from maxqwen.layers import lora
from maxqwen.layers.weight import map_weights, named_weights, with_weights
from maxqwen.model import Execution, Model, placed_for_training
from maxqwen.rl.environment import sample_of
from maxqwen.train import memory
from maxqwen.train.saved import find_model
from maxqwen.weights.origin import Origin
from tests.models import GOLDENS, error, golden, load, mesh_of
from tests.rl.test_update import GROUPS, Policy, config_with, packed
from tests.workloads import model_of, rl_workload

LORA = LoRAConfig(rank=3, alpha=5)
PARTS = {"attention": "self_attn", "gdn": "linear_attn", "mlp": "shared_expert.", "experts": ".experts."}
TOKENS = golden("moe")["tokens"]


def origin_of(name):
    return Origin(ModelConfig(path=str(GOLDENS / name)), seed=0)


@functools.cache
def fresh(name="moe", mesh=None, config=LORA, **execution):
    shapes = placed_for_training(
        Model(origin_of(name).architecture, Execution(lora=config, **execution)), mesh or mesh_of()
    )
    return shapes, origin_of(name).weights(shapes)


def trained(model, part=""):
    """With the adapters whose names hold `part` moved away from zero."""
    rng = np.random.default_rng(0)

    def move(name, weight):
        values = 0.2 * rng.normal(size=weight.shape).astype(np.float32)
        moved = name.endswith("_lora.b") and part in name
        return jax.device_put(values if moved else np.asarray(weight[...]), weight[...].sharding)

    adapters, frozen = lora.split(model)
    return lora.join(map_weights(move, adapters), frozen)


def test_new_adapters_change_nothing_and_leave_the_paths_alone():
    model = fresh()[1]
    assert error(model.logits(TOKENS), golden("moe")["logits"]) < 1e-4
    assert named_weights(lora.split(model)[1]).keys() == named_weights(load("moe").unrolled()).keys()


@pytest.mark.parametrize("target", PARTS)
@pytest.mark.slow
@pytest.mark.ci
def test_each_target_alone_changes_the_logits_alike_merged_and_as_an_adapter(tmp_path, target):
    model = trained(fresh()[1], PARTS[target])
    logits = model.logits(TOKENS)
    assert error(logits, golden("moe")["logits"]) > 1e-2
    origin_of("moe").export(model, tmp_path / "export")
    origin_of("moe").export_adapter(model, tmp_path / "adapter")
    assert error(maxqwen.load_model(tmp_path / "export").logits(TOKENS), logits) < 1e-4
    saved = find_model(ModelConfig(path=str(tmp_path / "adapter")))
    again, _ = saved.weights(sampler_shapes(model.architecture, Execution(lora=saved.lora), mesh_of()))
    np.testing.assert_array_equal(again.logits(TOKENS), logits)
    only = Model(model.architecture, Execution(lora=LORA.model_copy(update={"targets": (target,)})))
    assert set(named_weights(lora.split(only)[0])) == {
        n for n in named_weights(lora.split(model)[0]) if PARTS[target] in n
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "only plain LoRA .* use_dora=true"),
        ({"init_lora_weights": "pissa_niter_4"}, 'init_lora_weights="pissa_niter_4"'),
        ({"layer_replication": [[0, 2], [1, 4]]}, "layer_replication="),
        ({"use_rslora": "false", "peft_type": "IA3"}, 'peft_type="IA3", use_rslora="false"'),
        ({"init_lora_weights": "lora_ga"}, 'init_lora_weights="lora_ga"'),
        ({"modules_to_save": ["lm_head"], "bias": "all"}, 'bias="all", modules_to_save='),
        ({"trainable_token_indices": [1]}, "trainable_token_indices="),
        ({"rank_pattern": {"(": 2}}, "rank_pattern .* must map"),
        ({"alpha_pattern": {"q_proj": "2"}}, "alpha_pattern .* must map"),
        ({"rank_pattern": {"q_proj": 2}}, "q_proj.* not floats of shape"),
        ({"r": 4}, "not floats of shape"),
        ({"r": "x"}, "numbers above 0"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(tmp_path, change, message):
    model = fresh()[1]
    origin_of("moe").export_adapter(model, tmp_path / "a")
    settings = tmp_path / "a/adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | change))
    with pytest.raises(UserError, match=message):
        saved = find_model(ModelConfig(path=str(tmp_path / "a")))
        saved.weights(sampler_shapes(model.architecture, Execution(lora=saved.lora), mesh_of()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "sampler"),
    [({"fsdp": 2, "expert": 2, "tensor": 2}, None), ({}, {"first_device": 1})],
    ids=["shared", "apart"],
)
def test_engine_and_trainer_agree_and_only_adapters_train_or_move(trainer, sampler):
    mesh = mesh_of(**trainer)
    shapes, first = fresh("moe", mesh)
    sampler_mesh, model = mesh_of(**sampler) if sampler else mesh, trained(first)
    engine = NativeEngine(shapes.architecture, shapes.execution, sampler_mesh, Capacity(4, 16, 12, 16), (), str)
    route = with_frozen_weights(route_to(engine, staging_mesh(mesh, sampler_mesh)), model)
    config = config_with(rl={"max_logprob_gap": 1e-4}, optimizer={"learning_rate": 0.02})
    policy = Policy(shapes, mesh, config, packed(4))
    policy.reference = lora.split(model)[1]
    policy.learner.start(model)
    before, heads = jax.device_get(named_weights(model)), []
    for version in range(2):
        reload(route, policy.learner.model, version)
        heads.append(engine._weights.head)
        request = Request(0, TOKENS[0, :9].tolist(), 4, Sampling(12, 0.8), (version,))
        samples = [sample_of(request.prompt, completion, None) for completion in generate(engine, [request])[0]]
        for number, sample in enumerate(samples):
            sample.signals["advantages"] = sample.loss_weights * (number == 0)
        assert policy.update([samples], 4, version)["policy/kl"] > 1e-3
    assert heads[0] is heads[1] and (heads[0] is first.head) == (sampler is None)
    changed = {n for n, now in named_weights(policy.learner.model).items() if not np.array_equal(now, before[n])}
    assert changed == set(filter(lora.is_adapter, before)) == set(policy.learner.state()["weights"])


@pytest.mark.slow
@pytest.mark.parametrize("unroll_layers", [False, True])
def test_adapters_gradients_follow_from_the_merged_weights_by_the_chain_rule(tmp_path, unroll_layers):
    shapes, first = fresh(unroll_layers=unroll_layers)
    model, config = trained(first), config_with(rl={"kl_beta": 0})
    origin_of("moe").export(model, tmp_path / "merged")

    def gradient(shapes, model):
        policy = Policy(shapes, mesh_of(), config, packed(8))
        policy.learner.start(model)
        total = policy.learner.accumulate(policy.batches(GROUPS)).total
        return jax.device_get(named_weights(with_weights(lora.split(shapes)[0], total).unrolled()))

    whole = load("merged", root=tmp_path)
    ours, of_merged = gradient(shapes, model), gradient(placed_for_training(whole, mesh_of()), whole)
    weights = jax.device_get(named_weights(model))
    for name in {name[: -len("_lora.a")] for name in ours}:
        a, b, full = weights[f"{name}_lora.a"], weights[f"{name}_lora.b"], 5 / 3 * of_merged[name]
        want = (full @ b.mT, a.mT @ full) if full.ndim == 3 else (b.T @ full, full @ a.T)
        assert error(ours[f"{name}_lora.a"], want[0]) < 1e-4, name
        assert error(ours[f"{name}_lora.b"], want[1]) < 1e-4, name


def test_the_35b_keeps_one_copy_of_its_frozen_weights(test_data):
    config = read_config(Config, "qwen35_35b_gsm8k_lora")
    model = model_of(config, read_architecture(test_data / "configs/Qwen3.5-35B-A3B/config.json"), "gpu")
    needs = memory.total_bytes(model, rl_workload(config))
    assert memory.parameter_count(model) == 34_660_610_688 and needs["reference"] == 0
    assert needs["frozen"] == pytest.approx(2 * 34_660_610_688, rel=0.01) and needs.total() < 90 * 2**30


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["rollout.mesh.tensor=2"], "leave rollout.mesh out"),
        (["rollout.engine=remote", "rollout.servers=http://127.0.0.1"], "needs rollout.engine=native"),
    ],
)
def test_settings_that_lora_cannot_honour_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        read_config(Config, "quickstart", ["lora.rank=2", *settings])


def test_targets_that_the_model_lacks_are_refused():
    config = read_config(Config, "quickstart", ["lora.rank=2", "lora.targets=[gdn, experts]"])
    with pytest.raises(UserError, match="this model has no such layers"):
        model_of(config, origin_of("llama").architecture, "cpu")
