"""With `rl.max_staleness` above 0, the sampler has a thread and runs ahead of the trainer.

`AsyncRollouts._play_from` is its loop. It waits for the groups of one step, and if the engine can load weights midway,
it meanwhile takes new weights and gives the free slots to the problems that come next in the data.
"""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from maxqwen.distributed import hosts
from maxqwen.engine import Engine
from maxqwen.engine.sync import send_weights, snapshot
from maxqwen.envs import loop
from maxqwen.errors import Cancelled, Stopped
from maxqwen.model import Model
from maxqwen.rl.curriculum import after_playing, problems_of
from maxqwen.rl.environment import Turn, sample_of
from maxqwen.rl.episodes import Check, Episode, Group, Rollout, check_versions, survivors
from maxqwen.rl.parity import ENOUGH_TOKENS, ParityChecks
from maxqwen.rl.play import Ended, Inbox, Place, Seed, ask
from maxqwen.rl.rollouts import STEP_STREAM, OpenGroup, Published, Rollouts, Training, ended
from maxqwen.rl.tasks import Task

_POSITION_STREAM = 2
_PROBE_STREAM = 3
_EPISODES_PER_SLOT = 1.5  # A slot that comes free must find a prompt waiting.


class _Agreement(NamedTuple):
    """What all hosts have heard from their trainers."""

    has_newest: bool  # The engine has the weights that were published last.
    wants_evaluation: bool


