"""Plays groups of episodes: the engine samples for some while environments answer others.

Training and evaluation both come here. `_episode` is one episode from start to end, and `play` runs many at once.
"""

import itertools
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from maxqwen.chat.reply import Reply
from maxqwen.data.columns import Problem
from maxqwen.distributed import hosts
from maxqwen.engine import Completion, Engine, Request, Sampling
from maxqwen.envs import factory
from maxqwen.envs.calls import Outcome
from maxqwen.envs.protocol import StepResult
from maxqwen.errors import Cancelled
from maxqwen.rl.conversation import Conversation, Prompt
from maxqwen.rl.episodes import Episode, Group
from maxqwen.rl.tasks import Tasks

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02

# An episode yields a prompt and is sent its completion, or yields a call of users' code and is sent its outcome.
type _Routine[Result] = Generator[Prompt | Callable[[], Any], Any, Result]


class _Failed(Exception):
    """Ends one episode, and no other."""


@dataclass
class _Player:
    episode: Episode
    routine: _Routine[None]
    seed: tuple[int, ...]  # its group's
    index: int  # in its group
    opening: Prompt | None = None


def play(
    engine: Engine,
    tasks: Tasks,
    problems: Sequence[Problem],
    group_size: int,
    sampling: Sampling,
    seed: tuple[int, ...],
    *,
    cancelled: threading.Event | None = None,
    keep_samples: bool = True,
) -> list[Group]:
    """A group of episodes for each problem. Each host plays its share of the leader's problems, and all get all."""
    calls = tasks.calls()
    request_ids = itertools.count(hosts.index(), hosts.count())
    awaiting_engine: dict[tuple[int, int], _Player] = {}

    def advance(player: _Player, answer: Outcome | Completion | None) -> None:
        try:
            wanted = player.routine.send(answer)
        except StopIteration:
            return
        if not isinstance(wanted, Prompt):
            calls.add(wanted, partial(advance, player))
        elif player.episode.lengths:
            submit(wanted, [player])
        else:
            player.opening = wanted

    def submit(prompt: Prompt, players: list[_Player]) -> None:
        first = players[0]
        turn = len(first.episode.lengths)
        own_seed = (*first.seed, first.index, turn) if first.index or turn else first.seed
        number = next(request_ids)
        awaiting_engine.update({(number, index): player for index, player in enumerate(players)})
        request = Request(number, list(prompt.tokens), len(players), sampling, own_seed, prompt.reasoning_prefilled)
        engine.submit([request])

    def run_until_idle() -> None:
        while True:
            state = [bool(cancelled and cancelled.is_set()), len(awaiting_engine), calls.pending]
            is_cancelled, is_sampling, is_calling = map(any, zip(*hosts.gather(state, "rollout"), strict=True))
            if is_cancelled:
                calls.cancel()
                raise Cancelled
            if not is_sampling and not is_calling:
                return
            for completion in engine.step() if is_sampling else ():
                advance(awaiting_engine.pop((completion.request_id, completion.index)), completion)
            calls.poll(0 if is_sampling else _POLL_SECONDS)

    def start(number: int, problem: Problem, index: int) -> _Player:
        episode = Episode(problem.origin)
        player = _Player(episode, _episode(episode, problem, tasks, keep_samples), (*seed, number), index)
        advance(player, None)
        return player

    share = hosts.deal(list(enumerate(problems)), "rollout")
    groups = [[start(number, problem, index) for index in range(group_size)] for number, problem in share]
    run_until_idle()
    for group in groups:
        # Episodes that open alike share one request, and so one reading of their prompt.
        alike = defaultdict(list)
        for player in group:
            if player.opening:
                alike[player.opening].append(player)
        for prompt, players in alike.items():
            submit(prompt, players)
    run_until_idle()
    return hosts.interleave([[player.episode for player in group] for group in groups], "rollout")


def _episode(episode: Episode, problem: Problem, tasks: Tasks, keep_samples: bool) -> _Routine[None]:
    made: list[Any] = []  # The environment is closed even if its reset fails.
    try:
        environment, conversation = yield from _call(tasks.start, problem, made.append)
        episode.prompt = conversation.prompt.text
        while not episode.unfinished:
            if fault := tasks.fault(conversation.prompt):
                raise _Failed(fault)
            completion = yield conversation.prompt
            reply = conversation.record(completion)
            episode.add_reply(reply, len(completion.tokens))
            result = yield from _call(_step, environment, conversation, reply)
            episode.add_result(result)
            if result.done:
                break
            episode.unfinished = len(episode.lengths) >= tasks.max_turns or tasks.is_too_long(conversation.prompt)
        episode.samples = conversation.samples if keep_samples else []
    except _Failed as failure:
        episode.failure = str(failure)
    if made and hasattr(made[0], "close"):
        outcome = yield partial(factory.close, made[0])
        if outcome.failure:
            _log.warning("An environment did not close: %s.", outcome.failure)


def _call(function: Callable[..., Any], *arguments: Any) -> _Routine[Any]:
    outcome = yield partial(function, *arguments)
    if outcome.failure:
        raise _Failed(outcome.failure)
    return outcome.value


def _step(environment: Any, conversation: Conversation, reply: Reply) -> StepResult:
    result = factory.checked_step(environment, reply)
    if not result.done:  # Here, since messages that the template refuses are the environment's failure.
        conversation.observe(result.messages)
    return result
