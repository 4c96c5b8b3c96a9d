"""Episodes with an engine that says what a test tells it to."""

import functools
import time
import weakref
from collections import deque
from unittest import mock

import numpy as np

from maxqwen.chat import load_renderer
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.config.tasks import task_settings
from maxqwen.data.columns import Problem
from maxqwen.data.problems import load_problems
from maxqwen.engine import Completion, Sampling
from maxqwen.rl.advantages import training_samples
from maxqwen.rl.async_rollouts import AsyncRollouts
from maxqwen.rl.curriculum import mix_of
from maxqwen.rl.rollouts import Rollouts, Training
from maxqwen.rl.sets import SetLoader
from maxqwen.rl.tasks import Passed, open_tasks
from maxqwen.storage.hub import resolve_model
from tests.runs import QUICKSTART
from tests.workloads import rl_workload

SNAPSHOTS = weakref.WeakSet()  # that are alive


@functools.cache
def tokenizer_of(folder=QUICKSTART / "model"):
    return load_renderer(resolve_model(folder))


class ScriptedEngine:
    """`reply(request, index)` is text or tokens; one that does not end its turn counts as cut off."""

    loads_midway = False
    takes_images = True

    def __init__(self, reply, tokenizer=None):
        self.reply, self.tokenizer = reply, tokenizer or tokenizer_of()
        self.waiting, self.requests, self.version = [], [], 3

    def unload(self):
        self.version = None

    def load(self, weights, version):
        assert not self.waiting
        self.version = version

    def checksums(self):
        return [{"version": self.version}]

    def submit(self, requests):
        self.waiting += requests
        self.requests += requests

    def step(self):
        requests, self.waiting = self.waiting, []
        return [self.complete(request, index) for request in requests for index in range(request.samples)]

    def complete(self, request, index):
        reply = self.reply(request, index)
        tokens = self.tokenizer.encode(reply) if isinstance(reply, str) else reply
        cut_off, inputs = tokens[-1] not in self.tokenizer.stop_ids, len(request.prompt) + len(tokens) - 1
        # Log-probs and experts that tell which request they came from.
        experts = [np.full((inputs, 1, 1), len(request.prompt), np.int16)]
        return Completion(
            request.id, index, self.version, tokens, [-len(request.prompt)] * len(tokens), cut_off, experts
        )

    def metrics(self):
        return {}


class SlotEngine(ScriptedEngine):
    """Samples a token a step in each of its slots, and takes new weights between any two steps.

    A token's log-prob is minus its version, or NaN if another version filled some of its cache.
    """

    loads_midway = True

    def __init__(self, reply, slots):
        super().__init__(reply)
        self.slots, self.queue, self.running = slots, deque(), []
        self.occupancy, self.queued, self.loads, self.prefilled = [], [], [], 0

    def load(self, weights, version):
        self.version = version
        self.loads.append((version, len(self.running)))

    def submit(self, requests):
        self.requests += requests
        self.queue += [(request, index) for request in requests for index in range(request.samples)]

    def step(self):
        time.sleep(0)  # As a device does, it lets the trainer's thread run.
        while self.queue and len(self.running) < self.slots:
            request, index = self.queue.popleft()
            oldest = self.version if request.oldest_version is None else request.oldest_version
            self.running.append((Completion(request.id, index, oldest), self.complete(request, index).tokens))
            self.prefilled += len(request.prompt)
        self.occupancy.append(len(self.running))
        self.queued.append(len(self.queue))
        for completion, script in self.running:
            if self.version != (completion.switches or [(0, completion.version)])[-1][1]:
                completion.switches.append((len(completion.tokens), self.version))
            completion.tokens.append(script[len(completion.tokens)])
            completion.logprobs.append(np.nan if completion.switches else -self.version)
        finished = [completion for completion, script in self.running if len(completion.tokens) == len(script)]
        self.running = [each for each in self.running if len(each[0].tokens) < len(each[1])]
        return finished

    def metrics(self):
        prefilled, self.prefilled = self.prefilled, 0
        return {"rollout/prefill_tokens": prefilled}


class Snapshot:
    """Stands in for the trainer's copy of the weights."""

    def __init__(self, version):
        self.version = version
        SNAPSHOTS.add(self)


def config_with(*overrides):
    return read_config(Config, "quickstart", ["data.max_prompt_tokens=3000", "trainer.row_length=null", *overrides])


def tasks_for(config, tokenizer=None, code=None):
    return open_tasks(
        task_settings(config),
        tokenizer or tokenizer_of(),
        10**6,
        {"": Passed(environment=code)},
        has_teacher=config.teacher.is_given,
    )


@functools.cache
def problems_in(file, has_rows):
    return load_problems(file, split="train", needs=("question",) if has_rows else ("question", "answer"))


def rollouts_for(engine, config, code=None, cancelled=None):
    problems, sampling = problems_in(config.data.train, has_rows=code is not None), rl_workload(config).sampling
    mix = mix_of({"": problems}, {"": 1}, config.seed)
    training = Training(mix, config.rl, sampling, rl_workload(config).slots, config.seed, None, config.teacher.is_given)
    rollouts = (AsyncRollouts if config.rl.max_staleness else Rollouts)(engine, tasks_for(config, code=code), cancelled)
    rollouts.running = functools.partial(rollouts.running, training)
    return rollouts


def publish(rollouts, version):
    def send_weights(route, model, version):
        return None, {"version": version}

    with (
        mock.patch("maxqwen.rl.rollouts.send_weights", send_weights),
        mock.patch.multiple("maxqwen.rl.async_rollouts", snapshot=Snapshot, send_weights=send_weights),
    ):
        rollouts.publish(version, version)


def first_steps(reply, *overrides, steps=1):
    """The rollouts of a run's first steps, and the engine."""
    engine = ScriptedEngine(reply)
    rollouts = rollouts_for(engine, config_with("rl.prompts_per_step=4", "rl.group_size=2", *overrides))
    with rollouts.running(range(1, steps + 1), 0):
        return [publish(rollouts, version) or rollouts.next() for version in range(steps)], engine


def samples_of(groups, *overrides, advantage=None):
    config = config_with(*overrides)
    return training_samples(groups, config.rl, config.rollout.max_new_tokens, advantage)


def sets_of(*overrides, tokenizer=None):
    config = config_with(*overrides)
    return SetLoader(tasks_for(config, tokenizer)[""], config.eval.limit)


def play(reply, *overrides, size=1, golds=("18",), tokenizer=None):
    """The groups, and the engine."""
    engine = ScriptedEngine(reply, tokenizer)
    problems = [Problem("How many?", gold, f"test:{n}", {"gold": gold}) for n, gold in enumerate(golds, 1)]
    tasks = tasks_for(config_with(*overrides), engine.tokenizer)
    return Rollouts(engine, tasks).play(problems, size, Sampling(99), (0,)), engine