class AsyncRollouts(Rollouts):
    """Samples each step as soon as the staleness bound allows. Only its own thread uses the engine."""

    def __init__(self, engine: Engine, tasks: Mapping[str, Task], cancelled: threading.Event | None = None) -> None:
        super().__init__(engine, tasks, cancelled)
        self._steps_overlap = engine.loads_midway
        self._checks = ParityChecks(versions=2 if self._steps_overlap else 1)
        self._groups: dict[int, OpenGroup] = {}  # of the steps that are being sampled, by their positions in the data
        self._opened_under: dict[int, int] = {}  # the loaded version, by the position of a group
        # What the two threads tell each other, beside the newest weights.
        self._changed = threading.Condition()
        self._evaluation: tuple[Callable[[], Any], Future[Any]] | None = None
        self._ready: deque[Rollout] = deque()
        self._failure: BaseException | None = None

    # The trainer's side.

    @contextmanager
    def running(
        self, training: Training, steps: range, position: int, outages: int = 0, curriculum: Any = None
    ) -> Iterator[None]:
        """Runs the sampler's thread while the block lasts."""
        self._opened_to = position
        with super().running(training, steps, position, outages, curriculum):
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
        """Waits for the next step's episodes. Every host gets the same parity checks with them."""
        self._wait_for(lambda: bool(self._ready))
        rollout = self._ready.popleft()
        due = self._checks.due
        count = max(hosts.gather(len(due)))
        self._wait_for(lambda: len(due) >= count)
        rollout.due_checks = [due.popleft() for _ in range(count)]
        return rollout

    def publish(self, model: Model | None, version: int) -> None:
        """Leaves the weights for the thread to load, with a copy for the parity check."""
        with self._changed:
            self._newest = None  # First, so that weights which nobody took are freed before the next are made.
        copy = None if model is None else snapshot(model)
        weights, checksums = send_weights(self._training.route, model, version)
        with self._changed:
            self._newest = Published(version, weights, checksums, copy)
            self._changed.notify_all()

    def with_newest[T](self, job: Callable[[], T]) -> T:
        """Has the thread run an evaluation with the newest weights, once the episodes in flight have ended."""
        future: Future[T] = Future()
        with self._changed:
            self._evaluation = job, future
            self._changed.notify_all()
        self._wait_for(future.done)
        return future.result()

    def in_flight(self, trained: Rollout) -> list[str]:
        """The problems that were drawn after those of `trained`. Only the leading host knows them."""
        assert trained.curriculum
        keys = trained.curriculum.upcoming[: self._opened_to - trained.next_prompt]
        return [problem.origin for problem in problems_of(self._training.mix, keys)]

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
        if self._open:
            return True
        newest = self._newest
        return newest is not None and (bool(self._evaluation) or self._step <= self._last_allowed(newest.version))

    def _work(self) -> None:
        agreement = self._follow_trainer()
        if agreement.wants_evaluation and self._evaluation:
            job, future = self._evaluation
            self._evaluation = None
            while self._open:
                self._advance()
            future.set_result(self._outside_steps(job))
        elif self._open or agreement.has_newest:
            self._ready.append(self._draw_step())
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

    def _play_from(self, position: int, count: int, key: tuple[int, ...]) -> list[Group]:
        """These groups may have been opened during an earlier step."""
        wanted = range(position, position + count)
        if not self._steps_overlap:
            self._open_next([(self._training.seed, STEP_STREAM, *key, number) for number in range(count)])
        while self._opened_to < wanted.stop or not all(all(self._groups[each]) for each in wanted):
            self._advance_steps(wanted.stop)
        groups = [ended(self._groups[each]) for each in wanted]
        for each, group in zip(wanted, groups, strict=True):
            check_versions(group, self._opened_under.pop(each), self._loaded_version)
        self._curriculum = after_playing(self._training.mix, self._training.config, self._curriculum, groups)
        return groups

    def _advance_steps(self, wanted_to: int) -> None:
        """One round of sampling, while the current step needs the problems before that position."""
        if self._steps_overlap:
            agreement = self._follow_trainer()
            # If no step draws more than its share, these are the later steps' problems. If one does, some of them go
            # to an earlier step, for which they are only fresher.
            later_steps = 0 if agreement.wants_evaluation else self._last_allowed(self._loaded_version) - self._step
            self._fill_slots(wanted_to + later_steps * self._training.config.prompts_per_step)
        self._advance()

    def _last_allowed(self, version: int) -> int:
        """The last step that may be trained on what that version samples."""
        return min(version + 1 + self._training.config.max_staleness, self._last_step)

    def _fill_slots(self, limit: int) -> None:
        """Opens the next problems before that position, as many as the engine will soon have room for."""
        training = self._training
        size = training.config.group_size
        # Episodes that wait for their environments leave their slots to others, up to a point.
        room = min(
            _EPISODES_PER_SLOT * training.slots - self._starting - self._awaiting_engine,
            2 * max(training.slots, training.config.prompts_per_step * size) - len(self._open),
        )
        if positions := range(self._opened_to, min(limit, self._opened_to + math.ceil(room / size))):
            # Under resampling it is not known yet which step a problem will be for.
            self._open_next([(training.seed, _POSITION_STREAM, position) for position in positions])

    def _open_next(self, seeds: list[Seed]) -> None:
        """Opens the next problems in the data, one for each seed."""
        training = self._training
        positions = range(self._opened_to, self._opened_to + len(seeds))
        self._opened_to = positions.stop
        self._opened_under |= dict.fromkeys(positions, self._loaded_version)
        problems = self._upcoming(positions)
        groups = self._open_groups(problems, training.config.group_size, training.sampling, seeds)
        self._groups.update(zip(positions, groups, strict=True))

    # The parity checks.

    def _load(self, published: Published | None) -> None:
        if published and published.version != self._loaded_version:
            self._checks.hold(published.version, published.snapshot, self._steps_in_flight())
            self._notify()
        super()._load(published)

    def _steps_in_flight(self) -> Iterator[dict[int, Group]]:
        opened = range(self._position, self._opened_to)
        for positions in itertools.batched(opened, self._training.config.prompts_per_step):
            yield {position: ended(self._groups[position]) for position in positions}

    def _end_step(self, rollout: Rollout) -> None:
        positions = range(self._position, rollout.next_prompt)
        rollout.check = self._checks.of_step(positions, rollout.groups)
        if not rollout.check and not rollout.is_outage:
            rollout.check = self._probe(rollout)
        for position in positions:
            del self._groups[position]
        super()._end_step(rollout)

    def _probe(self, rollout: Rollout) -> Check:
        """For a step that offers the parity check too little: samples the start of its first episode's turn again."""
        training = self._training
        sample = survivors(rollout.groups)[0][0].samples[0]
        sampling = replace(training.sampling, max_new_tokens=min(ENOUGH_TOKENS, training.sampling.max_new_tokens))
        prompt = sample[: int(np.argmax(sample.scored))]
        turn = Turn(tuple(prompt.tokens.tolist()), images=prompt.images)
        seed = (training.seed, _PROBE_STREAM, self._step)
        check = None
        while not check:  # The weights soon stop changing, since the trainer needs this step.
            group, places = self._new_group(training.config.group_size, seed, sampling)
            for place in places:
                loop.spawn(_one_turn(turn, place, self._inbox), self._coroutines, self._inbox.put)
            self._read_inbox()
            while not all(group):
                self._advance_steps(rollout.next_prompt)
            check = self._checks.of_probe(ended(group))
        return check


async def _one_turn(turn: Turn, place: Place, inbox: Inbox) -> None:
    """An episode without an environment."""
    completion = await ask(inbox, place, turn)
    episode = Episode("", samples=[sample_of(turn.prompt, completion, None, turn.images)], version=completion.version)
    inbox.put(Ended(place, episode))
