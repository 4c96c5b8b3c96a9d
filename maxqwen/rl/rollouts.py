"""The sampler's side of RL. With `rl.max_staleness` above 0 it has a thread, and runs ahead of the trainer."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from maxqwen.config.schema import RLConfig
from maxqwen.data.order import PromptOrder
from maxqwen.data.problems import ProblemSet
from maxqwen.distributed import hosts
from maxqwen.engine import Engine, Sampling
from maxqwen.engine.checksums import Checksums, check_same_weights
from maxqwen.engine.sync import WeightSync, snapshot
from maxqwen.errors import Cancelled, RunError, Stopped
from maxqwen.model import Model
from maxqwen.rl.draw import Rollout, draw_step
from maxqwen.rl.episodes import Group
from maxqwen.rl.play import play
from maxqwen.rl.tasks import Tasks
from maxqwen.train.timer import BusyClock

_TRAINING_STREAM = 0


class _Published(NamedTuple):
    """One version of the weights, on its way from the trainer to the engine."""

    version: int
    weights: Model  # as the engine takes them
    checksums: Checksums  # from the trainer's own weights
    snapshot: Model | None  # as the trainer scores with them, if the trainer will have moved on by then


class Rollouts:
    """Samples the steps in order, each whole on the newest weights at its start. One thread uses the engine."""

    def __init__(
        self,
        engine: Engine,
        sync: WeightSync,
        tasks: Tasks,
        problems: ProblemSet,
        config: RLConfig,
        sampling: Sampling,
        seed: int,
        cancelled: threading.Event,
    ) -> None:
        self._engine = engine
        self._sync = sync
        self._tasks = tasks
        self._problems = problems
        self._config = config
        self._sampling = sampling
        self._seed = seed
        self._cancelled = cancelled
        self._order = PromptOrder(len(problems), seed)
        self._has_thread = config.max_staleness > 0
        self._changed = threading.Condition()
        self._newest: _Published | None = None
        self._loaded_version = -1
        self._evaluation: tuple[Callable[[], Any], Future[Any]] | None = None
        self._ready: deque[Rollout] = deque()
        self._failure: BaseException | None = None
        self._clock = BusyClock()

    @contextmanager
    def running(self, steps: range, position: int) -> Iterator[None]:
        """Samples those steps while the block lasts, from that position in the data."""
        self._next_step = steps.start
        self._steps = steps
        self._position = position
        self._drawn_to = position
        if not self._has_thread:
            yield
            return
        thread = threading.Thread(target=self._keep_working, name="rollouts", daemon=True)
        thread.start()
        try:
            yield
        except BaseException as error:
            # After a fault the thread would wait for other hosts, which know nothing of it yet.
            if hosts.count() == 1 or isinstance(error, Stopped):
                self._stop(thread)
            raise
        self._stop(thread)

    def next(self) -> Rollout:
        """The next step's episodes. Without a thread, they are sampled now."""
        if not self._has_thread:
            assert self._newest
            self._work(self._newest, for_evaluation=False)
        self._wait_for(lambda: bool(self._ready))
        return self._ready.popleft()

    def publish(self, model: Model | None, version: int) -> None:
        """Gives the engine the trainer's weights, which have had `version` steps. A sampler's host has no `model`."""
        with self._changed:
            self._newest = None  # First, so that weights which nobody took are freed before the next are made.
        if not self._has_thread:
            self._engine.unload()
            self._loaded_version = -1
        copy = snapshot(model) if model is not None and self._has_thread else None
        weights, checksums = self._sync.prepare_with_checksums(model, version)
        published = _Published(version, weights, checksums, copy)
        if not self._has_thread:
            self._load(published)
        with self._changed:
            self._newest = published
            self._changed.notify_all()

    def ready(self) -> list[Rollout]:
        """The later steps that are already sampled, on every host."""
        ready = list(self._ready)
        return ready[: min(hosts.gather(len(ready)))]

    def in_flight(self, trained: Rollout) -> list[str]:
        """The problems that were drawn after those of `trained`. Only the leading host knows them."""
        indices = self._order.take(trained.next_prompt, self._drawn_to - trained.next_prompt)
        return [problem.origin for problem in self._problems.pick(indices)]

    def with_newest[T](self, job: Callable[[], T]) -> T:
        """Runs an evaluation with the newest weights in the engine, once the step that is being sampled is done."""
        if not self._has_thread:
            with self._clock.busy():
                return job()
        future: Future[T] = Future()
        with self._changed:
            self._evaluation = job, future
            self._changed.notify_all()
        self._wait_for(future.done)
        return future.result()

    def idle_share(self) -> float:
        """The share of the time since the last call in which the sampler had nothing to do."""
        return self._clock.pop_idle_share()

    def _work(self, published: _Published, *, for_evaluation: bool) -> None:
        with self._clock.busy():
            self._load(published)
            if for_evaluation and self._evaluation:
                job, future = self._evaluation
                self._evaluation = None
                future.set_result(job())
            else:
                self._ready.append(self._sample(published))
        with self._changed:
            self._changed.notify_all()

    def _load(self, published: _Published) -> None:
        if published.version != self._loaded_version:
            self._engine.load(published.weights, published.version)
            check_same_weights(self._engine.checksums(), published.checksums, published.version)
            self._loaded_version = published.version

    def _sample(self, published: _Published) -> Rollout:
        start = time.perf_counter()
        rollout = draw_step(self._play, self._next_step, self._position, self._config, self._sampling.max_new_tokens)
        self._next_step += 1
        self._position = rollout.next_prompt
        rollout.version = published.version
        rollout.snapshot = published.snapshot
        rollout.metrics |= self._engine.metrics() | {"time/rollout": time.perf_counter() - start}
        _check_versions(rollout)
        return rollout

    def _play(self, position: int, count: int, key: tuple[int, ...]) -> list[Group]:
        problems = self._problems.pick(self._order.take(position, count))
        self._drawn_to = position + count
        seed = (self._seed, _TRAINING_STREAM, *key)
        size = self._config.group_size
        return play(self._engine, self._tasks, problems, size, self._sampling, seed, cancelled=self._cancelled)

    # The rest is for the thread.

    def _keep_working(self) -> None:
        try:
            while True:
                self._work_when_hosts_agree()
        except BaseException as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _work_when_hosts_agree(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._cancelled.is_set() or self._has_work())
            newest = self._newest
            for_evaluation = bool(self._evaluation)
        views = hosts.gather([self._cancelled.is_set(), newest and newest.version, for_evaluation], "rollout")
        if any(cancelled for cancelled, _, _ in views):
            raise Cancelled
        if newest and all(view == views[0] for view in views):
            self._work(newest, for_evaluation=for_evaluation)
        else:  # Hosts publish at slightly different moments.
            time.sleep(0.005)

    def _has_work(self) -> bool:
        if not self._newest:
            return False
        is_fresh_enough = self._next_step - 1 - self._newest.version <= self._config.max_staleness
        return bool(self._evaluation) or (is_fresh_enough and self._next_step in self._steps)

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or condition())
            # What was sampled before a failure is still used, so that all hosts meet it at the same step.
            if self._failure and not condition():
                raise self._failure

    def _stop(self, thread: threading.Thread) -> None:
        with self._changed:
            self._cancelled.set()
            self._changed.notify_all()
        # An engine that is waiting for a server does not hear of it.
        thread.join(timeout=30)


def _check_versions(rollout: Rollout) -> None:
    samples = (sample for group in rollout.groups for episode in group for sample in episode.samples)
    versions = {int(version) for sample in samples for version in np.unique(sample.signals["versions"])}
    if others := versions - {-1, rollout.version}:
        raise RunError(f"the sampler used the weights of step {min(others)}, not {rollout.version}: a sync was skipped")
