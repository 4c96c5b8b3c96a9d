"""The trainers as a Python program uses them, on the tiny model of the fault tests."""

import asyncio
import functools
import gc
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

import maxqwen
from maxqwen.chat import load_renderer
from maxqwen.distributed.compilation import CompilationCounter
from maxqwen.errors import UserError
from maxqwen.layers.weight import named_weights
from maxqwen.storage.hub import resolve_model
from tests.faults.support import STORED, assert_same_outcome, train, workspace
from tests.runs import checksum, read_metrics
from tests.several_hosts import as_hosts, finish

PROBLEMS = [json.loads(line) for line in (STORED / "inputs/problems.jsonl").read_text().splitlines()]
CONVERSATIONS = [json.loads(line) for line in (STORED / "inputs/solutions.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def one_device(tmp_path, monkeypatch):
    monkeypatch.chdir(workspace(tmp_path))
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: first)


def weights(trainer):
    return jax.device_get(named_weights(trainer.model))


def test_the_engine_compiles_while_the_data_is_read_and_not_again(monkeypatch):
    monkeypatch.setattr("maxqwen.distributed.compilation._PATIENCE", 0)
    compiled, has_prefill = [], threading.Event()

    def listen(event, duration_secs, fun_name=None, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            compiled.append(fun_name)
            if "prefill" in fun_name:
                has_prefill.set()

    def slow_rows(size, seed):
        assert has_prefill.wait(120)
        return PROBLEMS

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        tasks = {"slow": {"generator": slow_rows, "eval": None, "environment": checksum}}
        with maxqwen.RLTrainer("rl.yml", {"steps": 1}, tasks=tasks) as trainer:
            trainer.step()
            programs = [name for name, _ in trainer._programs.engine.lower()]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    for kind in ("decode", "prefill"):
        assert sum(kind in name for name in compiled) == programs.count(kind) > 0


def test_everything_can_be_given_in_python_in_a_running_loop_and_then_off_the_main_thread():
    seen, ranked = [], []

    async def judge(reply, task):
        await asyncio.sleep(0)
        return checksum(reply, task) + task["bonus"]

    def rank(rewards):
        ranked.append(rewards)
        return rewards.argsort(-1).argsort(-1) - 0.5

    def loss(tokens):
        tokens.log("my/advantage", jnp.abs(tokens.advantages))
        return -tokens.advantages * tokens.logprobs

    rows = [{"question": row["question"], "bonus": 10} for row in PROBLEMS]
    parts = {"train": rows[4:], "eval": rows[:4], "environment": judge, "advantage": rank, "loss": loss}
    make = functools.partial(
        maxqwen.RLTrainer, "rl.yml", {"steps": 3}, optimizer=optax.lion(0.01), callbacks=[lambda *a: seen.append(a)]
    )

    async def notebook():
        with make(**parts) as trainer:
            return weights(trainer), trainer.step(), weights(trainer), trainer.evaluate()

    before, metrics, after, scores = asyncio.run(notebook())
    assert seen == [(1, metrics)] and read_metrics(Path("run")) == [{"step": 1} | metrics]
    assert ranked[0].shape == (2, 2) and 10 <= ranked[0].min() <= metrics["reward/judge"] < 11
    assert metrics["my/advantage"] == 0.5 and "policy/kl" not in metrics
    assert 10 <= scores["eval/test/reward/mean"] < 11
    # Lion moves a weight by its rate, and by 0.001 of that times the weight for its decay.
    name = "embed_tokens.weight"
    moved = np.abs(after[name] - before[name] * (1 - 1e-5))
    np.testing.assert_allclose(moved[moved > 1e-6], 0.01, rtol=1e-3)
    assert (moved > 1e-6).any()

    def go_on():
        with make(**parts) as trainer:
            return trainer.fit()

    with ThreadPoolExecutor() as pool:
        last = pool.submit(go_on).result()
    assert [step for step, _ in seen] == [1, 2, 3] and last == seen[-1][1] and "eval/test/reward/mean" in last
    assert Path("run/export/model.safetensors").exists()
    assert not {"rollouts"} & {thread.name for thread in threading.enumerate()}

    for left_out, message in (
        ("environment", "environment.name=python:judge stands for code"),
        ("train", "data.train names python:train"),
        ("advantage", "the advantage was given in Python and is built in"),
    ):
        with pytest.raises(UserError, match=message):
            make(**parts | {left_out: None})
    with pytest.raises(UserError, match=r"the optimizer was given in Python, with ScaleByLionState .* and is built in"):
        make(**parts, optimizer=None)
    with pytest.raises(UserError, match="holds a different run: the optimizer was"):
        make(**parts, optimizer=optax.chain(optax.clip(1), optax.lion(0.01)))


def first_sft_step(name, **parts):
    settings = {"output_dir": name, "optimizer.max_grad_norm": 1e9, "data.eval": None}
    with maxqwen.SFTTrainer("sft.yml", settings, train=CONVERSATIONS[:1], optimizer=optax.sgd(1), **parts) as trainer:
        before = weights(trainer)
        metrics = trainer.step()
        return metrics, jax.tree.map(np.subtract, before, weights(trainer))


def test_an_entropy_bonus_has_the_gradient_of_the_entropy():
    metrics, gradient = first_sft_step("run", loss=lambda tokens: -tokens.entropy)
    model, renderer = maxqwen.load_model("model", dtype="float32"), load_renderer(resolve_model("model"))
    question, reply = CONVERSATIONS[0]["messages"]
    prompt = renderer.encode(renderer.render([question]))
    tokens = prompt + renderer.encode(f"{reply['reasoning_content']}\n</think>\n\n{reply['content']}<|im_end|>")
    start = len(prompt)

    def negative_entropy(model):
        logprobs = jax.nn.log_softmax(model.logits(np.array([tokens]))[0, start - 1 : -1])
        return (jnp.exp(logprobs) * logprobs).sum(-1).mean()

    logits = np.asarray(model.logits(np.array([tokens]))[0, start - 1 : -1], np.float64)
    assert metrics["loss"] == pytest.approx(-scipy.stats.entropy(np.exp(logits), axis=-1).mean(), rel=1e-5)
    expected = jax.grad(negative_entropy)(model)
    assert np.abs(expected.head).max() > 1e-4
    np.testing.assert_allclose(gradient["embed_tokens.weight"], expected.head, atol=1e-6)


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ({"loss": lambda tokens: -tokens.logprobs.mean()}, UserError, r"a number for each token.*shape \(\)"),
        ({"loss": lambda tokens: tokens.rewards}, AttributeError, "no 'rewards'.*advantages"),
        ({"advantage": "grpo"}, UserError, "advantage must be a function"),
        ({"optimizer": optax.adam}, UserError, "must be an optax optimiser"),
        ({"environment": lambda reply: 1}, UserError, r"takes \(reply, task\)"),
        ({"overrides": {"sft.rows_per_step": 3}}, UserError, "does not read sft.rows_per_step"),
    ],
)
def test_a_mistake_is_named_before_there_is_a_folder(parts, error, message):
    with pytest.raises(error, match=message):
        maxqwen.RLTrainer("rl.yml", **parts)
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_loss_that_reads_the_reference_gets_one_whatever_the_settings_say():
    def loss(tokens):
        tokens.log("moved", jnp.abs(tokens.logprobs - tokens.reference_logprobs))
        return -tokens.advantages * tokens.logprobs

    with maxqwen.RLTrainer("rl.yml", {"rl.kl_beta": 0}, loss=loss) as trainer:
        assert trainer.step()["moved"] < 1e-6 and trainer.step()["moved"] > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_a_closed_trainer_holds_no_device_memory(monkeypatch, fails):
    def live_bytes():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    before = live_bytes()
    with maxqwen.RLTrainer("rl.yml", {"rl.max_staleness": 1}) as trainer:
        trainer.step()
        in_use = live_bytes()
        if fails:
            monkeypatch.setattr("maxqwen.rl.update.loss_metrics", lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError) as kept_as_a_notebook_does:  # noqa: F841
                trainer.step()
    assert live_bytes() - before < 0.01 * (in_use - before)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "trainer"), [("rl", "RLTrainer"), ("sft", "SFTTrainer")])
