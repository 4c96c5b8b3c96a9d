"""Steps that overlap in an engine with slots, uneven lengths and weights that load midway. There is no trainer."""

import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from maxqwen import StepResult
from maxqwen.data.columns import Problem
from maxqwen.engine import Sampling
from maxqwen.errors import Cancelled, RunError
from maxqwen.rl.outages import EpisodesFailed
from tests.rl.scripted import (
    SNAPSHOTS,
    ScriptedEngine,
    SlotEngine,
    config_with,
    publish,
    rollouts_for,
    tokenizer_of,
)
from tests.rl.test_rollouts import until
from tests.workloads import rl_workload

STEPS, PROMPTS, SIZE, SLOTS = 12, 4, 2, 8
STOP = tokenizer_of().stop_ids[0]


def uneven(request, index):
    """Log-normal lengths that follow from the prompt, so that any schedule meets the same."""
    length = np.random.default_rng([*request.prompt, index]).lognormal(3, 0.8)
    return [7] * min(int(length), 150) + [STOP]


def settings(staleness, *more):
    sizes = f"rl.prompts_per_step={PROMPTS}", f"rl.group_size={SIZE}", f"rollout.slots={SLOTS}"
    return config_with(*sizes, "rollout.max_new_tokens=400", f"rl.max_staleness={staleness}", *more)


def train(staleness, *more, reply=uneven, code=None, first=1, position=0, after=None):
    """Takes a run's steps as the trainer does, and holds every step to the staleness bound and to its parity check."""
    SNAPSHOTS.clear()
    config = settings(staleness, *more)
    run = SimpleNamespace(engine=SlotEngine(reply, rl_workload(config).slots), steps=[])
    rollouts = rollouts_for(run.engine, config, code)
    with rollouts.running(range(first, STEPS + 1), position):
        publish(rollouts, first - 1)
        for step in range(first, STEPS + 1):
            rollout = rollouts.next()
            for check in rollout.due_checks:
                # NaN would be a token of mixed caches.
                logprobs = np.concatenate([s.signals["sampler_logprobs"][s.scored] for g in check.samples for s in g])
                assert set(logprobs) == {-check.snapshot.version} == {-check.version}
                check.metrics, check.snapshot = {"tokens": len(logprobs)}, None
            assert not staleness or rollout.check.metrics["tokens"]
            assert all(step - 1 - staleness <= episode.version < step for episode in episodes(rollout))
            publish(rollouts, step)
            assert len(SNAPSHOTS) <= rl_workload(config).snapshots
            run.steps.append(rollout)
            if after:
                after(rollouts, run, step)
    return run


def episodes(rollout):
    return [episode for group in rollout.groups for episode in group]


def trained_on(run):
    return [[(episode.origin, episode.lengths) for episode in episodes(rollout)] for rollout in run.steps]


def is_probe(request):
    return request.sampling.max_new_tokens < 400


@pytest.fixture(scope="module")
def in_turns():
    return train(0)


def test_slots_stay_full_across_the_steps_tails(in_turns):
    engine = train(STEPS).engine
    last_wait = max(at for at, queued in enumerate(engine.queued) if queued)
    assert set(engine.occupancy[:last_wait]) == {SLOTS} and last_wait > 0.6 * len(engine.occupancy)
    assert np.mean(in_turns.engine.occupancy) < 0.5 * SLOTS
    assert max(engine.queued) <= SLOTS // 2 + 2 * SIZE


@pytest.mark.parametrize("staleness", [1, 3, 8])
def test_each_step_trains_on_its_own_problems_however_long_and_tokens_keep_their_versions(in_turns, staleness):
    run = train(staleness)
    assert trained_on(run) == trained_on(in_turns)
    assert sum(not is_probe(request) for request in run.engine.requests) == STEPS * PROMPTS
    assert any(running for _, running in run.engine.loads)
    mixed = 0
    for step, rollout in enumerate(run.steps, 1):
        versions = [e.samples[0].signals["versions"][-e.lengths[0] :] for e in episodes(rollout)]
        assert all((np.diff(each) >= 0).all() for each in versions)
        mixed += sum(each[0] < each[-1] for each in versions)
        lags = step - 1 - np.concatenate(versions)
        assert rollout.metrics["rollout/staleness"] == pytest.approx(lags.mean())
        assert rollout.metrics["rollout/max_staleness"] == lags.max() <= staleness
    assert mixed


