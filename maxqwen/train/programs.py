"""Builds a run's learner, scorer and engine from shapes. They take no device memory until they are given weights."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any

import jax
from jax.stages import Compiled, Lowered

from maxqwen.config.schema import RolloutConfig, SyncConfig
from maxqwen.distributed import hosts
from maxqwen.distributed.compilation import compiling
from maxqwen.distributed.devices import GIB, available_bytes
from maxqwen.distributed.mesh import batch_shards, shaped_rows
from maxqwen.engine import Engine
from maxqwen.engine.native import NativeEngine
from maxqwen.engine.sync import Route, route_to, staging_mesh
from maxqwen.errors import UserError
from maxqwen.layers import lora
from maxqwen.model import Model, placed_for_training
from maxqwen.train.memory import bytes_free_for_caches
from maxqwen.train.optimizer import make_optimizer
from maxqwen.train.passes import PassChooser, working_bytes
from maxqwen.train.placement import Placement
from maxqwen.train.scorer import Scorer
from maxqwen.train.workload import Workload

_log = logging.getLogger(__name__)

# The programs that leaner passes make smaller.
_PASS_PROGRAMS = ("gradient", "score", "teacher", "load")


class Programs:
    """A run's learner and scorer and, if it samples, its engine and the route of the weights to it.

    The engine's caches take the memory that is free, or with `least_caches` only what they need.
    """

    def __init__(
        self,
        workload: Workload,
        model: Model,
        placement: Placement,
        stop_ids: tuple[int, ...],
        decode: Callable[[Sequence[int]], str],
        *,
        least_caches: bool = False,
    ) -> None:
        config = workload.config
        mesh = placement.trainer
        model = workload.with_tower(model)
        self.workload = workload
        self.shapes = placed_for_training(model, mesh)
        updates = config.steps * workload.updates_per_step
        chosen = make_optimizer(config.optimizer, lora.split(self.shapes)[0], updates, workload.optimizer)
        self.learner = workload.learner(self.shapes, mesh, chosen)
        self.learner.set_passes(workload.passes.applied_to)
        self.scorer = Scorer(mesh, *workload.scoring, workload.passes)
        # A teacher routes by itself, and with no backward pass it needs none of a pass's settings.
        self.teacher_scorer = Scorer(mesh, temperature=workload.scoring[0])
        self.engine: Engine | None = None
        self.route: Route | None = None
        if needs := workload.sampler:
            arguments = model.architecture, model.execution, placement.sampler, needs.capacity, stop_ids, decode
            device = 0 if least_caches else available_bytes(placement.sampler)
            free_bytes = bytes_free_for_caches(model, workload, placement, device)
            self.engine = _build_engine(config.rollout, config.sync, arguments, free_bytes)
            if isinstance(self.engine, NativeEngine) and not least_caches:
                _log.info("%s", self.engine.sizes.describe())
            self.route = route_to(self.engine, staging_mesh(mesh, self.engine.mesh), is_remote=needs.is_remote)

    def lower(self) -> Iterator[tuple[str, Lowered]]:
        """The programs that this host runs, by name."""
        yield from self._lower_training()
        if self.route and hosts.holds(self.learner.mesh):
            yield "sync", self.route.program.lower(lora.split(self.shapes)[0])
        if self.engine and hosts.holds(self.engine.mesh):
            yield from self.engine.lower()

    def _lower_checksums(self) -> Iterator[tuple[str, Lowered]]:
        """They take no memory to speak of, so a plan leaves them out."""
        if self.route and hosts.holds(self.learner.mesh):
            yield "checksums", self.route.trainers_checksums.lower(lora.split(self.shapes)[0])
        if isinstance(self.engine, NativeEngine) and hosts.holds(self.engine.mesh):
            yield "checksums", self.engine.checksummer.lower(jax.tree.leaves(self.engine.shapes))

    def _lower_training(self) -> Iterator[tuple[str, Lowered]]:
        mesh = self.learner.mesh
        if hosts.holds(mesh):
            batch = shaped_rows(self.workload.example_batch(self.shapes.architecture, batch_shards(mesh)), mesh)
            yield from self.learner.lower(batch)
            if self.workload.scored_weights:
                yield "score", self.scorer.lower(self._scored_shapes(), batch)
            if teacher := self.workload.teacher_shapes(self.shapes):
                shapes = placed_for_training(teacher, mesh, teacher.execution.dtype)
                yield "teacher", self.teacher_scorer.lower(shapes, batch)
            if self.workload.counts_expert_load(batch_shards(mesh)):
                yield "load", self.scorer.lower_expert_load(self.shapes, batch)

    @contextmanager
    def compiling(self, chooser: PassChooser) -> Iterator[None]:
        """Compiles while the `with` block runs, and then falls back to leaner passes until their programs fit.

        All hosts call it together. It may replace `workload` and `scorer`.
        """
        with compiling(itertools.chain(self.lower(), self._lower_checksums()), _PASS_PROGRAMS) as compiled:
            yield
        needed = _pass_bytes(compiled, chooser)
        while chooser.falls_back(needed):
            _log.info("With %s, a pass would not fit. Compiling a leaner one", self.workload.passes)
            self.workload = chooser.workload
            self.learner.set_passes(self.workload.passes.applied_to)
            self.scorer = Scorer(self.learner.mesh, *self.workload.scoring, self.workload.passes)
            with compiling(self._lower_training(), _PASS_PROGRAMS) as compiled:
                pass
            needed = _pass_bytes(compiled, chooser)
        memory = f"; they need {needed / GIB:,.1f} of the {chooser.free_bytes / GIB:,.1f} GiB that are free for them"
        _log.info("Passes use %s%s", self.workload.passes, memory if needed else "")

    def _scored_shapes(self) -> Any:
        kind = self.workload.scored_weights
        if kind == "master":
            return self.shapes
        rounded = placed_for_training(self.shapes, self.learner.mesh, self.shapes.execution.dtype)
        return lora.split(rounded)[1] if kind == "frozen" else rounded


def _pass_bytes(compiled: dict[str, Future[Compiled]], chooser: PassChooser) -> float:
    """The most that a pass needs on any host, or infinity if the compiler refused a program for its memory."""
    needed = 0.0
    for name, future in compiled.items():
        try:
            program = future.result()
            if name in ("gradient", "teacher") and chooser.has_leaner:
                needed = max(needed, working_bytes(program))
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error) or not chooser.has_leaner:
                raise
            needed = math.inf
    return max(hosts.gather(needed))


def _build_engine(rollout: RolloutConfig, sync: SyncConfig, arguments: tuple[Any, ...], free_bytes: float) -> Engine:
    if rollout.engine == "native":
        return NativeEngine(*arguments, free_bytes=free_bytes)  # type: ignore[misc]
    if hosts.count() > 1:
        raise UserError(f"rollout.engine={rollout.engine} needs a trainer in one process; this run has several")
    if rollout.engine == "remote":
        from maxqwen.engine.remote.engine import RemoteEngine

        return RemoteEngine(*arguments, rollout, sync)  # type: ignore[call-arg]
    # Engines that need another project's packages register themselves, so that nothing here imports those.
    [plugin] = entry_points(group="maxqwen.engines", name=rollout.engine)
    return plugin.load()(*arguments)
