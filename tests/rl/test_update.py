import dataclasses
import functools

import jax
import numpy as np
import pytest

from maxqwen.config.schema import Config
from maxqwen.data.batch import pack
from maxqwen.data.sharing import SharedPacking
from maxqwen.distributed.mesh import batch_shards
from maxqwen.engine.sync import snapshot
from maxqwen.errors import RunError
from maxqwen.layers import lora
from maxqwen.layers.weight import with_weights
from maxqwen.rl.episodes import Check
from maxqwen.rl.objectives import second_moment_mask
from maxqwen.train.optimizer import make_optimizer
from maxqwen.train.scorer import Scorer
from tests.models import assert_weights_close, error, load, mesh_of, random_groups, shapes_of
from tests.workloads import rl_workload

GROUPS = random_groups(prompt_lengths=[1, 2, 64, 65, 30], completion_lengths=[1, 2, 40])


def config_with(**sections):
    defaults = {"rl": {"kl_beta": 0.5, "max_logprob_gap": 100}, "rollout": {"temperature": 0.8}}
    merged = {name: defaults.get(name, {}) | sections.get(name, {}) for name in {*defaults, *sections}}
    return Config(output_dir="unused", model={"path": "unused"}, **merged)


def packed(rows):
    return lambda groups: pack([sample for group in groups for sample in group], rows, 128)


def shared(shards, rows=2):
    return lambda groups: SharedPacking(shards, rows, 128, 15).pack([sample for group in groups for sample in group])


class Policy:
    """The trainer's side of an RL step, on samples that a test gives it."""

    def __init__(self, shapes, mesh, config, packer, loss=None):
        workload, self.packer, self.reference = rl_workload(config, loss), packer, None
        optimizer = make_optimizer(config.optimizer, lora.split(shapes)[0], config.steps)
        self.scorer = Scorer(mesh, *workload.scoring)
        self.learner = workload.learner(shapes, mesh, optimizer)
        self.learner.prepare(self.scorer, packer, max_new_tokens=config.rollout.max_new_tokens)

    def batches(self, groups):
        self.learner.reference = self.reference
        return self.learner.on_devices(self.packer(groups))

    def update(self, groups, count, version):
        return self.learner.update_policy(self.batches(groups), count, version)

    def compare(self, weights, groups, version):
        return self.learner.check_parity(Check(version, weights, groups))


def policy_for(name, mesh, packer, config=None, **execution):
    policy = Policy(shapes_of(name, mesh, **execution), mesh, config or config_with(), packer)
    policy.learner.start(load(name, mesh, **execution))
    policy.reference = jax.tree.map(lambda weight: 0.9 * weight, load(name, mesh, **execution))
    return policy


def gradient(policy, groups=GROUPS):
    result = policy.learner.accumulate(policy.batches(groups))
    return result.sums["loss"], with_weights(policy.learner.model, result.total)


@functools.cache
def on_one_device(name):
    return gradient(policy_for(name, mesh_of(), packed(8)))


def assert_same(got, want):
    assert error(got[0], want[0]) < 1e-5
    assert_weights_close(got[1], want[1])


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("moe", {"fsdp": 2, "expert": 2, "tensor": 2}),
        pytest.param(
            "moe", {"data": 2, "tensor": 4}, marks=pytest.mark.slow
        ),  # over two KV heads and two GDN key heads
        pytest.param("moe", {"expert": 8}, marks=pytest.mark.slow),
        pytest.param("moe", {"fsdp": 8}, marks=pytest.mark.slow),
        pytest.param("moe", {"data": 2, "fsdp": 2, "expert": 2}, marks=pytest.mark.slow),
        pytest.param("moe", {"data": 2, "expert": 2, "context": 2}, marks=pytest.mark.slow),
        pytest.param("dense", {"data": 2, "fsdp": 2, "tensor": 2}, marks=pytest.mark.slow),
        ("llama", {"fsdp": 2, "tensor": 4}),
    ],
    ids=str,
)
def test_a_mesh_gives_the_one_device_loss_and_gradients(name, axes):
    assert_same(gradient(policy_for(name, mesh_of(**axes), packed(8))), on_one_device(name))


@pytest.mark.parametrize("axes", [{}, pytest.param({"expert": 2, "tensor": 4}, marks=pytest.mark.slow)], ids=str)
def test_shared_prompts_give_the_unshared_loss_and_gradients(axes):
    mesh = mesh_of(**axes)
    policy = policy_for("moe", mesh, shared(batch_shards(mesh)), remat="elementwise")
    assert_same(gradient(policy), on_one_device("moe"))


