"""Builds a run's parts from its config. Whatever can be refused is refused before any weights are fetched."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import islice
from typing import Any

import jax
from absl import logging

from maxqwen import memory
from maxqwen.chat import load_tokenizer
from maxqwen.checkpoint import Checkpoints
from maxqwen.config.schema import Config
from maxqwen.config.sources import absolute_paths, with_settings
from maxqwen.data import ProblemSet, PromptOrder, load_problems
from maxqwen.engine import Sampling
from maxqwen.layers.weight import shardings_of
from maxqwen.mesh import describe
from maxqwen.ops.backends import chosen_backends
from maxqwen.rl.collect import Collector, Group
from maxqwen.rl.environment import Environment, MathEnvironment
from maxqwen.rl.placement import Placement, Programs, unplaced_model
from maxqwen.rl.prompts import Prompt, render_prompts
from maxqwen.rl.sync import to_compute_dtype
from maxqwen.weights.origin import WEIGHTS_KEY, Origin

_TRAINING_STREAM, _EVALUATION_STREAM = 0, 1


class Job:
    def __init__(self, config: Config, environment: Environment | None = None) -> None:
        self.config = config
        self._environment = environment or MathEnvironment(config.data.instruction, config.reward)
        self.origin = Origin(config.model, config.seed)
        placement = self._place()
        self.shapes = placement.trainer
        self.tokenizer = tokenizer = load_tokenizer(self.origin.tokenizer)
        self._read_data()
        mean_prompt = sum(len(prompt.tokens) for prompt in self._train_prompts) / len(self._train_prompts)
        self.programs = programs = Programs(config, placement, mean_prompt, tokenizer.stop_ids, tokenizer.decode)
        self.policy, self.engine, self.sync = programs.policy, programs.engine, programs.sync
        self.collector = Collector(self.engine, tokenizer, self._environment)

    def _place(self) -> Placement:
        config, devices = self.config, jax.devices()
        model = unplaced_model(config, self.origin.architecture, devices[0].platform)
        memory.check_fits_machine(model, config, devices)
        placement = Placement(config, model, devices)
        meshes, dtype = (placement.trainer_mesh, placement.sampler_mesh), model.execution.dtype
        memory.check_fits_devices(model, config, *meshes)
        weights = "random weights" if config.model.init == "random" else "parameters"
        logging.info("Model: %s, %s %s, %s", config.model.path, f"{memory.parameter_count(model):,}", weights, dtype)
        sharing = "its own" if config.rollout.device_fraction else "the same"
        logging.info("Trainer on %s; sampler on %s %s", describe(meshes[0]), sharing, describe(meshes[1]))
        backends = chosen_backends(model.architecture, dtype, config.model.kernels)
        logging.info("Backends: %s", ", ".join(f"{name}: {backend}" for name, backend in backends.items()))
        return placement

    def _read_data(self) -> None:
        data = self.config.data
        self._train_set, self._train_prompts = self._load(data.train, "train", data.revision, None)
        self._order = PromptOrder(len(self._train_prompts), self.config.seed)
        self.eval_set: ProblemSet | None = None
        if data.eval is None:
            logging.info("No evaluation: data.eval is null")
            return
        one_set = len({spec.removeprefix("hf://").split(":")[0] for spec in (data.train, data.eval)}) == 1
        revision = data.eval_revision or (self._train_set.commit if one_set else None)
        self.eval_set, self._eval_prompts = self._load(data.eval, "test", revision, self.config.eval.limit)

    def _load(self, spec: str, split: str, revision: str | None, limit: int | None) -> tuple[ProblemSet, list[Prompt]]:
        data, vocab_size = self.config.data, self.origin.architecture.vocab_size
        problems = load_problems(
            spec, split=split, revision=revision, question_column=data.question_column, answer_column=data.answer_column
        )
        prompts = render_prompts(islice(problems, limit), self._environment, self.tokenizer, data, vocab_size)
        purpose = "Training" if split == "train" else "Evaluating"
        logging.info("%s on %d of the %d problems in %s", purpose, len(prompts), len(problems), spec)
        return problems, prompts

    def resolved_config(self) -> Config:
        """With hub sources pinned to their commits, and local ones named from the root."""
        origin = self.origin
        tokenizer_commit = origin.tokenizer.commit if self.config.model.tokenizer else None
        config = with_settings(self.config, "model", revision=origin.source.commit, tokenizer_revision=tokenizer_commit)
        eval_commit = self.eval_set.commit if self.eval_set else None
        return absolute_paths(with_settings(config, "data", revision=self._train_set.commit, eval_revision=eval_commit))

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must not change when a run resumes: these decide the weights' meaning and the order of the data."""
        return {
            WEIGHTS_KEY: self.origin.check(self.shapes),
            "the model's parameter count": memory.parameter_count(self.shapes),
            "data.train": f"{len(self._train_prompts)} problems ({self._train_set.digest[:12]})",
            "seed": self.config.seed,
            "rl.objective": self.config.rl.objective,
            "rl.prompts_per_step": self.config.rl.prompts_per_step,
            "rl.updates_per_step": self.config.rl.updates_per_step,
        }

    def start(self, resume_from: tuple[Checkpoints, int] | None = None) -> None:
        """Compiles the programs side by side while the weights load. One that cannot compile fails the run now."""
        logging.info("Compiling, and loading the weights")
        with ThreadPoolExecutor() as pool:
            compiling = [pool.submit(program.compile) for _, program in self.programs.lower()]
            self._load_weights(resume_from)
            for future in compiling:
                future.result()

    def _load_weights(self, resume_from: tuple[Checkpoints, int] | None) -> None:
        learner, needs_reference = self.policy.learner, self.config.rl.kl_beta > 0
        first = self.origin.weights(self.shapes) if needs_reference or not resume_from else None
        if needs_reference:
            self.policy.reference = jax.jit(to_compute_dtype, out_shardings=shardings_of(self.shapes))(first)
        if resume_from:
            del first
            learner.restore(resume_from[0].restore(resume_from[1], learner.state_shapes()))
        elif first is not None:
            learner.start(first)

    def rollout(self, step: int) -> list[Group]:
        """Prompts and random draws follow from the seed and the step alone, so a resumed run repeats neither."""
        rl, rollout = self.config.rl, self.config.rollout
        indices = self._order.take((step - 1) * rl.prompts_per_step, rl.prompts_per_step)
        prompts = [self._train_prompts[index] for index in indices]
        seed = (self.config.seed, _TRAINING_STREAM, step)
        return self.collector.collect(prompts, rl.group_size, self._sampling(rollout.temperature), seed)

    def evaluate(self) -> list[Group]:
        """Every evaluation uses the same draws, so that its changes come from the weights."""
        samples, temperature = self.config.eval.samples, self.config.eval.temperature
        if temperature is None:
            temperature = self.config.rollout.temperature if samples > 1 else 0.0
        seed = (self.config.seed, _EVALUATION_STREAM, 0)
        return self.collector.collect(self._eval_prompts, samples, self._sampling(temperature), seed)

    def _sampling(self, temperature: float) -> Sampling:
        rollout = self.config.rollout
        return Sampling(rollout.max_new_tokens, temperature, rollout.top_k, rollout.top_p, rollout.stop)
