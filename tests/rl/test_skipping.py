"""Samples with no advantage are left out of the passes. A user's loss gets them all, and so is the oracle."""

from functools import partial

import jax
import numpy as np
import optax
import pytest

import maxqwen
from maxqwen.config.schema import RLConfig
from maxqwen.data.batch import Sample
from maxqwen.layers.weight import named_weights
from maxqwen.rl.advantages import with_advantage
from maxqwen.rl.objectives import objective_loss
from tests.faults.support import STORED
from tests.models import error
from tests.rl.test_update import config_with
from tests.runs import checksum
from tests.workloads import rl_workload


def sample(advantage, weight=1):
    return Sample(np.zeros(2, int), np.array([0.0, weight]), {"advantages": np.array([0.0, advantage])})


def test_only_samples_with_a_weighted_advantage_stay_and_never_none():
    uniform, mixed = [sample(0), sample(0)], [sample(-1), sample(0), sample(1, weight=0), sample(1e-30)]

    def ids(groups):
        return [list(map(id, group)) for group in groups]

    assert ids(with_advantage([uniform, mixed])) == ids([[mixed[0], mixed[3]]])
    assert ids(with_advantage([uniform, mixed[1:3]])) == ids([uniform])


def test_any_other_source_of_gradient_keeps_every_sample():
    plain = config_with(rl={"kl_beta": 0})
    assert rl_workload(plain).learns_only_from_advantages
    assert not rl_workload(plain, loss=lambda tokens: -tokens.entropy).learns_only_from_advantages
    assert not rl_workload(config_with()).learns_only_from_advantages
    assert not rl_workload(config_with(rl={"kl_beta": 0}, rollout={"draft_tokens": 1})).learns_only_from_advantages


@pytest.mark.slow
@pytest.mark.parametrize(("objective", "share_prompts"), [("grpo", False), ("cispo", True)])
def test_the_update_is_the_same(tmp_path, objective, share_prompts):
    rows = [{"question": f"Ada has {n} pens.", "varies": n % 2} for n in range(4)]
    rl = {"objective": objective, "prompts_per_step": 4, "group_size": 4, "updates_per_step": 2}
    config = {"model": {"path": str(STORED / "inputs/model")}, "rl": rl, "steps": 1, "rollout": {"max_new_tokens": 8}}
    config |= {"data": {"max_prompt_tokens": 40, "instruction": ""}, "environment": {"max_turns": 1}}
    config |= {"trainer": {"share_prompts": share_prompts}, "mesh": {"data": -1, "fsdp": 1}}

    def step(name, **options):
        options |= {"environment": lambda reply, task: task["varies"] * checksum(reply, task), "train": rows}
        with maxqwen.RLTrainer(config, {"output_dir": tmp_path / name}, optimizer=optax.sgd(0.1), **options) as trainer:
            before = jax.device_get(named_weights(trainer.model))
            metrics = trainer.step()
            return metrics, jax.tree.map(np.subtract, jax.device_get(named_weights(trainer.model)), before)

    skipping, change = step("skipping")
    whole, expected = step("whole", loss=partial(objective_loss, RLConfig(**rl)))
    assert skipping["reward/uniform_groups"] == 0.5 and skipping["trainer/tokens"] < 0.6 * whole["trainer/tokens"]
    assert skipping["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-5)
    assert error(*(np.concatenate([x.ravel() for x in each.values()]) for each in (change, expected))) < 1e-4
