"""Builds a run's parts from its config. Whatever can be refused is refused before any weights are fetched."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
from absl import logging

from maxqwen.chat import load_renderer
from maxqwen.config.schema import Config
from maxqwen.config.sources import resolved
from maxqwen.distributed import hosts
from maxqwen.distributed.compilation import compiling
from maxqwen.distributed.mesh import describe
from maxqwen.engine.lockstep import LockstepEngine
from maxqwen.model import configured_model
from maxqwen.ops.backends import chosen_backends, describe_backends
from maxqwen.rl.collect import Collector
from maxqwen.rl.episodes import Group
from maxqwen.rl.evaluate import evaluate
from maxqwen.rl.feed import Feed
from maxqwen.rl.placement import Placement, Programs
from maxqwen.rl.rollouts import Published, Rollouts
from maxqwen.rl.sets import SetLoader
from maxqwen.rl.tasks import Tasks
from maxqwen.train import memory
from maxqwen.train.identity import describe_run
from maxqwen.train.starting_point import starting_point


class Job:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.origin = starting_point(config)
        placement = self._place()
        self.shapes, self.mesh = placement.trainer, placement.trainer_mesh
        self.trains = hosts.holds(self.mesh)  # Otherwise this host only samples.
        self.tokenizer = tokenizer = load_renderer(self.origin.tokenizer)
        tasks = Tasks(config, tokenizer, self.origin.architecture.vocab_size)
        sets = SetLoader(config.data, tasks, config.eval.limit)
        self._train_set, mean_prompt = sets.training_set()
        self.eval_sets = sets.evaluation_sets(self._train_set.commit)
        self._data_identity = sets.identity
        self.programs = programs = Programs(config, placement, mean_prompt, tokenizer.stop_ids, tokenizer.decode)
        self.policy = programs.policy
        self.engine = LockstepEngine(programs.engine) if hosts.count() > 1 else programs.engine
        self._collector = Collector(self.engine, tasks, config.environment)
        self.cancelled = self._collector.cancelled
        self.feed = Feed(self._train_set, self._collector, config)
        self.rollouts = Rollouts(self._collector, self.feed, config.rl.max_staleness, config.steps)

    def _place(self) -> Placement:
        config, devices = self.config, jax.devices()
        model = configured_model(config, self.origin.architecture, devices[0].platform)
        memory.check_fits_machine(model, config, devices)
        placement = Placement(config, model, devices)
        meshes, dtype = (placement.trainer_mesh, placement.sampler_mesh), model.execution.dtype
        memory.check_fits_devices(model, config, *meshes)
        weights = "random weights" if config.model.init == "random" else "parameters"
        logging.info("Model: %s, %s %s, %s", config.model.path, f"{memory.parameter_count(model):,}", weights, dtype)
        sampler = f"{'its own' if config.rollout.device_fraction else 'the same'} {describe(meshes[1])}"
        logging.info("Trainer on %s; sampler on %s", describe(meshes[0]), ", ".join(config.rollout.servers) or sampler)
        backends = chosen_backends(model.architecture, dtype, config.model.kernels)
        logging.info("%s", describe_backends(backends))
        return placement

    def resolved_config(self) -> Config:
        origin, evals = self.origin, {source: problems.commit for source, problems in self.eval_sets.items()}
        return resolved(self.config, origin.source.commit, origin.tokenizer.commit, self._train_set.commit, evals)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must not change when a run resumes."""
        return describe_run("RL", self.config, self.origin, self.shapes) | {
            **self._data_identity,
            # Not its code, since mending that and going on is what a failing environment asks for.
            "environment.name": (self.config.environment.name or "maths").rpartition(":")[2],
        }

    def start(self, restore: Callable[[dict[str, Any]], dict[str, Any]] | None = None) -> None:
        logging.info("Compiling, and loading the weights")
        with compiling(self.programs.lower()):
            if self.trains:
                self._load_weights(restore)

    def _load_weights(self, restore: Callable[[dict[str, Any]], dict[str, Any]] | None) -> None:
        learner, needs_reference, frozen = self.policy.learner, self.config.rl.kl_beta > 0, self.config.lora.rank > 0
        first = self.origin.weights(self.shapes) if needs_reference or frozen or not restore else None
        if first is not None and needs_reference:
            self.policy.keep_reference(first)
        if restore:
            first = first if frozen else None
            learner.restore(restore(learner.state_shapes()), first)
        elif first is not None:
            learner.start(first)

    def publish(self, version: int) -> None:
        """Gives the sampler the trainer's weights."""

        def prepare() -> Published:
            model = self.policy.learner.model if self.trains else None
            witness = self.policy.rounded(model) if model is not None and self.config.rl.max_staleness else None
            sync = self.programs.sync
            weights = sync.prepare(model)
            checksums = sync.checksums(model)
            if self.config.rollout.engine == "remote":
                sync.check_prepared(weights, checksums, version)
            return Published(version, weights, witness, checksums)

        self.rollouts.publish(prepare)

    def evaluate(self) -> dict[str, list[Group]]:
        return self.rollouts.with_newest(lambda: evaluate(self._collector, self.eval_sets.values(), self.config))
