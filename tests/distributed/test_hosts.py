"""The main job as several real processes on 127.0.0.1, against the same job in one."""

import functools
import signal
from dataclasses import dataclass

import numpy as np
import pytest
from safetensors.numpy import load_file

from maxqwen.data.batch import Sample
from maxqwen.distributed.hosts.codec import decode, encode
from maxqwen.errors import RESTART_CODE
from tests.runs import CHECKSUM, command, read_metrics, run, two_layers
from tests.several_hosts import as_hosts, errors_of, finish

JOB = ["quickstart", "rl.prompts_per_step=3", "eval.limit=5", "eval.every=2", "checkpoint.every=2", "rl.kl_beta=0"]
JOB += ["trainer.rows_per_device=2", "rollout.max_new_tokens=12", *CHECKSUM]
SHARED = ["mesh.expert=2"]
APART = ["rollout.device_fraction=0.5", "rollout.mesh.tensor=2"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return two_layers(tmp_path_factory.mktemp("model"))


@pytest.fixture
def started(model):
    return functools.partial(start, model)


def start(model, folder, *overrides, processes=2, devices=2):
    settings = f"model.path={model}", f"output_dir={folder}", *overrides
    return as_hosts([command(*JOB, *settings, devices=devices) for _ in range(processes)])


def wait_for_step(hosts, step):
    assert any(line.startswith(f"step {step}/") for line in hosts[0].stdout), errors_of(hosts[0])


@pytest.fixture(scope="module")
def alone(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("alone")
    run(*JOB, f"model.path={model}", f"output_dir={folder}", "steps=4")
    return folder


def assert_same_metrics(folder, alone, steps):
    rows, expected = read_metrics(folder), read_metrics(alone)[: steps + 1]
    assert [row["step"] for row in rows] == list(range(steps + 1))
    for row, want in zip(rows, expected, strict=True):
        exact = [name for name in want if name.startswith(("reward/", "rollout/", "eval/", "trainer/tokens"))]
        exact = [name for name in exact if name != "rollout/prefill_tokens"]
        assert {name: row[name] for name in exact} == {name: want[name] for name in exact}
        if row["step"]:
            # Three groups on four shards: each is split in two, and each part reads its prompt.
            assert want["rollout/prefill_tokens"] <= row["rollout/prefill_tokens"] <= 2 * want["rollout/prefill_tokens"]
            assert row["grad_norm"] == pytest.approx(want["grad_norm"], rel=1e-3) and row["policy/logprob_gap"] < 1e-5


def assert_same_export(folder, alone, model):
    got, want, first = (load_file(at / "model.safetensors") for at in (folder / "export", alone / "export", model))

    def share_changed(one, other):
        changed = (one[name].astype("bfloat16") != other[name].astype("bfloat16") for name in first)
        return np.mean(np.concatenate([each.ravel() for each in changed]))

    # The order of sums differs, which now and then tips a weight's rounding to bf16.
    assert got.keys() == want.keys() and share_changed(got, want) < 0.01 * share_changed(want, first)


@pytest.mark.slow
def test_two_hosts_equal_one_and_resume_with_the_sampler_on_a_host_of_its_own(started, alone, model, tmp_path):
    with started(tmp_path, *SHARED, "steps=2") as hosts:
        (leader, said), (follower, _) = finish(hosts)
    assert "Trainer on 4 × cpu (fsdp 2, expert 2)" in said and "step 2/2" in leader and "step" not in follower
    assert_same_metrics(tmp_path, alone, 2)
    with started(tmp_path, *APART, "steps=4") as hosts:
        (_, said), _ = finish(hosts)
    assert "Resuming" in said and "sampler on its own 2 × cpu (tensor 2)" in said
    assert_same_metrics(tmp_path, alone, 4)
    assert_same_export(tmp_path, alone, model)
    assert (tmp_path / "samples.jsonl").read_text() == (alone / "samples.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_the_survivor_exits_with_a_message(started, tmp_path, victim):
    with started(tmp_path, *SHARED, "steps=9999") as hosts:
        wait_for_step(hosts, 1)
        hosts[victim].kill()
        [(_, errors)] = finish([hosts[1 - victim]], RESTART_CODE, seconds=30)
    assert f"error: host {victim} was lost" in errors and "Traceback" not in errors


@pytest.mark.slow
def test_sampling_overlaps_across_hosts_and_a_signal_to_one_saves_all(started, tmp_path):
    with started(tmp_path, *APART, "steps=9999", "rl.max_staleness=2") as hosts:
        wait_for_step(hosts, 4)
        hosts[1].send_signal(signal.SIGTERM)
        assert all("is saved" in errors for _, errors in finish(hosts, 1))
    rows = read_metrics(tmp_path)[1:]
    assert (tmp_path / f"checkpoints/{rows[-1]['step']}").is_dir()
    assert 0 < max(row["rollout/staleness"] for row in rows) <= 2 and all(r["policy/logprob_gap"] < 1e-5 for r in rows)


@pytest.mark.slow
def test_trainer_and_sampler_may_have_unequal_numbers_of_hosts(started, alone, model, tmp_path):
    for fraction, steps in ((0.667, 1), (0.333, 4)):
        with started(
            tmp_path, f"rollout.device_fraction={fraction}", f"steps={steps}", processes=3, devices=1
        ) as hosts:
            finish(hosts)
    assert_same_export(tmp_path, alone, model)


@pytest.mark.slow
def test_a_mistake_that_only_one_host_sees_stops_all_with_its_code(started, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("someone else's")
    with started(tmp_path, *APART) as hosts:
        _, (_, errors) = finish(hosts, 2)
    assert "error: host 0 stopped: " in errors and "was not written by a run" in errors


@dataclass
class Foreign:
    value: int


def test_hosts_exchange_arrays_and_our_dataclasses_and_nothing_else():
    sample = Sample(np.arange(2), np.ones(2), {"versions": np.arange(2)}, experts=np.ones((2, 0, 3), np.int16))
    [copy, text] = decode(encode([sample, {1: "half \ud83d", 2: -(10**30)}]))
    assert repr(copy) == repr(sample) and text == {1: "half \ud83d", 2: -(10**30)}
    with pytest.raises(ValueError, match="hosts do not exchange"):
        decode(encode(Foreign(1)))
