"""Evaluates saved models outside a run, with the native engine and no trainer."""

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from maxqwen.chat import Renderer, load_renderer
from maxqwen.config.schema import Config, LoRAConfig
from maxqwen.config.tasks import task_settings
from maxqwen.config.vision import VisionShape
from maxqwen.data.problems import ProblemSet
from maxqwen.distributed import hosts
from maxqwen.distributed.mesh import SAMPLER_RULES, build_mesh, check_divides, describe
from maxqwen.engine import Engine
from maxqwen.engine.lockstep import LockstepEngine
from maxqwen.engine.native import NativeEngine
from maxqwen.errors import UserError
from maxqwen.rl.episodes import Group
from maxqwen.rl.evaluation import evaluate
from maxqwen.rl.evaluation.subject import model_to_compare, run_on_own_sets
from maxqwen.rl.rollouts import Rollouts
from maxqwen.rl.sets import SetLoader, needed_tower
from maxqwen.rl.tasks import Task, concerning, open_tasks
from maxqwen.rl.workload import capacity
from maxqwen.train.placement import configured_model
from maxqwen.train.resumed_images import as_trained
from maxqwen.train.saved import SavedModel, check_fits, find_model
from maxqwen.train.tower import check_tower_divides, image_reader

_log = logging.getLogger(__name__)

# Each evaluation set's name, and a group of episodes for each of its problems.
Results = dict[str, list[Group]]


@dataclass(frozen=True)
class _Candidate:
    """A model to score, with the problems that fit the prompt limit under its tokenizer."""

    name: str
    saved: SavedModel
    renderer: Renderer
    tasks: dict[str, Task]
    sets: list[ProblemSet]
    vision: VisionShape | None


def evaluate_saved(config: Config, against: str | None = None) -> list[Results]:
    """Returns the episodes of the model at `model.path`, and then those of `against` on the same problems.

    `against` names any saved model, or is "base" for the model that the first began from.
    """
    if not config.data.eval_sources:
        raise UserError("data.eval is null, so there is nothing to evaluate on")
    saved = find_model(config.model, config.seed)
    models = [(config.model.path, saved)]
    if against is not None:
        models.append((against, model_to_compare(against, saved, config.seed)))
    run = run_on_own_sets(config, saved)  # It decides for both models, which must see the same prompts.
    candidates = [_prepare(config, name, model, run) for name, model in models]
    sets = [_shared_problems(versions) for versions in zip(*(each.sets for each in candidates), strict=True)]
    results = []
    for candidate, *own in zip(candidates, *sets, strict=True):
        results.append(_play(config, candidate, own))
        gc.collect()  # An engine refers to itself, and its arrays must leave the devices before the next model comes.
    return results


def episode_records(results: Sequence[Results], names: Sequence[str]) -> list[Mapping[str, object]]:
    """Returns every episode as a line for `--completions`. In a comparison, each has the name of its model."""
    return [
        {"set": set_name} | episode.record() | ({"model": name} if len(results) > 1 else {})
        for name, result in zip(names, results, strict=True)
        for set_name, groups in result.items()
        for group in groups
        for episode in group
    ]


def _prepare(config: Config, name: str, saved: SavedModel, run: Path | None) -> _Candidate:
    renderer = load_renderer(saved.origin.tokenizer)
    images = image_reader(config.images, saved.origin, renderer, keeps_size=True)
    if run:
        images = as_trained(images, run)
    vocab_size = saved.origin.architecture.vocab_size
    tasks = open_tasks(task_settings(config), renderer, vocab_size, images=images, has_teacher=config.teacher.is_given)
    sets: list[ProblemSet] = []
    loaders = {task.name: SetLoader(task, config.eval.limit) for task in tasks.values()}
    for task in tasks.values():
        with concerning(task.name):
            sets += loaders[task.name].evaluation_sets(task.data.revision, loaders.values()).values()
    if not sets:
        raise UserError("there is nothing to evaluate on: no task has an evaluation set. Set tasks.NAME.eval")
    return _Candidate(name, saved, renderer, tasks, sets, needed_tower(images))


def _shared_problems(versions: Sequence[ProblemSet]) -> list[ProblemSet]:
    """Returns each model's version of one set, with the problems that all can take. Only the leading host holds any."""
    first = versions[0]
    origins = set.intersection(*({problem.origin for problem in version} for version in versions))
    shared = [[problem for problem in version if problem.origin in origins] for version in versions]
    size = hosts.from_leader(len(shared[0]))
    if not size:
        raise UserError(f"no prompt of {first.name} is within data.max_prompt_tokens for both models")
    if size < max(map(len, versions)):
        _log.warning("%s is scored on the %d problems whose prompts both models can take", first.name, size)
    return [replace(first, size=size, problems=own) for own in shared]


def _play(config: Config, candidate: _Candidate, sets: Sequence[ProblemSet]) -> Results:
    native = _build_engine(config, candidate, max(map(len, sets)))
    weights, step = candidate.saved.weights(native.shapes)
    _log.info("Scoring %s", candidate.saved.description)
    native.load(weights, step)
    engine: Engine = LockstepEngine(native) if hosts.count() > 1 else native
    return evaluate(Rollouts(engine, candidate.tasks), sets, config.eval, config.rollout, config.seed)


def _build_engine(config: Config, candidate: _Candidate, problems: int) -> NativeEngine:
    saved = candidate.saved
    architecture = saved.origin.architecture
    rollout = config.rollout
    devices = jax.devices()
    trained = configured_model(config.model, saved.lora or LoRAConfig(), architecture, devices[0].platform).execution
    execution = replace(trained, quantization=None, vision=candidate.vision)
    mesh = build_mesh(rollout.mesh, devices, "rollout.mesh")
    check_divides(architecture, mesh, SAMPLER_RULES, "rollout.mesh")
    if candidate.vision:
        check_tower_divides(candidate.vision, mesh, trains=False, key="rollout.mesh")
    episodes = problems * config.eval.samples
    slots = rollout.slots or min(256, episodes)
    # Without drafts, which change no result, so that a model with no MTP layer can be compared.
    sizes = replace(capacity(rollout, task_settings(config).values(), slots, episodes), draft_tokens=0)
    renderer = candidate.renderer
    engine = NativeEngine(architecture, execution, mesh, sizes, renderer.stop_ids, renderer.decode)
    check_fits(engine, candidate.name, "Lower rollout.slots, or split it with rollout.mesh")
    _log.info("Model: %s, %s, with the native engine on %s", candidate.name, execution.dtype, describe(mesh))
    return engine