def test_a_step_is_checked_on_its_own_short_episodes_while_a_long_one_outlasts_the_snapshots():
    def reply(request, index):  # Step s has one episode of 100 + 25 s tokens, and all steps start at once.
        position = request.seed[2]
        is_long = index == 0 and position % PROMPTS == 0
        return [7] * (100 + 25 * (position // PROMPTS) if is_long else 20) + [STOP]

    def wait_for_load(rollouts, run, step):
        until(lambda: run.engine.version == step or not run.engine.running)

    run = train(STEPS, f"rollout.slots={STEPS * PROMPTS * SIZE}", reply=reply, after=wait_for_load)
    assert not any(map(is_probe, run.engine.requests))
    last = run.steps[-1]
    assert episodes(last)[0].samples[0].signals["versions"].max() > 3 and last.check.version == 0
    assert last.check.metrics["tokens"] == 21 * (PROMPTS * SIZE - 1)


def test_a_step_with_no_token_to_check_gets_a_probe():
    def reply(request, index):  # All of step s ends after 20 + 30 s tokens, and all steps start at once.
        return [7] * (5 if is_probe(request) else 20 + 30 * (request.seed[2] // PROMPTS)) + [STOP]

    def wait_for_load(rollouts, run, step):
        until(lambda: run.engine.version == step or not run.engine.running)

    run = train(STEPS, f"rollout.slots={STEPS * PROMPTS * SIZE}", reply=reply, after=wait_for_load)
    first = episodes(run.steps[-1])[0]
    probe = run.engine.requests[-1]
    assert is_probe(probe) and list(probe.prompt) == first.samples[0].tokens[: -first.lengths[0]].tolist()
    assert {len(episodes(rollout)) for rollout in run.steps} == {PROMPTS * SIZE}


def test_resampling_takes_the_same_problems_as_without_overlap_also_after_a_resume():
    def parity_of_length(reply, task):
        return len(reply) % 2

    def dapo(staleness, **more):
        return train(staleness, "rl.objective=dapo", code=parity_of_length, **more)

    def reply(request, index):
        return tokenizer_of().encode("a") * len(uneven(request, index)) + [STOP]

    plain, overlapped = dapo(0, reply=reply), dapo(3, reply=reply)
    positions = [rollout.next_prompt for rollout in plain.steps]
    assert positions[-1] > 1.5 * STEPS * PROMPTS and [each.next_prompt for each in overlapped.steps] == positions
    assert trained_on(overlapped) == trained_on(plain)
    assert len({request.seed for request in overlapped.engine.requests if not is_probe(request)}) == positions[-1]
    assert np.mean(overlapped.engine.occupancy) > 1.5 * np.mean(plain.engine.occupancy)
    assert trained_on(dapo(3, reply=reply, first=6, position=positions[4])) == trained_on(plain)[5:]


@pytest.fixture
def tool():
    """An environment of three turns, which counts how many of it are open."""

    class Tool:
        opened, most, turns = set(), 0, 0

        def reset(self, task):
            self.opened.add(self)
            Tool.most = max(Tool.most, len(self.opened))
            return [{"role": "user", "content": task["question"]}]

        def step(self, reply):
            self.turns += 1
            return StepResult([{"role": "tool", "content": "3"}], done=self.turns == 3)

        def close(self):
            self.opened.remove(self)

    return Tool


def test_later_turns_may_resume_from_their_own_first_version_and_few_environments_are_open(tool):
    run = train(4, "environment.max_turns=3", code=tool)
    assert SLOTS < tool.most <= 2 * SLOTS + SIZE and not tool.opened
    firsts = [request for request in run.engine.requests if request.samples == SIZE and not is_probe(request)]
    assert {(request.resumable, request.oldest_version) for request in firsts} == {(True, None)}
    for episode in (episode for rollout in run.steps for episode in episodes(rollout)):
        [sample] = episode.samples
        prompt = sample.tokens[: -episode.lengths[-1]].tolist()
        last = [(each.resumable, each.oldest_version) for each in run.engine.requests if list(each.prompt) == prompt]
        assert (False, sample.signals["versions"][sample.scored][0]) in last
    assert any(rollout.metrics["rollout/staleness"] % 1 for rollout in run.steps)


@pytest.mark.parametrize("staleness", [0, 3])
def test_an_evaluation_has_the_engine_to_itself_with_the_newest_weights_and_is_in_no_steps_metrics(in_turns, staleness):
    problems = [Problem("How many?", "1", "test:1")] * 3

    def evaluate(rollouts, run, step):
        def job():
            assert not run.engine.running and not run.engine.queue
            return rollouts.play(problems, 2, Sampling(401), (0,))

        groups = rollouts.with_newest(job)
        assert {int(v) for group in groups for e in group for v in e.samples[0].signals["versions"]} == {-1, step}
        assert staleness or run.engine.version is None

    run = train(staleness, after=evaluate)
    assert trained_on(run) == trained_on(in_turns)
    training = [request for request in run.engine.requests if request.sampling.max_new_tokens <= 400]
    logged = sum(rollout.metrics["rollout/prefill_tokens"] for rollout in run.steps)
    assert logged == sum(len(request.prompt) * request.samples for request in training)


def test_in_turns_the_engine_is_empty_during_the_update_and_one_without_caches_loads_each_version_once():
    for engine, expected in ((SlotEngine(uneven, SLOTS), [0, 0, 1, 1]), (ScriptedEngine(uneven), [0, 1])):
        loads, checked, load, checksums = [], [], engine.load, engine.checksums
        engine.load = lambda weights, version, to=loads, load=load: to.append(version) or load(weights, version)
        engine.checksums = lambda to=checked, of=engine, checksums=checksums: to.append(of.version) or checksums()
        rollouts = rollouts_for(engine, settings(0))
        with rollouts.running(range(1, 3), 0):
            for version in range(2):
                publish(rollouts, version)
                rollouts.with_newest(lambda: None)
                rollouts.next()
                assert engine.version is None
        assert loads == checked == expected


def test_what_happens_to_servers_around_an_evaluation_is_logged_with_the_next_step():
    engine = ScriptedEngine(uneven)
    readings = iter([(2, 2), (1, 3), (0, 1)])  # before the evaluation, during it, and in the step
    engine.metrics = lambda: dict(zip(("sync/full_transfers", "rollout/servers"), next(readings), strict=True))
    rollouts = rollouts_for(engine, settings(0))
    with rollouts.running(range(1, 2), 0):
        publish(rollouts, 0)
        rollouts.with_newest(lambda: None)
        metrics = rollouts.next().metrics
    assert (metrics["sync/full_transfers"], metrics["rollout/servers"]) == (3, 1)


def test_weights_that_do_not_arrive_midway_stop_the_run():
    def lose_loads(rollouts, run, step):
        run.engine.load = lambda weights, version: None

    with pytest.raises(RunError, match="differ on the sampler's devices"):
        train(3, after=lose_loads)


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize("cause", [Cancelled, RunError, EpisodesFailed])
def test_a_run_that_stops_closes_every_environment(tool, staleness, cause):
    cancelled, busy = threading.Event(), set()

    class Slow(tool):
        def step(self, reply):
            if cause is EpisodesFailed:
                raise KeyError
            busy.add(self)
            time.sleep(0.05)
            busy.remove(self)
            return super().step(reply)

        def close(self):
            assert self not in busy
            super().close()

    def step():
        if busy and engine.running:
            cancelled.set()
            if cause is RunError:
                raise RunError("the device is gone")
        return SlotEngine.step(engine)

    engine = SlotEngine(uneven, SLOTS)
    engine.step = step
    rollouts = rollouts_for(engine, settings(staleness, "environment.workers=2"), Slow, cancelled)
    with pytest.raises(cause) as stop, rollouts.running(range(1, STEPS), 0):
        publish(rollouts, 0)
        rollouts.next()
    assert stop.type is cause and tool.most >= SLOTS and not tool.opened
    assert "rollouts" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    ("staleness", "turns", "backend", "waits"),
    [(0, 1, "gpu", True), (0, 2, "cpu", True), (0, 2, "gpu", False), (1, 1, "cpu", False)],
)
def test_a_group_waits_for_the_others_resets_only_where_a_run_can_repeat_bit_for_bit(
    tool, monkeypatch, staleness, turns, backend, waits
):
    monkeypatch.setattr("jax.default_backend", lambda: backend)
    engine, lock, resets, overtaken = SlotEngine(uneven, SLOTS), threading.Lock(), [], []

    class OneSlowReset(tool):
        def reset(self, task):
            with lock:
                resets.append(self)
                is_slow = len(resets) == PROMPTS * SIZE + 1
            if is_slow:  # The first of the second step.
                deadline = time.monotonic() + (0.2 if waits else 20)
                while not (others := [r for r in engine.requests if r.samples == SIZE][PROMPTS:]):
                    if time.monotonic() > deadline:
                        break
                    time.sleep(0.002)
                overtaken.append(bool(others))
            return super().reset(task)

    rollouts = rollouts_for(engine, settings(staleness, f"environment.max_turns={turns}"), OneSlowReset)
    with rollouts.running(range(1, 3), 0):
        for version in range(2):
            publish(rollouts, version)
            rollouts.next()
    assert overtaken == [not waits]
    firsts = [request.seed[2:] for request in engine.requests if request.samples == SIZE]
    assert not waits or firsts[PROMPTS:] == [(2, number) for number in range(PROMPTS)]
