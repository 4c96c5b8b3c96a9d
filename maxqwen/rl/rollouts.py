"""The sampler's side of RL. With `rl.max_staleness` above 0 it has a thread, and runs ahead of the trainer.

`Rollouts._play` is the loop. It waits for the groups of one step, and if the engine can load weights midway, it
meanwhile takes new weights and gives the free slots to the problems that come next in the data.
"""

import itertools
import math
import operator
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
from maxqwen.rl.episodes import Group, staleness_metrics, survivors
from maxqwen.rl.parity import ENOUGH_TOKENS, Check, ParityChecks
from maxqwen.rl.play import Player, Seed
from maxqwen.rl.tasks import Tasks
from maxqwen.train.timer import BusyClock

# The second entry of a seed. Evaluation has 1.
_STEP_STREAM = 0
_POSITION_STREAM = 2
_PROBE_STREAM = 3

_PROBE = -1  # the number of a group that is sampled only for a parity check; the others have their positions
_EPISODES_PER_SLOT = 1.5  # A slot that comes free must find a prompt waiting.
# An evaluation's are no step's. What happened to servers in the meantime is still logged.
_WORK_METRICS = ("rollout/prefill_tokens", "rollout/preemptions", "rollout/accepted_tokens")
# How two readings of an engine's metric become one, if not by their sum.
_JOINS: dict[str, Callable[[float, float], float]] = {
    "rollout/accepted_tokens": lambda earlier, later: later or earlier,
    "rollout/servers": lambda _, later: later,
    "sync/transfer_seconds": max,
}


class _Published(NamedTuple):
    """One version of the weights, on its way from the trainer to the engine."""

    version: int
    weights: Model  # as the engine takes them
    checksums: Checksums  # from the trainer's own weights
    snapshot: Model | None  # as the trainer scores with them, if the trainer will have moved on by then


class _Agreement(NamedTuple):
    """What all hosts have heard from their trainers."""

    has_newest: bool  # The engine has the weights that were published last.
    wants_evaluation: bool


