"""The sampler's side of RL: it plays a step's episodes, and gives the engine the trainer's weights.

`next` is a step, `play` is a batch of groups and `_advance` is one round of sampling. On several hosts, all make the
same calls. Each plays its share of the groups, and all learn of every episode that ends.
"""

import asyncio
import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import jax

from maxqwen.config.schema import RLConfig
from maxqwen.data.columns import Problem
from maxqwen.distributed import hosts
from maxqwen.engine import Engine, Request, Sampling
from maxqwen.engine.checksums import Checksums, check_same_weights
from maxqwen.engine.sync import Route, send_weights
from maxqwen.envs import calls, loop
from maxqwen.errors import Cancelled
from maxqwen.model import Model
from maxqwen.rl import dapo
from maxqwen.rl.curriculum import Mix, after_playing, problems_of, resumed, retirement_metrics
from maxqwen.rl.environment import TokenEnvironment
from maxqwen.rl.episodes import Episode, Group, Rollout, check_versions
from maxqwen.rl.metrics import rollout_metrics, staleness_metrics
from maxqwen.rl.objectives import OBJECTIVES
from maxqwen.rl.outages import is_outage
from maxqwen.rl.play import Asked, Ended, Inbox, Place, Seed, play_episode, requests_for
from maxqwen.rl.tasks import Task
from maxqwen.train.report import SAMPLES_SHOWN
from maxqwen.train.timer import BusyClock

STEP_STREAM = 0  # The second entry of a seed. Evaluation has 1, and `AsyncRollouts` 2 and 3.

_POLL_SECONDS = 0.02
# An evaluation's are no step's. What happened to servers in the meantime is still logged.
_WORK_METRICS = ("rollout/prefill_tokens", "rollout/preemptions", "rollout/accepted_tokens", "rollout/encoded_images")
# How two readings of an engine's metric become one, if not by their sum.
_JOINS: dict[str, Callable[[float, float], float]] = {
    "rollout/accepted_tokens": lambda earlier, later: later or earlier,
    "rollout/servers": lambda _, later: later,
    "sync/transfer_seconds": max,
}


class Training(NamedTuple):
    """What a run's steps are drawn from, and how its weights reach the engine."""

    mix: Mix
    config: RLConfig
    sampling: Sampling
    slots: int
    seed: int
    route: Route
    has_teacher: bool = False  # Then a group of equal rewards teaches something too.


class Published(NamedTuple):
    """One version of the weights, on its way from the trainer to the engine."""

    version: int
    weights: Model  # as the engine takes them
    checksums: Checksums  # from the trainer's own weights
    snapshot: Model | None = None  # as the trainer scores with them, if the trainer will have moved on by then


type OpenGroup = list[Episode | None]  # a group, in which None stands for an episode that is still open


