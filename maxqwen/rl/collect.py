"""Plays groups of episodes: the engine samples some while environments answer others."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from absl import logging

from maxqwen.config.schema import EnvironmentConfig
from maxqwen.data.columns import Problem
from maxqwen.distributed import hosts
from maxqwen.engine import Completion, Engine, Request, Sampling
from maxqwen.envs import factory as environments
from maxqwen.envs.calls import Calls, Outcome
from maxqwen.errors import Cancelled
from maxqwen.rl.conversation import Conversation
from maxqwen.rl.episodes import Episode, Group
from maxqwen.rl.tasks import Tasks

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Collector:
    engine: Engine
    tasks: Tasks
    config: EnvironmentConfig
    cancelled: threading.Event = field(default_factory=threading.Event)

    def collect(
        self, problems: Sequence[Problem], size: int, sampling: Sampling, seed: tuple[int, ...], *, train: bool = True
    ) -> list[Group]:
        """Each host plays its share of the leader's problems, and all get all groups. Only training keeps tokens."""
        share = hosts.deal(list(enumerate(problems)), "rollout")
        game = _Game(self, sampling, train)
        groups = [
            [_Player(Episode(problem.origin), problem, (*seed, n), i) for i in range(size)] for n, problem in share
        ]
        game.play(groups)
        return hosts.interleave([[player.episode for player in group] for group in groups], "rollout")


@dataclass
class _Player:
    episode: Episode
    problem: Problem
    seed: tuple[int, ...]  # its group's
    index: int
    environment: Any = None
    conversation: Conversation = field(init=False)


class _Game:
    def __init__(self, collector: Collector, sampling: Sampling, train: bool) -> None:
        self._engine, self._tasks, self._config = collector.engine, collector.tasks, collector.config
        self._cancelled, self._sampling, self._train = collector.cancelled, sampling, train
        self._calls = Calls(0 if self._tasks.environments.is_builtin else self._config.workers, self._config.timeout)
        self._ids = itertools.count(hosts.index(), hosts.count())
        self._sampling_for: dict[tuple[int, int], _Player] = {}

    def play(self, groups: list[list[_Player]]) -> None:
        for player in itertools.chain(*groups):
            start = partial(self._tasks.start, player.problem, partial(setattr, player, "environment"))
            self._calls.add(start, partial(self._started, player))
        self._until_idle()
        for group in groups:
            # Episodes that open alike share one request, and so one reading of their prompt.
            alike = defaultdict(list)
            for player in group:
                if not player.episode.failure:
                    alike[player.conversation.prompt].append(player)
            for players in alike.values():
                self._ask(players)
        self._until_idle()

    def _until_idle(self) -> None:
        while True:
            states = hosts.gather([self._cancelled.is_set(), len(self._sampling_for), self._calls.pending], "rollout")
            cancelled, sampling, calling = map(any, zip(*states, strict=True))
            if cancelled:
                self._calls.cancel()
                raise Cancelled
            if not sampling and not calling:
                return
            for completion in self._engine.step() if sampling else ():
                self._replied(self._sampling_for.pop((completion.request_id, completion.index)), completion)
            self._calls.poll(0 if sampling else _POLL_SECONDS)

    def _started(self, player: _Player, outcome: Outcome) -> None:
        if outcome.failure:
            return self._end(player, outcome.failure)
        player.environment, player.conversation = outcome.value
        player.episode.prompt = player.conversation.prompt.text
        if fault := self._tasks.fault(player.conversation.prompt):
            self._end(player, fault)

    def _ask(self, players: list[_Player]) -> None:
        first = players[0]
        prompt, turn = first.conversation.prompt, len(first.episode.lengths)
        seed = (*first.seed, first.index, turn) if first.index or turn else first.seed
        request = Request(
            next(self._ids), list(prompt.tokens), len(players), self._sampling, seed, prompt.reasoning_prefilled
        )
        self._sampling_for |= {(request.id, index): player for index, player in enumerate(players)}
        self._engine.submit([request])

    def _replied(self, player: _Player, completion: Completion) -> None:
        episode, reply = player.episode, player.conversation.record(completion)
        episode.transcript.append(str(reply))
        episode.lengths.append(len(completion.tokens))
        episode.truncated |= completion.truncated

        def step() -> Any:
            result = environments.checked_step(player.environment, reply)
            if not result.done:  # Here, since messages that the template refuses are the environment's failure.
                player.conversation.observe(result.messages)
            return result

        self._calls.add(step, partial(self._stepped, player))

    def _stepped(self, player: _Player, outcome: Outcome) -> None:
        if outcome.failure:
            return self._end(player, outcome.failure)
        episode, result = player.episode, outcome.value
        for name, reward in result.rewards.items():
            episode.rewards[name] = episode.rewards.get(name, 0) + reward
        episode.info |= result.info
        episode.transcript += [f"[{message['role']}] {message['content']}" for message in result.messages]
        if result.done:
            return self._end(player)
        prompt = player.conversation.prompt
        episode.unfinished = len(episode.lengths) >= self._config.max_turns or self._tasks.is_too_long(prompt)
        if episode.unfinished:
            self._end(player)
        elif fault := self._tasks.fault(prompt):
            self._end(player, fault)
        else:
            self._ask([player])

    def _end(self, player: _Player, failure: str | None = None) -> None:
        player.episode.failure = failure
        if not failure:
            player.episode.samples = player.conversation.samples if self._train else []
            del player.conversation
        if hasattr(player.environment, "close"):
            self._calls.add(partial(environments.close, player.environment), _warn_if_failed)


def _warn_if_failed(outcome: Outcome) -> None:
    if outcome.failure:
        logging.warning("An environment did not close: %s.", outcome.failure)
