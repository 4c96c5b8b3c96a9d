"""Builds the engine that a workload samples with."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import NamedTuple

from jax.stages import Compiled, Lowered

from maxqwen.chat import Renderer
from maxqwen.config.vision import VisionShape
from maxqwen.distributed import hosts
from maxqwen.distributed.compilation import compiling_meanwhile
from maxqwen.distributed.devices import available_bytes
from maxqwen.engine import Engine
from maxqwen.engine.native import NativeEngine
from maxqwen.errors import UserError
from maxqwen.model import Model
from maxqwen.train.memory import bytes_free_for_caches
from maxqwen.train.placement import Placement
from maxqwen.train.workload import Workload


class HeadStart(NamedTuple):
    """An engine that was built before the run's data was read, and how far its programs have come."""

    engine: Engine
    vision: VisionShape | None  # the tower that it was built with
    begun: list[Future[Compiled]]
    left: Iterator[tuple[str, Lowered]]


def build_engine(
    workload: Workload,
    model: Model,
    placement: Placement,
    stop_ids: tuple[int, ...],
    decode: Callable[[Sequence[int]], str],
    *,
    least_caches: bool = False,
) -> Engine:
    """The engine, without weights. Its caches take the memory that is free, or with `least_caches` what they need."""
    needs = workload.sampler
    assert needs
    model = workload.with_tower(model)
    arguments = model.architecture, model.execution, placement.sampler, needs.capacity, stop_ids, decode
    kind = needs.rollout.engine
    if kind == "native":
        device = 0 if least_caches else available_bytes(placement.sampler)
        return NativeEngine(*arguments, free_bytes=bytes_free_for_caches(model, workload, placement, device))
    if hosts.count() > 1:
        raise UserError(f"rollout.engine={kind} needs a trainer in one process; this run has several")
    if kind == "remote":
        from maxqwen.engine.remote.engine import RemoteEngine

        return RemoteEngine(*arguments, needs.rollout, needs.sync)
    # Engines that need another project's packages register themselves, so that nothing here imports those.
    [plugin] = entry_points(group="maxqwen.engines", name=kind)
    return plugin.load()(*arguments)


def lower_engine(engine: Engine | None) -> Iterator[tuple[str, Lowered]]:
    """The engine's programs, if this host runs them."""
    if engine and hosts.holds(engine.mesh):
        yield from engine.lower()


@contextmanager
def head_start(
    workload: Workload, model: Model, placement: Placement, renderer: Renderer
) -> Iterator[HeadStart | None]:
    """Compiles the native engine's programs while the block reads the data. Those of a pass depend on the data.

    Several hosts get no head start. They tune a program together, and each would get as far as its own clock allowed.
    """
    if hosts.count() > 1 or not (workload.sampler and workload.sampler.rollout.engine == "native"):
        yield None
        return
    engine = build_engine(workload, model, placement, renderer.stop_ids, renderer.decode)
    programs = lower_engine(engine)
    with compiling_meanwhile(programs) as begun:
        yield HeadStart(engine, workload.vision, begun, programs)
