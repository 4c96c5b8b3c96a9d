"""Episodes with an engine that says what a test tells it to."""

import functools
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np

from maxqwen.chat import load_renderer
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.data.columns import Problem
from maxqwen.data.problems import load_problems
from maxqwen.engine import Completion, Sampling
from maxqwen.rl import play as playing
from maxqwen.rl.advantages import training_samples
from maxqwen.rl.rollouts import Rollouts
from maxqwen.rl.sets import SetLoader
from maxqwen.rl.tasks import Tasks
from maxqwen.rl.workload import RLWorkload
from maxqwen.storage.hub import resolve_model
from tests.runs import QUICKSTART

SYNC = SimpleNamespace(prepare_with_checksums=lambda model, version: (None, {"version": version}))


@functools.cache
def tokenizer_of(folder=QUICKSTART / "model"):
    return load_renderer(resolve_model(folder))


class ScriptedEngine:
    """`reply(request, index)` is text or tokens; one that does not end its turn counts as cut off."""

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


def config_with(*overrides):
    return read_config(Config, "quickstart", ["data.max_prompt_tokens=3000", "trainer.row_length=null", *overrides])


def tasks_for(config, tokenizer=None, code=None):
    return Tasks(config.data, config.environment, config.reward, tokenizer or tokenizer_of(), 10**6, code)


def rollouts_for(engine, config):
    problems, sampling = load_problems(config.data.train, split="train"), RLWorkload(config).sampling
    return Rollouts(engine, SYNC, tasks_for(config), problems, config.rl, sampling, config.seed, threading.Event())


def publish(rollouts, version):
    with mock.patch("maxqwen.rl.rollouts.snapshot", str):
        rollouts.publish(f"weights {version}", version)


def first_steps(reply, *overrides, steps=1):
    """The rollouts of a run's first steps, and the engine."""
    engine = ScriptedEngine(reply)
    rollouts = rollouts_for(engine, config_with("rl.prompts_per_step=4", "rl.group_size=2", *overrides))
    with rollouts.running(range(1, steps + 1), 0):
        publish(rollouts, 0)
        return [rollouts.next() for _ in range(steps)], engine


def samples_of(groups, *overrides, advantage=None):
    config = config_with(*overrides)
    return training_samples(groups, config.rl, config.rollout.max_new_tokens, advantage)


def sets_of(*overrides, tokenizer=None):
    config = config_with(*overrides)
    return SetLoader(config.data, tasks_for(config, tokenizer), config.eval.limit)


def play(reply, *overrides, size=1, golds=("18",), tokenizer=None):
    """The groups, and the engine."""
    engine = ScriptedEngine(reply, tokenizer)
    problems = [Problem("How many?", gold, f"test:{n}", {"gold": gold}) for n, gold in enumerate(golds, 1)]
    tasks = tasks_for(config_with(*overrides), engine.tokenizer)
    return playing.play(engine, tasks, problems, size, Sampling(99), (0,)), engine
