"""How the turns that open episodes wait for become the engine's requests."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from maxqwen.distributed import hosts
from maxqwen.engine import Completion, Request, Sampling
from maxqwen.rl.conversation import Conversation
from maxqwen.rl.episodes import Episode

type Seed = tuple[int, ...]


class Turn(NamedTuple):
    """The part of a `Request` that an episode decides."""

    prompt: tuple[int, ...]
    sampling: Sampling
    reasoning_prefilled: bool = False
    resumable: bool = False
    stable_tokens: int = 0
    oldest_version: int | None = None

    @classmethod
    def next_in(cls, conversation: Conversation, sampling: Sampling, oldest_version: int | None) -> "Turn":
        """The turn that a conversation's prompt asks for."""
        prompt = conversation.prompt
        caching = conversation.may_go_on, conversation.stable_tokens, oldest_version
        return cls(prompt.tokens, sampling, prompt.reasoning_prefilled, *caching)


# Gives a turn to the engine, and returns what that sampled.
type Generate = Callable[[Turn], Awaitable[Completion]]
type Routine = Callable[[Generate], Awaitable[Episode]]


@dataclass
class OpenEpisode:
    """The record that an episode's coroutine, on the event loop, shares with the thread that steps the engine."""

    serial: int  # among all episodes of all hosts
    index: int  # in its group
    seed: Seed  # its group's
    task: asyncio.Task[Any] | None = None
    turn: Turn | None = None  # that is in no request yet
    turns: int = 0  # that have been requested
    completion: Future[Completion] = field(default_factory=Future)  # of its last turn
    outcome: Episode | BaseException | None = None  # once it has ended


def take_requests(group: Iterable[OpenEpisode], max_turns: int) -> list[tuple[Request, list[OpenEpisode]]]:
    """The requests for the turns that a group wants, each with the episodes that its samples go to.

    Episodes that open alike share one request, and so one reading of their prompt.
    """
    alike = defaultdict(list)
    for episode in group:
        if episode.turn:
            alike[episode.turn, episode.serial if episode.turns else None].append(episode)
    requests = []
    for (turn, _), sharers in alike.items():
        first = sharers[0]
        seed = (*first.seed, first.index, first.turns) if first.index or first.turns else first.seed
        # Ids sort by episode, however many hosts there are and whichever reset ends first, and tell the host.
        request_id = (first.serial * max_turns + first.turns) * hosts.count() + hosts.index()
        fields: dict[str, Any] = turn._asdict() | {"prompt": list(turn.prompt)}
        requests.append((Request(request_id, samples=len(sharers), seed=seed, **fields), sharers))
        for episode in sharers:
            episode.turn = None
            episode.turns += 1
    return requests