def test_fit_gives_what_the_command_gives(tmp_path, kind, trainer):
    train(kind, tmp_path, "output_dir=by_command")
    script = f"import maxqwen\nwith maxqwen.{trainer}('{kind}.yml') as trainer: trainer.fit()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, check=True)
    assert_same_outcome(tmp_path / "run", tmp_path / "by_command")


def test_the_memory_check_counts_the_optimiser_that_is_given(monkeypatch):
    monkeypatch.setattr("maxqwen.train.memory.host_bytes", lambda: 4 * 7348 * 2.2)  # The weights and their gradient.
    with pytest.raises(UserError, match="needs at least"):
        maxqwen.SFTTrainer("sft.yml", optimizer=optax.sgd(1, momentum=0.9))
    monkeypatch.setattr("maxqwen.train.trainer.Trainer._load_weights", lambda _: None)
    maxqwen.SFTTrainer("sft.yml", optimizer=optax.sgd(1)).close()


@pytest.mark.slow
def test_two_hosts_make_one_trainer_after_another_and_stop_together():
    script = """
import maxqwen
for last in (1, 2):
    with maxqwen.SFTTrainer("sft.yml", callbacks=[lambda step, _: step == last]) as trainer:
        trainer.fit()
    assert trainer.steps_done == last
"""
    environments = (os.environ | {"JAX_NUM_CPU_DEVICES": "1"} for _ in range(2))
    with as_hosts(
        [{"args": [sys.executable, "-c", script], "env": env, "text": True} for env in environments]
    ) as hosts:
        finish(hosts)
    assert Path("run/exports/step_1/export").exists() and Path("run/export").exists()


@pytest.mark.slow
def test_nothing_is_compiled_after_the_weights_are_loaded_whether_random_or_from_a_checkpoint(monkeypatch):
    begin = maxqwen.RLTrainer._begin
    monkeypatch.setattr(maxqwen.RLTrainer, "_begin", lambda *arguments: (compilations.pop(), begin(*arguments)))
    settings = {"model.init": "random", "rl.kl_beta": 0, "data.eval": None}
    for step in (1, 2):
        with CompilationCounter() as compilations, maxqwen.RLTrainer("rl.yml", settings) as trainer:
            trainer.step()
            assert (compilations.pop(), trainer.steps_done) == (0, step)
