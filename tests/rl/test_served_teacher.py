"""A teacher behind `maxqwen serve`, which must teach as the same model does on the trainer's devices."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import maxqwen
from maxqwen.data.batch import Sample
from maxqwen.errors import Cancelled, RunError, UserError
from maxqwen.integrations.xpk.inputs import Inputs
from maxqwen.layers.weight import named_weights
from maxqwen.plan.targets import parse_target
from maxqwen.rl.episodes import Episode
from maxqwen.rl.served_teacher import ServedTeacher, TeacherFailed
from maxqwen.rl.train import preview
from tests.faults.support import workspace
from tests.rl.scripted import config_with
from tests.runs import command, read_metrics
from tests.serve import servers
from tests.serve.servers import MODEL, TOKEN, Served, bound, local, nudged, until, url_of
from tests.several_hosts import as_hosts, errors_of, finish
from tests.workloads import plan_of, rl_workload


@pytest.fixture
def down():
    """A port of ours that refuses connections, until a server is given it."""
    with bound() as listener:
        yield listener


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("MAXQWEN_TOKEN", TOKEN)
    with closing(Served(queue=1)) as served:
        yield served


def teacher_at(url, *overrides, renderer=None, vocab_size=512, interrupted=None):
    config = config_with(f"teacher.path={url}", "data.max_prompt_tokens=32", "rollout.max_new_tokens=40", *overrides)
    settings = config.teacher.path, config.rollout, config.longest_sample
    return ServedTeacher(*settings, renderer or local()[1], vocab_size, interrupted or threading.Event())


def scores_of(teacher, count=1):
    """Of samples of two turns, whose tokens 3 to 5 and 8 to 9 were sampled."""
    versions = np.array([-1, -1, -1, 0, 0, 0, -1, -1, 0, 0])
    samples = [Sample(np.arange(10) + 20 * n, versions + 1.0, {"versions": versions}) for n in range(count)]
    episodes = [Episode("", samples=[sample]) for sample in samples]
    teacher.score([[Episode("", failure="lost"), *episodes]])
    return np.array([episode.samples[0].signals["teacher_logprobs"] for episode in episodes])


@pytest.mark.parametrize("url", ["http://me:hunter22@127.0.0.1:1", "HTTPS://127.0.0.1:1/?key=hunter22"])
@pytest.mark.parametrize("settings", ["teacher.path={}", "rollout.engine=remote rollout.servers={}"])
def test_a_secret_in_the_url_is_refused_and_not_shown(url, settings):
    with pytest.raises(UserError, match="must not hold a password") as refusal:
        config_with(*settings.format(url).split())
    assert "hunter22" not in str(refusal.value)


def test_a_plan_a_dry_run_and_a_job_need_no_server(down):
    config = config_with(f"teacher.path={url_of(down)}", "rollout.server_wait=0.01")
    plan = plan_of(config, parse_target("h200-1"), preview(config)[1])
    assert plan.memory["shared"].by_kind["teacher"] == 0 and "teacher" not in plan.phases
    assert Inputs(config, "quickstart").config.teacher == config.teacher
    with pytest.raises(UserError, match=r"teacher\.path: 'http://' is not a server's URL"):
        rl_workload(config_with("teacher.path=http://"))
    both = [f"teacher.path={url_of(down)}/", "rollout.engine=remote", f"rollout.servers=[{url_of(down)}]"]
    with pytest.raises(UserError, match=r"is one of rollout\.servers"):
        rl_workload(config_with(*both)).check(1)


@pytest.mark.slow
def test_only_sampled_tokens_are_scored_in_as_many_calls_as_it_takes(server):
    scores = scores_of(teacher_at(server.url, "rollout.temperature=0.7"), count=12)
    tokens = np.arange(10) + 20 * np.arange(12)[:, None]
    whole = np.asarray(jax.nn.log_softmax(maxqwen.load_model(MODEL).logits(tokens) / 0.7))
    expected = np.take_along_axis(whole[:, :-1], tokens[:, 1:, None], -1)[..., 0]
    np.testing.assert_allclose(scores[:, [3, 4, 5, 8, 9]], expected[:, [2, 3, 4, 7, 8]], atol=1e-3)
    assert server.worker.max_sequences == 5 and not scores[:, [0, 1, 2, 6, 7]].any()


@pytest.mark.slow
def test_an_unfit_server_is_refused_by_name(server, monkeypatch):
    with pytest.raises(UserError, match=rf"{server.url} has another vocabulary: its vocab_size is 512, .* 96"):
        teacher_at(server.url, vocab_size=96)
    tokens = ["new" if token_id == 70 else local()[1].token(token_id) for token_id in range(local()[1].vocab_size)]
    other = SimpleNamespace(name="other", vocab_size=len(tokens), token=tokens.__getitem__)
    with pytest.raises(UserError, match=r"another vocabulary: id 70 is .* to it, and 'new' to"):
        teacher_at(server.url, renderer=other)
    teacher_at(server.url, "rollout.max_new_tokens=64")
    with pytest.raises(UserError, match=r"takes 96 tokens, less than .* = 97"):
        teacher_at(server.url, "rollout.max_new_tokens=65")
    monkeypatch.delenv("MAXQWEN_TOKEN")
    with pytest.raises(UserError, match="cannot teach this run: the token is missing or wrong"):
        teacher_at(server.url)


@pytest.mark.slow
def test_an_outage_is_waited_out_and_other_weights_stop_the_run(down, caplog, monkeypatch):
    monkeypatch.setenv("MAXQWEN_TOKEN", TOKEN)
    url = url_of(down)
    with pytest.raises(TeacherFailed, match=r"was not ready for rollout\.server_wait=0\.2 seconds"):
        teacher_at(url, "rollout.server_wait=0.2")
    interrupted = threading.Event()
    with closing(Served(down)) as first:
        teacher = teacher_at(url, interrupted=interrupted)
        before = scores_of(teacher)
    caplog.clear()
    with bound(first.port) as again, ThreadPoolExecutor(1) as pool:
        interrupted.set()
        with pytest.raises(Cancelled):
            scores_of(teacher)
        interrupted.clear()
        waiting = pool.submit(scores_of, teacher)
        until(lambda: caplog.text.count("will be asked again") == 2)
        with closing(Served(again)), closing(servers.remote_engine([url])) as engine:
            np.testing.assert_array_equal(waiting.result(), before)
            engine.load(nudged(0), 1)
            with pytest.raises(TeacherFailed, match="have changed since the run began"):
                scores_of(teacher)


@pytest.mark.slow
def test_a_server_teaches_as_the_trainer_s_devices_do_and_a_resume_checks_it(tmp_path, monkeypatch):
    monkeypatch.chdir(workspace(tmp_path))
    monkeypatch.setenv("MAXQWEN_TOKEN", TOKEN)
    settings = ["teacher.weight=0.5", "rollout.temperature=0.8", "data.eval=null", "rl.kl_beta=0", "rl.group_size=4"]
    settings += ["trainer.share_prompts=true", "steps=3"]

    def first_step(trainer):
        before = jax.device_get(named_weights(trainer.model))
        metrics = trainer.step()
        after = jax.device_get(named_weights(trainer.model))
        return metrics, np.concatenate([(after[name] - before[name]).ravel() for name in before])

    log = tmp_path / "server.log"
    with servers.process(
        log, "serve", MODEL, "--port=0", "--slots=2", "--tensor=2", *servers.LIMITS, devices=4
    ) as child:
        with maxqwen.RLTrainer("rl.yml", [*settings, f"teacher.path={MODEL}", "output_dir=here"]) as trainer:
            expected, expected_update = first_step(trainer)
        url = servers.announced_url(child, log)
        with maxqwen.RLTrainer("rl.yml", [*settings, f"teacher.path={url}", "output_dir=served"]) as trainer:
            metrics, update = first_step(trainer)
        assert expected["policy/teacher_kl"] > 1
        for name in ("policy/teacher_kl", "loss", "grad_norm"):
            assert metrics[name] == pytest.approx(expected[name], rel=1e-4)
        assert np.linalg.norm(update - expected_update) < 1e-2 * np.linalg.norm(expected_update)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]

    # The same weights, at another address and on another mesh.
    with closing(Served()) as moved, closing(servers.remote_engine([moved.url])) as engine:
        resume = ["output_dir=served", f"teacher.path={moved.url}"]
        with maxqwen.RLTrainer("rl.yml", resume) as trainer:
            trainer.step()
            engine.load(nudged(0), 1)
            with pytest.raises(RunError, match=r"(?s)have changed since.*Step 2 is saved"):
                trainer.step()
        with pytest.raises(UserError, match=r"the digest of the served teacher's weights was \w+ and is"):
            maxqwen.RLTrainer("rl.yml", resume)


@pytest.mark.slow
def test_two_hosts_get_the_same_numbers_and_save_together_when_the_server_is_gone(server, tmp_path):
    job = ["quickstart", f"teacher.path={server.url}", f"output_dir={tmp_path}", "steps=9999", "data.eval=null"]
    job += ["rl.prompts_per_step=2", "rl.kl_beta=0", "rollout.max_new_tokens=8", "trainer.rows_per_device=1"]
    with as_hosts([command(*job, "rollout.server_wait=1") for _ in range(2)]) as hosts:
        assert any(line.startswith("step 1/") for line in hosts[0].stdout), errors_of(hosts[0])
        server.sever()
        assert all("was not ready" in errors and "is saved" in errors for _, errors in finish(hosts, 1))
    # The model is its own teacher, and each host has a row of the batch.
    first = read_metrics(tmp_path)[1]
    assert abs(first["policy/teacher_kl"]) < 1e-5 < first["policy/entropy"] and first["trainer/row_fill"] > 0.5