class Rollouts:
    """Plays groups of episodes with an engine. Inside `running`, it hands the trainer its steps in order."""

    def __init__(self, engine: Engine, tasks: Mapping[str, Task], cancelled: threading.Event | None = None) -> None:
        self._engine = engine
        self._tasks = tasks
        self._limits = next(iter(tasks.values())).config  # Tasks differ only in its `name` and `max_turns`.
        self._cancelled = cancelled or threading.Event()
        self._clock = BusyClock()
        self._newest: Published | None = None
        self._loaded_version = -1
        self._engine_metrics: dict[str, float] = {}  # that no step has logged yet
        # Of all hosts.
        self._serials = itertools.count()
        self._group_numbers = itertools.count()
        self._open: dict[int, tuple[OpenGroup, int]] = {}  # where each open episode goes when it ends, by its serial
        self._starting = 0  # episodes whose group's resets are not all done
        self._awaiting_engine = 0  # episodes, as `_end_round` last counted them
        self._can_repeat = True
        # Of this host.
        self._inbox: Inbox = SimpleQueue()  # the one way from the episodes to this object
        self._coroutines: set[asyncio.Task[None]] = set()  # which only the event loop touches
        self._own: set[int] = set()  # the serials of its open episodes
        self._resetting: set[tuple[int, int]] = set()  # the group and serial of those that have sent nothing yet
        # A turn passes through these in order.
        self._held: list[Asked] = []  # until its group's resets are done
        self._requests: list[Request] = []  # that the engine does not have yet
        self._waiting: dict[tuple[int, int], Asked] = {}  # by the request and sample that will answer it
        self._ended: dict[int, Episode] = {}  # by serial, until the other hosts are told

    # Steps.

    @contextmanager
    def running(
        self, training: Training, steps: range, position: int, outages: int = 0, curriculum: Any = None
    ) -> Iterator[None]:
        """Samples those steps while the block lasts, from where a checkpoint left the data and the `outages`."""
        self._training = training
        self._curriculum = resumed(training.mix, training.config, position, curriculum)
        self._step = steps.start  # the first that has not been sampled to its end
        self._position = position  # of that step's first problem
        self._last_step = steps.stop - 1
        self._outages = outages  # steps in a row
        try:
            yield
        finally:
            self._close_episodes()

    def next(self) -> Rollout:
        """Samples the next step's episodes, with the weights that were published last, and then unloads the engine."""
        with self._clock.busy():
            self._load(self._newest)  # `publish` has done so, unless an evaluation came between.
            rollout = self._draw_step()
            self._newest = None
            self._unload()  # The update needs the memory.
        return rollout

    def publish(self, model: Model | None, version: int) -> None:
        """Gives the engine the trainer's weights, which have had `version` steps. A sampler's host has no `model`."""
        self._newest = None  # First, so that weights which nobody took are freed before the next are made.
        self._newest = Published(version, *send_weights(self._training.route, model, version))
        self._load(self._newest)

    def with_newest[T](self, job: Callable[[], T]) -> T:
        """Runs an evaluation, which calls `play`, with the newest weights in the engine."""
        with self._clock.busy():
            self._load(self._newest)
            result = self._outside_steps(job)
            # The next step must not find its caches. Other engines keep none, and a server's load is a transfer.
            if self._engine.loads_midway:
                self._unload()
        return result

    def in_flight(self, trained: Rollout) -> list[str]:
        """The problems that were drawn after those of `trained`, of which there are none here."""
        return []

    def pop_idle_share(self) -> float:
        """The share of the time since the last call in which the sampler had nothing to do."""
        return self._clock.pop_idle_share()

    def _draw_step(self) -> Rollout:
        start = time.perf_counter()
        config = self._training.config
        groups = self._play_from(self._position, config.prompts_per_step, (self._step,))
        # No later step would find out that an outage in the last one does not pass.
        rides_out = self._outages < self._limits.outage_steps and self._step < self._last_step
        # The metrics are of this first draw alone, which is a fair sample of the data.
        metrics = rollout_metrics(groups, rides_out=rides_out, has_teacher=self._training.has_teacher)
        self._outages = self._outages + 1 if is_outage(groups) else 0
        rollout = Rollout(groups, metrics, self._position + len(groups), self._outages)
        if OBJECTIVES[config.objective].resamples and not (rollout.is_outage or self._training.has_teacher):
            dapo.resample(rollout, self._play_from, self._step, config.max_resamples)
        if OBJECTIVES[config.objective].penalises_length and not rollout.is_outage:
            dapo.penalise_length(rollout, self._training.sampling.max_new_tokens, config.overlong_tokens)
        self._end_step(rollout)
        rollout.metrics["time/rollout"] = time.perf_counter() - start
        return rollout

    def _end_step(self, rollout: Rollout) -> None:
        self._read_engine_metrics()
        rollout.metrics |= self._engine_metrics | staleness_metrics(rollout.groups, self._step - 1)
        rollout.metrics |= retirement_metrics(self._training.mix, self._training.config, self._curriculum)
        rollout.curriculum = self._curriculum
        self._engine_metrics = {}
        self._step += 1
        self._position = rollout.next_prompt

    def _play_from(self, position: int, count: int, key: tuple[int, ...]) -> list[Group]:
        """The groups of `count` problems from that position in the data. `key` sets their random numbers apart."""
        training = self._training
        problems = self._upcoming(range(position, position + count))
        groups = self.play(problems, training.config.group_size, training.sampling, (training.seed, STEP_STREAM, *key))
        for group in groups:
            check_versions(group, self._loaded_version, self._loaded_version)
        self._curriculum = after_playing(training.mix, training.config, self._curriculum, groups)
        return groups

    def _upcoming(self, positions: range) -> list[Problem]:
        """The problems at those positions in the data. Only the leading host has them."""
        curriculum = self._curriculum
        return problems_of(self._training.mix, [curriculum.upcoming[at - curriculum.position] for at in positions])

    # Groups.

    def play(
        self, problems: Sequence[Problem], size: int, sampling: Sampling, seed: Seed, *, keep_samples: bool = True
    ) -> list[Group]:
        """Plays `size` episodes to their end for each of the leading host's problems. Every host gets them all."""
        seeds = ((*seed, number) for number in itertools.count())
        groups = self._open_groups(problems, size, sampling, seeds, keep_samples=keep_samples)
        try:
            while self._open:
                # The engine's last bits follow its batches, so the first turns wait until every reset is done.
                self._advance(waits_for_resets=self._can_repeat)
        except BaseException:
            self._close_episodes()
            raise
        return list(map(ended, groups))

    def _open_groups(
        self,
        problems: Sequence[Problem],
        size: int,
        sampling: Sampling,
        seeds: Iterable[Seed],
        *,
        keep_samples: bool = True,
    ) -> list[OpenGroup]:
        """Starts `size` episodes for each of the leading host's problems. They run on the event loop."""
        if hosts.count() > 1:
            with ThreadPoolExecutor() as pool:
                problems = list(pool.map(lambda each: each.to_send(self._tasks[each.task_name].images), problems))
        groups: list[OpenGroup] = []
        for problem, seed in zip(hosts.from_leader(list(problems), "rollout"), seeds, strict=False):
            task = self._tasks[problem.task_name]
            is_shown = keep_samples or len(groups) < SAMPLES_SHOWN
            group, places = self._new_group(size, seed, sampling)
            groups.append(group)
            for place in places:
                environment = TokenEnvironment(task, problem, keep_samples=keep_samples, is_shown=is_shown)
                loop.spawn(play_episode(environment, place, self._inbox), self._coroutines, self._inbox.put)
        if self._awaiting_engine:  # The engine is at work, and its next step can take these too.
            self._read_inbox()
        return groups

    def _new_group(self, size: int, seed: Seed, sampling: Sampling) -> tuple[OpenGroup, list[Place]]:
        """A group, and the places in it that this host must fill: all of them or none, since hosts take turns."""
        number = next(self._group_numbers)
        group: OpenGroup = [None] * size
        places = [Place(next(self._serials), number, member, seed, sampling) for member in range(size)]
        self._open |= {place.serial: (group, place.member) for place in places}
        self._starting += size
        own = places if number % hosts.count() == hosts.index() else []
        self._own.update(place.serial for place in own)
        self._resetting.update((number, place.serial) for place in own)
        return group, own

    def _advance(self, *, waits_for_resets: bool = False) -> None:
        """One round: the engine takes a step, its completions wake their episodes, and those send what comes next."""
        if self._awaiting_engine and not (waits_for_resets and self._starting):
            self._engine.submit(sorted(self._requests, key=lambda request: request.id))
            self._requests = []
            for completion in self._engine.step():
                asked = self._waiting.pop((completion.request_id, completion.index))
                asked.answer.set_result(completion)
            self._read_inbox()
        else:
            self._read_inbox(patience=_POLL_SECONDS if self._own else 0)
        self._end_round()

    def _read_inbox(self, patience: float = 0) -> None:
        """Takes the episodes' messages, after waiting that long for the first, and makes requests of their turns."""
        # Built-in episodes never wait, so one turn of the loop runs them all. Beside the engine they would slow it.
        if all(task.spec.is_builtin for task in self._tasks.values()):
            loop.start(asyncio.sleep(0)).result()
        loop.check_not_blocked(self._limits.timeout)
        with suppress(Empty):
            self._take(self._inbox.get(timeout=patience))
            while True:
                self._take(self._inbox.get_nowait())
        starting = {group for group, _ in self._resetting}
        ready = [asked for asked in self._held if asked.place.group not in starting]
        self._held = [asked for asked in self._held if asked.place.group in starting]
        for request, sharers in requests_for(ready, max(task.max_turns for task in self._tasks.values())):
            self._requests.append(request)
            self._waiting |= {(request.id, index): asked for index, asked in enumerate(sharers)}
            # With second turns, an accelerator's batches depend on the environments' timing anyway.
            self._can_repeat &= sharers[0].turn.number == 0 or jax.default_backend() == "cpu"

    def _take(self, message: Asked | Ended | BaseException) -> None:
        if isinstance(message, BaseException):
            raise message
        self._resetting.discard((message.place.group, message.place.serial))
        if isinstance(message, Asked):
            self._held.append(message)
        else:
            self._ended[message.place.serial] = message.episode

    def _end_round(self) -> None:
        """Files the episodes that have ended, this host's and all others'."""
        # One that was cancelled may have left a turn, which the engine must finish first.
        has_turn = {asked.place.serial for asked in (*self._held, *self._waiting.values())}
        episodes = {serial: self._ended.pop(serial) for serial in self._ended.keys() - has_turn}
        self._own.difference_update(episodes)
        starting = len(self._resetting) + len(self._held)
        own = [self._cancelled.is_set(), self._can_repeat, starting, len(self._waiting), episodes]
        cancelled, can_repeat, startings, awaiting, shares = zip(*hosts.gather(own, "rollout"), strict=True)
        if any(cancelled):
            raise Cancelled
        self._can_repeat = all(can_repeat)
        self._starting = sum(startings)
        self._awaiting_engine = sum(awaiting)
        for share in shares:
            for serial, episode in share.items():
                group, member = self._open.pop(serial)
                group[member] = episode

    def _close_episodes(self) -> None:
        """Abandons this host's open episodes, and closes their environments. Any thread may call it."""
        if self._own:
            self._own = set()
            self._inbox = SimpleQueue()  # What they still send is not read.
            loop.run(calls.stop(self._coroutines), self._limits.timeout)

    # The engine's weights and metrics.

    def _load(self, published: Published | None) -> None:
        assert published, "no weights were published"
        if published.version != self._loaded_version:
            self._engine.load(published.weights, published.version)
            check_same_weights(self._engine.checksums(), published.checksums, published.version)
            self._loaded_version = published.version

    def _unload(self) -> None:
        self._engine.unload()
        self._loaded_version = -1

    def _outside_steps[T](self, job: Callable[[], T]) -> T:
        self._read_engine_metrics()
        result = job()
        self._read_engine_metrics(without=_WORK_METRICS)
        return result

    def _read_engine_metrics(self, without: tuple[str, ...] = ()) -> None:
        earlier = self._engine_metrics
        for name, value in self._engine.metrics().items():
            if name not in without:
                earlier[name] = _JOINS.get(name, operator.add)(earlier.get(name, 0), value)


def ended(group: OpenGroup) -> Group:
    """The episodes of a group that have ended."""
    return [episode for episode in group if episode]
