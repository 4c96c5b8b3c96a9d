"""An episode's coroutine, and the messages that it sends from the event loop to the thread that steps the engine."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NamedTuple

from maxqwen.distributed import hosts
from maxqwen.engine import Completion, Request, Sampling
from maxqwen.envs import loop
from maxqwen.envs.failures import EpisodeFailure
from maxqwen.rl.environment import TokenEnvironment, Turn
from maxqwen.rl.episodes import Episode

type Seed = tuple[int, ...]


class Place(NamedTuple):
    """Which episode this is, and how its group is sampled."""

    serial: int  # among all episodes of all hosts
    group: int  # likewise
    member: int  # its index in the group
    seed: Seed
    sampling: Sampling


class Asked(NamedTuple):
    """An episode wants the engine to sample a turn, and waits for `answer` to be set."""

    place: Place
    turn: Turn
    answer: Future[Completion]


class Ended(NamedTuple):
    """An episode is over, and its environment is closed."""

    place: Place
    episode: Episode


type Inbox = SimpleQueue[Asked | Ended | BaseException]  # An exception is a fault of ours in a coroutine.


async def play_episode(environment: TokenEnvironment, place: Place, inbox: Inbox) -> None:
    """The model and the environment take turns, until the environment is done or a limit is reached."""
    loop.note_progress()  # Thousands of episodes may render their prompts before the loop does anything else.
    try:
        turn: Turn | None = await environment.reset()
        while turn:
            completion = await ask(inbox, place, turn)
            turn = await environment.step(completion)
    # It is cancelled by a run that stops, or by a client that the environment keeps open.
    except (EpisodeFailure, asyncio.CancelledError) as error:
        environment.fail(error)
    finally:
        episode = await environment.close()
    inbox.put(Ended(place, episode))


async def ask(inbox: Inbox, place: Place, turn: Turn) -> Completion:
    """Sends the turn to `Rollouts`, and waits until the engine has sampled it."""
    answer: Future[Completion] = Future()
    answer.set_running_or_notify_cancel()  # The engine cannot take a request back.
    inbox.put(Asked(place, turn, answer))
    try:
        return await asyncio.wrap_future(answer)
    finally:
        loop.note_progress()


def requests_for(asked: Iterable[Asked], max_turns: int) -> list[tuple[Request, list[Asked]]]:
    """The engine's requests for these turns, each with the turns that its samples answer.

    The episodes of a group that open alike share one request, and so one reading of their prompt.
    """
    alike = defaultdict(list)
    for each in sorted(asked, key=lambda each: each.place.serial):
        alike[each.place.group, each.place.member if each.turn.number else None, each.turn].append(each)
    requests = []
    for sharers in alike.values():
        place, turn, _ = sharers[0]
        seed = (*place.seed, place.member, turn.number) if place.member or turn.number else place.seed
        # Ids sort by episode, however many hosts there are and whichever reset ends first, and tell the host.
        request_id = (place.serial * max_turns + turn.number) * hosts.count() + hosts.index()
        fields: dict[str, Any] = turn._asdict() | {"prompt": list(turn.prompt)}
        del fields["number"]
        request = Request(request_id, samples=len(sharers), sampling=place.sampling, seed=seed, **fields)
        requests.append((request, sharers))
    return requests
