"""Builds a run's learner, scorer and engine from shapes. They take no device memory until they are given weights."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import jax
from jax.stages import Compiled, Lowered

from maxqwen.distributed import hosts
from maxqwen.distributed.compilation import compiling
from maxqwen.distributed.devices import GIB
from maxqwen.distributed.mesh import batch_shards, shaped_rows
from maxqwen.engine import Engine
from maxqwen.engine.native import NativeEngine
from maxqwen.engine.sync import Route, route_to, staging_mesh
from maxqwen.layers import lora
from maxqwen.model import Model, placed_for_training
from maxqwen.train.engines import HeadStart, build_engine, lower_engine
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

    The engine's caches take the memory that is free, or with `least_caches` only what they need. The engine of
    a `head_start` is used unless the data has since given the run a vision tower.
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
        head_start: HeadStart | None = None,
    ) -> None:
        mesh = placement.trainer
        self.workload = workload
        self.shapes = placed_for_training(workload.with_tower(model), mesh)
        updates = workload.steps * workload.updates_per_step
        chosen = make_optimizer(workload.optimizer, lora.split(self.shapes)[0], updates, workload.own_optimizer)
        self.learner = workload.learner(self.shapes, mesh, chosen)
        self.learner.set_passes(workload.passes.applied_to)
        self.scorer = Scorer(mesh, *workload.scoring, workload.passes)
        # A teacher routes by itself, and with no backward pass it needs none of a pass's settings.
        self.teacher_scorer = Scorer(mesh, temperature=workload.scoring[0])
        self.engine: Engine | None = None
        self.route: Route | None = None
        self._head_start = head_start if head_start and head_start.vision == workload.vision else None
        if needs := workload.sampler:
            if self._head_start:
                self.engine = self._head_start.engine
            else:
                self.engine = build_engine(workload, model, placement, stop_ids, decode, least_caches=least_caches)
            if isinstance(self.engine, NativeEngine) and not least_caches:
                _log.info("%s", self.engine.sizes.describe())
            self.route = route_to(self.engine, staging_mesh(mesh, self.engine.mesh), is_remote=needs.is_remote)

    def lower(self) -> Iterator[tuple[str, Lowered]]:
        """The programs that this host runs, by name."""
        return itertools.chain(self._lower_training(), self._lower_sync(), lower_engine(self.engine))

    def _lower_sync(self) -> Iterator[tuple[str, Lowered]]:
        if self.route and hosts.holds(self.learner.mesh):
            yield "sync", self.route.program.lower(lora.split(self.shapes)[0])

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
        early = self._head_start
        sampling = early.left if early else lower_engine(self.engine)
        programs = itertools.chain(self._lower_training(), self._lower_sync(), sampling, self._lower_checksums())
        with compiling(programs, _PASS_PROGRAMS) as compiled:
            yield
        for program in early.begun if early else ():
            program.result()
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