class Rollouts:
    """Hands the trainer its steps in order, each with its own problems. One thread uses the engine."""

    def __init__(
        self,
        engine: Engine,
        sync: WeightSync,
        tasks: Tasks,
        problems: ProblemSet,
        config: RLConfig,
        sampling: Sampling,
        slots: int,
        seed: int,
        cancelled: threading.Event,
    ) -> None:
        self._engine = engine
        self._sync = sync
        self._problems = problems
        self._config = config
        self._sampling = sampling
        self._slots = slots
        self._seed = seed
        self._cancelled = cancelled
        self._order = PromptOrder(len(problems), seed)
        self._has_thread = config.max_staleness > 0
        self._steps_overlap = self._has_thread and engine.loads_midway
        self._player = Player(engine, tasks, sampling, cancelled=cancelled, repeatable=not self._has_thread)
        self._checks = ParityChecks(versions=2 if self._steps_overlap else 1)
        self._loaded_version = -1
        self._opened_under: dict[int, int] = {}  # the loaded version, by the position of a group
        self._engine_metrics: dict[str, float] = {}  # that no step has logged yet
        self._clock = BusyClock()
        # What the two threads tell each other.
        self._changed = threading.Condition()
        self._newest: _Published | None = None
        self._evaluation: tuple[Callable[[], Any], Future[Any]] | None = None
        self._ready: deque[Rollout] = deque()
        self._failure: BaseException | None = None

    # The trainer's side.

    @contextmanager
    def running(self, steps: range, position: int) -> Iterator[None]:
        """Samples those steps while the block lasts, from that position in the data."""
        self._steps = steps
        self._step = steps.start  # the first that has not been sampled to its end
        self._position = position  # of that step's first problem
        self._opened_to = position
        thread = threading.Thread(target=self._keep_working, name="rollouts", daemon=True)
        if self._has_thread:
            thread.start()
        try:
            yield
        except BaseException as error:
            # After a fault the thread would wait for other hosts, which know nothing of it yet.
            if hosts.count() == 1 or isinstance(error, Stopped):
                self._stop(thread)
            raise
        else:
            self._stop(thread)
        finally:
            self._player.close()

    def next(self) -> Rollout:
        """The next step's episodes. Without a thread, they are sampled now."""
        if not self._has_thread:
            with self._clock.busy():
                self._load(self._newest)
                self._sample_step()
                self._newest = None
                self._unload()  # The update needs the memory.
        self._wait_for(lambda: bool(self._ready))
        return self._ready.popleft()

    def due_checks(self) -> list[Check]:
        """The parity checks that have come up, for this step and later ones. Every host gets the same."""
        due = self._checks.due
        count = max(hosts.gather(len(due)))
        self._wait_for(lambda: len(due) >= count)
        return [due.popleft() for _ in range(count)]

    def publish(self, model: Model | None, version: int) -> None:
        """Gives the engine the trainer's weights, which have had `version` steps. A sampler's host has no `model`."""
        with self._changed:
            self._newest = None  # First, so that weights which nobody took are freed before the next are made.
        copy = snapshot(model) if model is not None and self._has_thread else None
        weights, checksums = self._sync.prepare_with_checksums(model, version)
        published = _Published(version, weights, checksums, copy)
        if not self._has_thread:
            self._load(published)
        with self._changed:
            self._newest = published
            self._changed.notify_all()

    def in_flight(self, trained: Rollout) -> list[str]:
        """The problems that were drawn after those of `trained`. Only the leading host knows them."""
        indices = self._order.take(trained.next_prompt, self._opened_to - trained.next_prompt)
        return [problem.origin for problem in self._problems.pick(indices)]

    def with_newest[T](self, job: Callable[[], T]) -> T:
        """Runs an evaluation with the newest weights in the engine, once the episodes in flight have ended."""
        if not self._has_thread:
            with self._clock.busy():
                self._load(self._newest)
                result = self._evaluate(job)
                # The next step must not find its caches. Other engines keep none, and a server's load is a transfer.
                if self._engine.loads_midway:
                    self._unload()
                return result
        future: Future[T] = Future()
        with self._changed:
            self._evaluation = job, future
            self._changed.notify_all()
        self._wait_for(future.done)
        return future.result()

    def idle_share(self) -> float:
        """The share of the time since the last call in which the sampler had nothing to do."""
        return self._clock.pop_idle_share()

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or condition())
            # What was sampled before a failure is still used, so that all hosts meet it at the same step.
            if self._failure and not condition():
                raise self._failure

    def _stop(self, thread: threading.Thread) -> None:
        if thread.is_alive():
            self._cancelled.set()
            self._notify()
            # An engine that is waiting for a server does not hear of it.
            thread.join(timeout=30)

    # The sampler's side.

    def _sample_step(self) -> None:
        start = time.perf_counter()
        rollout = draw_step(self._play, self._step, self._position, self._config, self._sampling.max_new_tokens)
        positions = range(self._position, rollout.next_prompt)
        if self._has_thread:
            rollout.check = self._checks.of_step(positions, rollout.groups) or self._probe(rollout)
        for position in positions:
            del self._player.groups[position]
        self._read_engine_metrics()
        rollout.metrics |= self._engine_metrics | staleness_metrics(rollout.groups, self._step - 1)
        rollout.metrics["time/rollout"] = time.perf_counter() - start
        self._engine_metrics = {}
        self._step += 1
        self._position = rollout.next_prompt
        self._ready.append(rollout)

    def _play(self, position: int, count: int, key: tuple[int, ...]) -> list[Group]:
        """The groups of `count` problems from `position` on, which may have been opened during an earlier step."""
        wanted = range(position, position + count)
        if not self._steps_overlap:
            self._open([(self._seed, _STEP_STREAM, *key, number) for number in range(count)])
        while not self._player.have_ended(wanted):
            self._advance(wanted.stop)
        groups = [self._player.ended(each) for each in wanted]
        for each, group in zip(wanted, groups, strict=True):
            _check_versions(group, self._opened_under.pop(each), self._loaded_version)
        return groups

    def _advance(self, wanted_to: int) -> None:
        """One round of sampling, while the current step needs the problems before that position."""
        if self._steps_overlap:
            agreement = self._follow_trainer()
            # If no step draws more than its share, these are the later steps' problems. If one does, some of them go
            # to an earlier step, for which they are only fresher.
            later_steps = 0 if agreement.wants_evaluation else self._last_allowed(self._loaded_version) - self._step
            self._fill_slots(wanted_to + later_steps * self._config.prompts_per_step)
        self._player.advance()

    def _last_allowed(self, version: int) -> int:
        """The last step that may be trained on what that version samples."""
        return min(version + 1 + self._config.max_staleness, self._steps.stop - 1)

    def _fill_slots(self, limit: int) -> None:
        """Opens the next problems before that position, as many as the engine will soon have room for."""
        player = self._player
        size = self._config.group_size
        # Episodes that wait for their environments leave their slots to others, up to a point.
        room = min(
            _EPISODES_PER_SLOT * self._slots - player.starting - player.sampling,
            2 * max(self._slots, self._config.prompts_per_step * size) - player.open_episodes,
        )
        if positions := range(self._opened_to, min(limit, self._opened_to + math.ceil(room / size))):
            # Under resampling it is not known yet which step a problem will be for.
            self._open([(self._seed, _POSITION_STREAM, position) for position in positions])

    def _open(self, seeds: list[Seed]) -> None:
        """Opens the next problems in the data, one for each seed."""
        first = self._opened_to
        self._opened_to += len(seeds)
        self._opened_under |= dict.fromkeys(range(first, self._opened_to), self._loaded_version)
        problems = self._problems.pick(self._order.take(first, len(seeds)))
        self._player.open(first, problems, self._config.group_size, seeds)

    def _probe(self, rollout: Rollout) -> Check:
        """For a step that offers the parity check too little: samples the start of its first episode's turn again."""
        sample = survivors(rollout.groups)[0][0].samples[0]
        prompt = sample.tokens[: np.argmax(sample.scored)].tolist()
        seed = (self._seed, _PROBE_STREAM, self._step)
        check = None
        while not check:  # The weights soon stop changing, since the trainer needs this step.
            self._player.open_bare(_PROBE, prompt, self._config.group_size, seed, ENOUGH_TOKENS)
            while not self._player.have_ended([_PROBE]):
                self._advance(rollout.next_prompt)
            check = self._checks.of_probe(self._player.ended(_PROBE))
            del self._player.groups[_PROBE]
        return check

    def _evaluate[T](self, job: Callable[[], T]) -> T:
        while self._player.open_episodes:
            self._player.advance()
        self._read_engine_metrics()
        result = job()
        self._read_engine_metrics(without=_WORK_METRICS)
        return result

    def _load(self, published: _Published | None) -> None:
        assert published, "no weights were published"
        if published.version == self._loaded_version:
            return
        if self._has_thread:
            self._checks.hold(published.version, published.snapshot, self._steps_in_flight())
            self._notify()
        self._engine.load(published.weights, published.version)
        check_same_weights(self._engine.checksums(), published.checksums, published.version)
        self._loaded_version = published.version

    def _unload(self) -> None:
        self._engine.unload()
        self._loaded_version = -1

    def _steps_in_flight(self) -> Iterator[dict[int, Group]]:
        for positions in itertools.batched(range(self._position, self._opened_to), self._config.prompts_per_step):
            yield {position: self._player.ended(position) for position in positions}

    def _read_engine_metrics(self, without: tuple[str, ...] = ()) -> None:
        earlier = self._engine_metrics
        for name, value in self._engine.metrics().items():
            if name not in without:
                earlier[name] = _JOINS.get(name, operator.add)(earlier.get(name, 0), value)

    # The thread.

    def _keep_working(self) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._cancelled.is_set() or self._has_work())
                with self._clock.busy():
                    self._work()
                self._notify()
        except BaseException as error:
            self._failure = error
            self._notify()

    def _has_work(self) -> bool:
        if self._player.open_episodes:
            return True
        newest = self._newest
        return newest is not None and (bool(self._evaluation) or self._step <= self._last_allowed(newest.version))

    def _work(self) -> None:
        agreement = self._follow_trainer()
        if agreement.wants_evaluation and self._evaluation:
            job, future = self._evaluation
            self._evaluation = None
            future.set_result(self._evaluate(job))
        elif self._player.open_episodes or agreement.has_newest:
            self._sample_step()
        else:  # Hosts publish at slightly different moments.
            time.sleep(0.005)

    def _follow_trainer(self) -> _Agreement:
        """Loads the newest weights, if every host has them."""
        with self._changed:
            newest = self._newest
            own = [self._cancelled.is_set(), newest and newest.version, bool(self._evaluation)]
        views = hosts.gather(own, "rollout")
        if any(cancelled for cancelled, _, _ in views):
            raise Cancelled
        if not newest or any(view != views[0] for view in views):
            return _Agreement(has_newest=False, wants_evaluation=False)
        self._load(newest)
        return _Agreement(has_newest=True, wants_evaluation=bool(own[2]))

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()


def _check_versions(group: Group, oldest: int, newest: int) -> None:
    """Only weights that were loaded while the group was open may have touched it."""
    versions = {episode.version for episode in group if episode.version is not None}
    versions |= {int(sample.signals["versions"].max()) for episode in group for sample in episode.samples}
    if others := versions.difference(range(oldest, newest + 1)):
        raise RunError(f"the sampler used the weights of step {min(others)}, not {oldest}: a sync was skipped")
