"""The sampler's side of the loop, with a scripted engine and no trainer."""

import threading
import time

import pytest

from maxqwen.errors import RunError, UserError
from tests.rl.scripted import ScriptedEngine, config_with, first_steps, publish, rollouts_for
from tests.workloads import rl_workload

STEPS = 12
RUN = range(1, STEPS + 1), 0


def build(staleness, reply=lambda *_: "<|im_end|>"):
    engine = ScriptedEngine(reply)
    config = config_with("rl.prompts_per_step=2", "rl.group_size=2", f"rl.max_staleness={staleness}")
    return rollouts_for(engine, config), engine


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize("staleness", [0, 1, 4])
def test_a_fast_sampler_runs_ahead_to_the_limit_and_no_further(staleness):
    rollouts, engine = build(staleness)
    origins = []
    with rollouts.running(*RUN):
        for step in range(1, STEPS + 1):
            publish(rollouts, step - 1)
            rollout, ahead = rollouts.next(), min(staleness, STEPS - step)
            until(lambda drawn=2 * (step + ahead): len(engine.requests) == drawn and not engine.waiting)
            time.sleep(0.02)
            assert len(engine.requests) == 2 * (step + ahead) and len(rollouts.in_flight(rollout)) == 2 * ahead
            version = max(0, step - 1 - staleness)
            assert (
                rollout.metrics["rollout/staleness"] == rollout.metrics["rollout/max_staleness"] == step - 1 - version
            )
            assert rollout.check.snapshot.version == version if staleness else rollout.check is None
            assert set(rollout.groups[0][0].samples[0].signals["versions"]) == {-1, version}
            origins += [group[0].origin for group in rollout.groups]
    alone, _ = first_steps(lambda *_: "<|im_end|>", "rl.prompts_per_step=2", steps=STEPS)
    assert origins == [group[0].origin for rollout in alone for group in rollout.groups]


def test_a_slow_sampler_works_while_the_trainer_does_and_takes_the_newest_weights():
    permits = threading.Semaphore(0)
    rollouts, engine = build(8, lambda *_: permits.acquire(timeout=20) and "<|im_end|>")
    with rollouts.running(*RUN):
        publish(rollouts, 0)
        permits.release(4)
        assert rollouts.next().check.version == 0
        until(lambda: len(engine.requests) == 4)
        publish(rollouts, 1)
        publish(rollouts, 2)
        permits.release(99)
        assert [rollouts.next().check.version for _ in range(2)] == [0, 2]
        publish(rollouts, 3)
        assert rollouts.with_newest(lambda: engine.version) == 3


@pytest.mark.parametrize("staleness", [0, 2])
def test_an_engine_that_keeps_old_weights_stops_the_run(staleness):
    rollouts, engine = build(staleness)
    engine.unload = engine.load = lambda *_: None
    engine.checksums = list  # As a server does, which has only its answers to show.
    with pytest.raises(RunError, match="weights of step 3, not 0: a sync was skipped"), rollouts.running(*RUN):
        publish(rollouts, 0)
        rollouts.next()
    assert "rollouts" not in [thread.name for thread in threading.enumerate()]


def test_leaving_does_not_wait_for_the_step_in_flight():
    rollouts, engine = build(1)
    engine.step = lambda: time.sleep(0.01) or []
    with rollouts.running(*RUN):
        publish(rollouts, 0)
        until(lambda: engine.requests)
        rollouts.pop_idle_share()
        time.sleep(0.02)
        assert rollouts.pop_idle_share() == 0
    assert "rollouts" not in [thread.name for thread in threading.enumerate()]


def test_overlap_on_a_shared_mesh_is_refused():
    rl_workload(config_with("rl.max_staleness=1")).check(devices=1)
    rl_workload(config_with("rl.max_staleness=1", "rollout.device_fraction=0.5")).check(devices=8)
    with pytest.raises(UserError, match=r"Set rollout\.device_fraction"):
        rl_workload(config_with("rl.max_staleness=1")).check(devices=8)


@pytest.mark.parametrize("staleness", [0, 2])
def test_nothing_is_sampled_from_weights_that_the_engine_did_not_take(staleness):
    rollouts, engine = build(staleness)
    engine.load = lambda weights, version: None
    with pytest.raises(RunError, match="differ on the sampler's devices"), rollouts.running(*RUN):
        publish(rollouts, 0)
        rollouts.next()
    assert not engine.requests
