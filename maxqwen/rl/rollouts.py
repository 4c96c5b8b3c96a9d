"""The sampler's side of the loop. With `rl.max_staleness` above 0 it has a thread, and runs ahead of the trainer."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from maxqwen.distributed import hosts
from maxqwen.engine.checksums import Checksums, check_same_weights
from maxqwen.errors import Cancelled, RunError
from maxqwen.model import Model
from maxqwen.rl.collect import Collector
from maxqwen.rl.feed import Feed, Rollout


class Published(NamedTuple):
    version: int
    weights: Model  # as the engine takes them
    witness: Model | None  # as the trainer scores with them
    checksums: Checksums  # from the trainer's own weights


class Rollouts:
    """Steps are sampled in order, each whole on the newest weights at its start. One thread uses the engine."""

    def __init__(self, collector: Collector, feed: Feed, max_staleness: int, last_step: int) -> None:
        self._engine, self._cancelled, self._feed = collector.engine, collector.cancelled, feed
        self._max_staleness, self._last_step = max_staleness, last_step
        self._changed = threading.Condition()
        self._newest: Published | None = None
        self._errand: tuple[Callable[[], Any], Future[Any]] | None = None
        self._ready: deque[Rollout] = deque()
        self._failure: BaseException | None = None
        self._next_step, self._loaded = 1, -1
        self._clock = _BusyClock()

    @contextmanager
    def running(self, first_step: int) -> Iterator[None]:
        self._next_step, self._failure = first_step, None
        if not self._max_staleness:
            yield
            return
        thread = threading.Thread(target=self._keep_working, name="rollouts", daemon=True)
        thread.start()
        try:
            yield
        except BaseException:
            if hosts.count() > 1:
                raise  # The thread would wait for other hosts, which know nothing of this yet.
            self._stop(thread)
            raise
        self._stop(thread)

    def publish(self, prepare: Callable[[], Published]) -> None:
        with self._changed:
            self._newest = None  # first, so that weights which nobody took are freed before the next are made
        if not self._max_staleness:
            self._engine.unload()
            self._loaded = -1
        published = prepare()
        if not self._max_staleness:
            self._load(published)
        with self._changed:
            self._newest = published
            self._changed.notify_all()

    def next(self) -> Rollout:
        if not self._max_staleness:
            assert self._newest
            self._work(self._newest, errand=False)
        self._wait_for(lambda: bool(self._ready))
        return self._ready.popleft()

    def ready(self) -> list[Rollout]:
        """The later steps that are already sampled, on every host."""
        ready = list(self._ready)
        return ready[: min(hosts.gather(len(ready)))]

    def with_newest[T](self, errand: Callable[[], T]) -> T:
        """Runs `errand` with the newest weights in the engine, once the step that is being sampled is done."""
        if not self._max_staleness:
            with self._clock.busy():
                return errand()
        future: Future[T] = Future()
        with self._changed:
            self._errand = errand, future
            self._changed.notify_all()
        self._wait_for(future.done)
        return future.result()

    def idle_share(self) -> float:
        """The sampler's, since the last call."""
        return self._clock.pop_idle_share()

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or condition())
            # What was sampled before a failure is still used, so that all hosts meet it at the same step.
            if self._failure and not condition():
                raise self._failure

    def _keep_working(self) -> None:
        try:
            while True:
                self._work(*self._agree_on_work())
        except BaseException as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _agree_on_work(self) -> tuple[Published, bool]:
        def has_work() -> bool:
            if not self._newest:
                return False
            fresh_enough = self._next_step - 1 - self._newest.version <= self._max_staleness
            return bool(self._errand) or (fresh_enough and self._next_step <= self._last_step)

        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._cancelled.is_set() or has_work())
                newest, errand = self._newest, bool(self._errand)
            views = hosts.gather([self._cancelled.is_set(), newest and newest.version, errand], "rollout")
            if any(cancelled for cancelled, _, _ in views):
                raise Cancelled
            # Hosts publish at slightly different moments.
            if newest and all(view == views[0] for view in views):
                return newest, errand
            time.sleep(0.005)

    def _work(self, weights: Published, errand: bool) -> None:
        with self._clock.busy():
            self._load(weights)
            if errand and self._errand:
                (function, future), self._errand = self._errand, None
                future.set_result(function())
            else:
                self._ready.append(self._sample(weights))
        with self._changed:
            self._changed.notify_all()

    def _load(self, published: Published) -> None:
        if published.version != self._loaded:
            self._engine.load(published.weights, published.version)
            check_same_weights(self._engine.checksums(), published.checksums, published.version)
            self._loaded = published.version

    def _sample(self, weights: Published) -> Rollout:
        start = time.perf_counter()
        rollout = self._feed.sample(self._next_step)
        self._next_step += 1
        rollout.version, rollout.witness = weights.version, weights.witness
        rollout.metrics |= self._engine.metrics() | {"time/rollout": time.perf_counter() - start}
        samples = (sample for group in rollout.groups for episode in group for sample in episode.samples)
        versions = {int(version) for sample in samples for version in np.unique(sample.versions)}
        if others := versions - {-1, weights.version}:
            raise RunError(
                f"the sampler used the weights of step {min(others)}, not {weights.version}: a sync was skipped"
            )
        return rollout

    def _stop(self, thread: threading.Thread) -> None:
        with self._changed:
            self._cancelled.set()
            self._changed.notify_all()
        # An engine that is waiting for a server does not hear of it.
        thread.join(timeout=30)
        if not thread.is_alive():
            self._cancelled.clear()


class _BusyClock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds, self._is_busy, self._since = {True: 0.0, False: 0.0}, False, time.perf_counter()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._switch(True)
        try:
            yield
        finally:
            self._switch(False)

    def pop_idle_share(self) -> float:
        self._switch(None)
        with self._lock:
            seconds, self._seconds = self._seconds, {True: 0.0, False: 0.0}
        return seconds[False] / (sum(seconds.values()) or 1)

    def _switch(self, is_busy: bool | None) -> None:
        with self._lock:
            now = time.perf_counter()
            self._seconds[self._is_busy] += now - self._since
            self._is_busy, self._since = self._is_busy if is_busy is None else is_busy, now
