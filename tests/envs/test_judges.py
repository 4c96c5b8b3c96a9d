"""Reward functions that call a service: a mock on 127.0.0.1, through the real clients."""

import asyncio
import json
import re
import socket
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import httpx
import pytest
import requests

import maxqwen
from maxqwen.engine import Sampling
from maxqwen.rl.episodes import records
from maxqwen.rl.evaluation import evaluation_metrics
from maxqwen.rl.metrics import rollout_metrics
from maxqwen.rl.outages import EpisodesFailed
from maxqwen.rl.rollouts import Rollouts
from tests.envs.test_event_loop import HELLO, PROBLEM
from tests.rl.scripted import ScriptedEngine, SlotEngine, config_with, publish, rollouts_for, samples_of, tasks_for
from tests.runs import QUICKSTART, read_metrics


class Judge(ThreadingHTTPServer):
    """Answers with the statuses in `script`, and then with `status`. `drop` and `hang` give no answer."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answer)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.status, self.times, self.ending = [], 200, [], threading.Event()


class Answer(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.times.append(time.monotonic())
        status = self.server.script.pop(0) if self.server.script else self.server.status
        if status == "hang":
            self.server.ending.wait()
        elif status != "drop":
            self.send_response(status)
            self.send_header("Content-Length", "12")
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b'{"score": 1}')

    def log_message(self, *_):
        pass


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("maxqwen.envs.retries._FIRST_WAIT_SECONDS", 0.002)
    with Judge() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.ending.set()
        server.shutdown()


def with_urllib(url):
    with urllib.request.urlopen(url, b"{}") as response:
        return json.load(response)["score"]


def with_requests(url):
    response = requests.post(url)
    response.raise_for_status()
    return response.json()["score"]


async def with_httpx(url):
    async with httpx.AsyncClient(verify=False) as client:  # Loading certificates is slow, and this is plain HTTP.
        return (await client.post(url)).raise_for_status().json()["score"]


async def with_aiohttp(url):
    async with aiohttp.ClientSession(raise_for_status=True) as session, session.post(url) as response:
        return (await response.json())["score"]


async def with_openai(url):
    import openai

    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        return (await client.post("/score", cast_to=object))["score"]


CLIENTS = [with_urllib, with_requests, with_httpx, with_aiohttp, pytest.param(with_openai, marks=pytest.mark.slow)]


def play(code, *settings, replies="a"):
    engine = ScriptedEngine(lambda _, index: f"</think>{replies[index]}<|im_end|>")
    rollouts = Rollouts(engine, tasks_for(config_with(*settings), code=code))
    return rollouts.play([PROBLEM], len(replies), Sampling(9), (0,))[0]


@pytest.mark.parametrize("client", CLIENTS)
def test_only_what_may_pass_is_retried_and_only_what_a_reply_may_cause_is_scored(judge, client):
    def outcome(*script, url=judge.url):
        judge.script = list(script)
        [episode] = play(lambda reply, task: client(url), "environment.retries=3", "environment.failure_reward=-1")
        return "left out" if episode.failure else episode.reward, episode.retries, episode.error and episode.error.cause

    assert outcome(503, "drop", 429) == (1, 3, None)
    assert outcome(*[503] * 4) == ("left out", 3, "HTTP_503")
    assert outcome(*[500] * 4) == (-1, 3, "HTTP_500")
    assert outcome(*["drop"] * 4)[:2] == (-1, 3)
    assert outcome(400) == (-1, 0, "HTTP_400")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert outcome(url=f"http://127.0.0.1:{deaf.getsockname()[1]}")[:2] == ("left out", 3)


def test_the_waits_double(judge, monkeypatch):
    monkeypatch.setattr("maxqwen.envs.retries._FIRST_WAIT_SECONDS", 0.04)
    judge.script = [503] * 4
    assert play(lambda reply, task: with_urllib(judge.url))[0].reward == 1
    assert all(judge.times[n + 1] - judge.times[n] >= 0.02 * 2**n for n in range(4))


def test_the_manuals_judge_works_and_a_tool_environments_is_retried_but_a_class_is_not(judge):
    page = (QUICKSTART.parents[1] / "docs/environments.md").read_text()
    manual = {}
    example = re.search(r"```python\n(import httpx.*?)```", page, re.DOTALL)[1]
    exec(example.replace("http://127.0.0.1:9000", judge.url), manual)

    def reward(reply, task):
        return manual["ask_judge"](reply, {"question": "Why?"})

    class Stateful:
        def reset(self, task):
            return HELLO

        async def step(self, reply):
            return maxqwen.StepResult(rewards={"score": await reward(reply, None)})

    def look():
        pass

    tools = maxqwen.tool_environment([look], reward, prompt=lambda task: "Why?")
    for code, expected in ((reward, (1, 1)), (tools, (1, 1)), (Stateful, (0, 0))):
        judge.script = [503]
        [episode] = play(code)
        assert (episode.reward, episode.retries) == expected


@pytest.mark.parametrize("client", [with_urllib, with_httpx])
def test_a_second_call_overtakes_one_that_hangs(judge, monkeypatch, client):
    monkeypatch.setattr("maxqwen.envs.retries._LEAST_HANG_SECONDS", 0.2)
    judge.script = ["hang"]
    group = play(lambda reply, task: client(judge.url), "environment.timeout=20", replies="aaaa")
    assert [episode.reward for episode in group] == [1] * 4 and sum(episode.retries for episode in group) >= 1


@pytest.mark.parametrize(
    ("first", "second", "workers", "expected"),
    [
        ((0.2, 1), (0, "x"), 2, (1, None)),
        ((0.2, "x"), (0.3, 1), 2, (1, None)),
        ((0.2, "x"), (0, None), 2, (0, "TypeError")),
        ((0.2, "x"), (0, 1), 1, (0, "ValueError")),
    ],
)
def test_when_one_of_two_calls_fails_the_other_counts(monkeypatch, first, second, workers, expected):
    monkeypatch.setattr("maxqwen.envs.retries._LEAST_HANG_SECONDS", 0.02)
    script = [(0, 1), first, second]

    async def reward(reply, task):
        seconds, value = script.pop(0)
        if seconds:
            await asyncio.sleep(seconds)
        return float(value)

    episode = play(reward, f"environment.workers={workers}", replies="ab")[1]
    assert (episode.reward, episode.error and episode.error.cause) == expected


@pytest.mark.parametrize("setting", ["environment.retries=0", "environment.workers=1"])
def test_no_second_call_starts_if_the_settings_forbid_it(monkeypatch, setting):
    monkeypatch.setattr("maxqwen.envs.retries._LEAST_HANG_SECONDS", 0.02)
    calls = []

    async def reward(reply, task):
        calls.append(reply.content)
        await asyncio.sleep(0.2 * (reply.content == "b"))
        return 1

    assert all(episode.reward for episode in play(reward, setting, replies="ab")) and calls == ["a", "b"]


async def fragile(reply, task):
    if reply.content == "h":
        await asyncio.Event().wait()
    if reply.content == "d":
        raise ConnectionRefusedError
    return {"0": 0, "1": 1, "n": None}[reply.content]


def test_a_crash_earns_the_stated_score_and_each_cause_is_counted(caplog):
    settings = "environment.timeout=0.2", "environment.retries=0"
    group = play(fragile, *settings, "environment.failure_reward=-1", replies="10xxnhd")
    assert [episode.reward for episode in group[:6]] == [1, 0, -1, -1, -1, -1] and group[6].failure
    counts = {name: n for name, n in rollout_metrics([group]).items() if name.startswith("rollout/failures/")}
    causes = {"KeyError": 2, "invalid_result": 1, "timeout": 1, "ConnectionRefusedError": 1}
    assert counts == {f"rollout/failures/{cause}": n for cause, n in causes.items()}
    [samples], _ = samples_of([group])
    advantages = [sample.signals["advantages"][-1] for sample in samples]
    assert len(advantages) == 6 and max(advantages[2:]) < min(0, advantages[1])
    assert evaluation_metrics("set", [group])["eval/set/accuracy"] == pytest.approx(1 / 7)
    lines = records([group], "train")
    assert "None}[reply.content]" in lines[2]["traceback"] and "asyncio.Event().wait()" in lines[5]["traceback"]
    rollout_metrics([play(fragile, *settings, replies="10x")])
    assert "set environment.failure_reward" in caplog.text


def test_a_crash_also_loses_what_earlier_turns_earned():
    class Second:
        turns = 0

        def reset(self, task):
            return HELLO

        def step(self, reply):
            self.turns += 1
            return maxqwen.StepResult(HELLO, {"bonus": 5 / (2 - self.turns)}, done=False)

    [episode] = play(Second, "environment.failure_reward=0")
    assert episode.rewards == {"failure": 0} and sum(each.scored.sum() for each in episode.samples) == 6


@pytest.mark.parametrize("more", [[], ["rl.objective=dapo", "rl.max_resamples=0"], ["rl.max_staleness=2"]], ids=str)
def test_a_run_rides_out_two_steps_of_an_outage_and_stops_at_the_third(more):
    config = config_with("rl.prompts_per_step=2", "rl.group_size=2", "environment.retries=0", *more)
    down = {2, 3, 5, 6, 7}

    def reply(request, index):  # A seed holds its step, or its position when steps overlap.
        step = request.seed[2] // 2 + 1 if request.seed[1] == 2 else request.seed[2]
        return f"</think>{'d' if step in down else index}<|im_end|>"

    rollouts, outages = rollouts_for(SlotEngine(reply, 4), config, fragile), []
    with pytest.raises(EpisodesFailed, match="when the service"), rollouts.running(range(1, 9), 0):
        for version in range(8):
            publish(rollouts, version)
            rollout = rollouts.next()
            outages.append(rollout.is_outage)
            assert ("rollout/outage" in rollout.metrics) == rollout.is_outage == ("reward/mean" not in rollout.metrics)
    assert outages == [False, True, True, False, True, True]


def outages_in(replies, *settings, earlier=0):
    """Each step's count of outages, and then the error that stopped the run. A step's episodes all reply alike."""
    config = config_with("rl.prompts_per_step=1", "rl.group_size=2", "environment.retries=0", *settings)

    def reply(request, index):
        return f"</think>{replies[request.seed[2] - (request.seed[1] != 2)]}<|im_end|>"

    rollouts, seen = rollouts_for(SlotEngine(reply, 4), config, fragile), []
    try:
        with rollouts.running(range(1, len(replies) + 1), 0, earlier):
            for version in range(len(replies)):
                publish(rollouts, version)
                seen.append(rollouts.next().outages)
    except EpisodesFailed as error:
        seen.append(re.search("when the service|Mend", str(error))[0])
    return seen


@pytest.mark.parametrize("mode", ["rl.max_staleness=0", "rl.max_staleness=2"])
def test_neither_the_last_step_nor_a_restart_rides_out_more_of_an_outage(mode):
    assert outages_in("1dd", mode) == [0, 1, "when the service"]
    assert outages_in("dd11", mode, earlier=1) == [2, "when the service"]
    assert outages_in("1d1", mode, earlier=2) == [0, 1, 0]


def test_a_run_whose_rewards_all_fail_stops_even_with_a_failure_reward():
    assert outages_in("x1xxx1", "environment.failure_reward=0") == [1, 0, 1, 2, "Mend"]
    with pytest.raises(EpisodesFailed, match="2 of 2 episodes failed, most often with KeyError"):
        evaluation_metrics("set", [play(fragile, "environment.failure_reward=0", replies="xx")])


def test_replies_that_hang_are_trained_on_and_shown_as_failed_unless_none_gets_through():
    settings = "environment.timeout=0.1", "environment.retries=0", "environment.failure_reward=-1"
    group = play(fragile, *settings, replies="1hhh")
    metrics = rollout_metrics([group]) | evaluation_metrics("set", [group])
    assert metrics["reward/mean"] == -0.5
    assert metrics["rollout/failed_share"] == metrics["eval/set/failed_share"] == 0.75
    assert rollout_metrics([group[1:]], rides_out=True)["rollout/outage"] == 1


@pytest.mark.slow
def test_a_real_run_does_not_end_without_its_final_scores(tmp_path):
    def reward(reply, task):
        if is_down:
            raise ConnectionRefusedError
        return sum(reply.encode()) % 5

    def fit(steps, down_after, stop_after=None):
        def switch(step, metrics):
            nonlocal is_down
            is_down = step >= down_after
            return step == stop_after

        all_settings = settings | {"steps": steps}
        with maxqwen.RLTrainer("quickstart", all_settings, environment=reward, callbacks=[switch]) as trainer:
            return trainer.fit()

    is_down = False
    settings = {"eval.every": 1, "eval.limit": 4, "output_dir": tmp_path, "environment.retries": 0}
    settings |= {"rl.prompts_per_step": 2, "rl.group_size": 4}
    with pytest.raises(EpisodesFailed, match="4 of 4"):  # It is stopped at a step whose evaluation was skipped.
        fit(9, down_after=1, stop_after=3)
    with pytest.raises(EpisodesFailed, match="8 of 8"):  # The restart has no more steps to skip.
        fit(9, down_after=1)
    assert read_metrics(tmp_path)[-1]["step"] == 3 and not (tmp_path / "export").exists()
    is_down = False
    with maxqwen.RLTrainer("quickstart", settings | {"steps": 4}, environment=reward) as trainer:
        trainer.step()
        is_down = True
        with pytest.raises(EpisodesFailed, match="4 of 4"):
            trainer.evaluate()
    is_down = False
    assert "eval/test/reward/mean" in fit(4, down_after=9) and (tmp_path / "export").exists()


@pytest.mark.slow
def test_a_real_run_makes_no_update_in_an_outage_and_goes_on(judge, tmp_path):
    def reward(reply, task):
        return with_urllib(judge.url) * (sum(reply.encode()) % 5)

    def switch(step, metrics):
        judge.status = 200 if step % 2 else 503
        heads.append(float(abs(trainer.model.head).sum()))

    heads = []
    settings = {"steps": 4, "eval.every": 3, "eval.limit": 4, "output_dir": tmp_path, "log.episodes": "all"}
    settings |= {"rl.prompts_per_step": 2, "rl.group_size": 4, "checkpoint.keep_best": "eval/test/reward/mean"}
    judge.status = 503
    with pytest.raises(EpisodesFailed), maxqwen.RLTrainer("quickstart", settings, environment=reward) as trainer:
        trainer.fit()
    assert "error: 4 of 4 episodes failed" in (tmp_path / "maxqwen.log").read_text()
    judge.status = 200
    with maxqwen.RLTrainer("quickstart", settings, environment=reward, callbacks=[switch]) as trainer:
        trainer.fit()
    rows = read_metrics(tmp_path)
    assert [row.get("rollout/failures/HTTP_503") for row in rows] == [None, None, None, 8, None]
    assert heads[0] != heads[1] == heads[2] != heads[3]
    assert rows[3]["eval/test/outage"] == 1 and "eval/test/reward/mean" in rows[4]
    lines = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    trained = [line for line in lines if line["set"] == "train"]
    assert [line["advantage"] is None for line in trained] == [step == 3 for step in (1, 2, 3, 4) for _ in range(8)]
    assert re.search(
        r"(?s)Training on.*step 2/4.*warning: .*an outage.*step 4/4", (tmp_path / "maxqwen.log").read_text()
    )