@pytest.mark.parametrize(
    ("axes", "shares"),
    [
        ({}, False),
        pytest.param({}, True, marks=pytest.mark.slow),
        pytest.param({"fsdp": 2, "expert": 2, "tensor": 2}, False, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_unrolled_layers_give_the_loop_s_loss_and_gradients(axes, shares):
    packer = shared(1) if shares else packed(8)
    policy = policy_for("moe", mesh_of(**axes), packer, remat="elementwise", unroll_layers=True)
    assert_same(gradient(policy), on_one_device("moe"))


@pytest.mark.parametrize("unroll", [False, True])
def test_the_setting_takes_the_loop_over_layers_away(unroll):
    model = rl_workload(config_with(trainer={"unroll_layers": unroll})).passes.applied_to(shapes_of("llama"))
    program = jax.jit(lambda model, batch: model.hidden_states(batch)[0]).lower(model, packed(8)(GROUPS)[0])
    assert ("stablehlo.while" in program.as_text()) != unroll


@pytest.mark.parametrize("parts", [2, 4, 15])
def test_accumulation_is_exact(parts):
    samples = [sample for group in GROUPS for sample in group]
    policy = policy_for(
        "llama", mesh_of(), lambda _: [b for n in range(parts) for b in pack(samples[n::parts], 8, 128)]
    )
    assert_same(gradient(policy), on_one_device("llama"))


def masked(groups):
    return [[dataclasses.replace(sample, loss_weights=0 * sample.loss_weights) for sample in group] for group in groups]


def test_masked_rows_change_nothing_and_a_wholly_masked_step_is_finite():
    def step(groups):
        return policy_for("llama", mesh_of(), packed(8)).update(groups, 15, version=0)

    alone, diluted, nothing = step(GROUPS), step(GROUPS + masked(GROUPS)), step(masked(GROUPS))
    for name in ("loss", "grad_norm", "policy/kl"):
        assert diluted[name] == pytest.approx(alone[name], rel=1e-5)
        assert nothing[name] == 0 != alone[name]
    assert alone["loss"] == pytest.approx(on_one_device("llama")[0] / 15)
    assert nothing["policy/logprob_gap"] == pytest.approx(alone["policy/logprob_gap"])


def test_clipping_acts_from_the_second_update():
    def clip_fraction(updates):
        config = config_with(rl={"updates_per_step": updates}, optimizer={"learning_rate": 0.02})
        return policy_for("llama", mesh_of(), packed(8), config).update(GROUPS, 15, version=0)["policy/clip_fraction"]

    assert clip_fraction(1) == 0 < clip_fraction(2)


def test_a_gap_stops_the_step_before_its_update():
    policy = policy_for("llama", mesh_of(), packed(8), config_with(rl={"max_logprob_gap": None}))
    with pytest.raises(RunError, match=r"policy/logprob_gap is .* above rl.max_logprob_gap=0.001"):
        policy.update(GROUPS, 15, version=0)
    np.testing.assert_array_equal(policy.learner.model.head, load("llama").head)


def test_stale_samples_are_checked_against_their_own_weights_and_set_the_ratio():
    config = config_with(rl={"max_staleness": 2, "max_logprob_gap": None, "objective": "m2po", "kl_beta": 0})
    policy = policy_for("llama", mesh_of(), packed(8), config)
    older, policy.reference = policy.reference, None

    def as_sampled_by(model, sample):
        logits = model.logits(np.pad(sample.tokens, (0, 128 - len(sample.tokens)))[None])[0] / 0.8
        logprobs = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(sample.tokens) - 1), sample.tokens[1:]]
        return dataclasses.replace(sample, signals=sample.signals | {"sampler_logprobs": np.append(0, logprobs)})

    groups = [[as_sampled_by(older, sample) for sample in group] for group in GROUPS]
    assert policy.compare(older, groups, 0)["policy/logprob_gap"] < 1e-5
    with pytest.raises(RunError, match="disagree on the weights of step 1"):
        policy.compare(snapshot(policy.learner.model), groups, 1)

    samples = [(sample, as_sampled_by(policy.learner.model, sample)) for group in groups for sample in group]
    moved, weights, advantages = np.concatenate(
        [
            [now.signals["sampler_logprobs"] - s.signals["sampler_logprobs"], s.loss_weights, s.signals["advantages"]]
            for s, now in samples
        ],
        axis=1,
    )
    kept = ~second_moment_mask(moved, advantages, 0.04)
    metrics = policy.update(groups, 15, version=1)
    assert metrics["policy/masked_fraction"] == pytest.approx((~kept).sum() / (weights > 0).sum()) != 0
    assert metrics["loss"] == pytest.approx(-(kept * weights * advantages * np.exp(moved)).sum() / 15, rel=1e-4)


@pytest.mark.parametrize(
    ("sections", "prompt_tokens", "shards", "shares"),
    [
        ({}, 1000, 1, True),
        ({}, 30, 1, False),
        ({}, 1000, 64, False),  # Each device has one sample.
        ({"environment": {"name": "any.py:Chat", "max_turns": 8}}, 30, 1, True),
        ({"trainer": {"share_prompts": True}}, 30, 1, True),
        ({"trainer": {"share_prompts": False}}, 1000, 1, False),
        ({"trainer": {"share_prompts": True}, "mesh": {"context": 2}}, 1000, 1, False),
        ({"trainer": {"share_prompts": True}, "rollout": {"max_new_tokens": 128, "draft_tokens": 1}}, 1000, 1, False),
    ],
    ids=str,
)
def test_prefixes_are_shared_where_that_is_possible_and_pays(sections, prompt_tokens, shards, shares):
    config = config_with(**{"data": {"max_prompt_tokens": 1024}, "rollout": {"max_new_tokens": 128}} | sections)
    [batch, *_] = rl_workload(config, prompt_tokens=prompt_tokens).packer(shards).pack(GROUPS)
    assert (batch.layout.paths is not None) == shares


def test_a_step_of_very_short_completions_takes_one_shared_pass():
    config = config_with(data={"max_prompt_tokens": 1024}, rollout={"max_new_tokens": 16}, rl={"prompts_per_step": 3})
    groups = random_groups([1000] * 3, [8] * config.rl.group_size)
    [batch] = rl_workload(config, prompt_tokens=1000).packer(1).pack(groups)
    assert batch.layout.live.sum() < 3300
