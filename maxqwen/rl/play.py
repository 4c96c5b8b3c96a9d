"""Plays groups of episodes: the engine samples for some while environments answer others.

Training and evaluation both come here. `_episode` is one episode from start to end, and a `Player` runs many at once.
"""

import itertools
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax

from maxqwen.chat.reply import Reply
from maxqwen.data.columns import Problem
from maxqwen.distributed import hosts
from maxqwen.engine import Completion, Engine, Request, Sampling
from maxqwen.envs import factory
from maxqwen.envs.calls import Outcome
from maxqwen.envs.protocol import StepResult
from maxqwen.errors import Cancelled
from maxqwen.rl.conversation import Conversation, sample_of
from maxqwen.rl.episodes import Episode, Group
from maxqwen.rl.tasks import Tasks

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 5  # for a call to return when the run stops, before its environment is closed under it

type Seed = tuple[int, ...]


class _Turn(NamedTuple):
    """The part of a `Request` that an episode decides."""

    prompt: tuple[int, ...]
    sampling: Sampling
    reasoning_prefilled: bool = False
    resumable: bool = False
    stable_tokens: int = 0
    oldest_version: int | None = None


# An episode yields a turn and is sent its completion, or yields a call of users' code and is sent its outcome.
type _Routine[Result] = Generator[_Turn | Callable[[], Any], Any, Result]


class _Failed(Exception):
    """Ends one episode, and no other."""


@dataclass
class _Running:
    """An episode that this host plays."""

    episode: Episode
    number: int  # its group's
    index: int  # in its group
    seed: Seed  # its group's
    serial: int  # among all episodes of all hosts
    routine: _Routine[None] = field(init=False)
    unclosed: list[Any] = field(default_factory=list)  # its environment, from its making to its closing
    first_turn: _Turn | None = None


class Player:
    """Plays the groups that it is given, a round at a time. More may be opened between any two rounds.

    Every host makes the same calls. Each plays its share of the groups, and all learn of every episode that ends.

    The engine's last bits follow its batches. So a `repeatable` player holds the first turns back until every reset is
    done. On an accelerator it gives that up once an episode takes a second turn, since the batches then depend on the
    environments' timing anyway.
    """

    def __init__(
        self,
        engine: Engine,
        tasks: Tasks,
        sampling: Sampling,
        *,
        cancelled: threading.Event | None = None,
        repeatable: bool = True,
        keep_samples: bool = True,
    ) -> None:
        self.groups: dict[int, list[Episode | None]] = {}  # by number; None stands for an open episode
        self.open_episodes = 0  # of all hosts, as the next two
        self.starting = 0  # episodes whose group's resets are not all done
        self.sampling = 0  # episodes that wait for the engine
        self._engine = engine
        self._tasks = tasks
        self._sampling = sampling
        self._cancelled = cancelled or threading.Event()
        self._repeatable = repeatable
        self._keep_samples = keep_samples
        self._calls = tasks.calls()
        self._serials = itertools.count()
        self._running: dict[int, _Running] = {}  # by serial
        self._starting: dict[int, list[_Running]] = {}  # by group
        self._requests: list[Request] = []  # that the engine does not have yet
        self._awaiting_engine: dict[tuple[int, int], _Running] = {}
        self._ended: list[tuple[int, int, Episode]] = []  # since the hosts last told each other

    def open(self, first: int, problems: Sequence[Problem], size: int, seeds: Iterable[Seed]) -> None:
        """Starts `size` episodes for each of the leading host's problems. The groups are numbered from `first` on."""
        problems = hosts.from_leader(list(problems), "rollout")
        for number, problem, seed in zip(itertools.count(first), problems, seeds, strict=False):
            self._open_group(number, problem.origin, size, seed, partial(self._episode, problem))

    def open_bare(self, number: int, prompt: Sequence[int], size: int, seed: Seed, most_tokens: int) -> None:
        """Starts a group that samples one turn after these tokens, and has no environment."""
        sampling = replace(self._sampling, max_new_tokens=min(most_tokens, self._sampling.max_new_tokens))
        self._open_group(number, "", size, seed, partial(_bare_turn, _Turn(tuple(prompt), sampling)))

    def advance(self) -> None:
        """One round: a step of the engine, and the environments' answers that have come."""
        is_sampling = self.sampling and not (self._repeatable and self.starting)
        if is_sampling:
            self._engine.submit(sorted(self._requests, key=lambda request: request.id))
            self._requests = []
            for completion in self._engine.step():
                self._resume(self._awaiting_engine.pop((completion.request_id, completion.index)), completion)
        self._calls.poll(0 if is_sampling or not self._calls.pending else _POLL_SECONDS)
        self._tell_hosts()

    def have_ended(self, numbers: Iterable[int]) -> bool:
        """Whether these groups were opened, and all their episodes have ended."""
        return all(number in self.groups and all(self.groups[number]) for number in numbers)

    def ended(self, number: int) -> Group:
        """The episodes of that group that have ended."""
        return [episode for episode in self.groups[number] if episode]

    def close(self) -> None:
        """Abandons this host's open episodes, and closes their environments. Any thread may call it."""
        self._calls.stop(0 if self._tasks.environments.asks_questions else _GRACE_SECONDS)
        calls = self._tasks.calls()
        for running in list(self._running.values()):
            if running.unclosed:
                calls.add(partial(_close, running.unclosed), _warn_if_not_closed)
        while calls.pending:
            calls.poll(_POLL_SECONDS)

    def _open_group(
        self, number: int, origin: str, size: int, seed: Seed, routine: Callable[[_Running], _Routine[None]]
    ) -> None:
        self.groups[number] = [None] * size
        self.open_episodes += size
        self.starting += size
        group = [_Running(Episode(origin), number, index, seed, next(self._serials)) for index in range(size)]
        if number % hosts.count() == hosts.index():
            self._starting[number] = group
            self._running |= {running.serial: running for running in group}
            for running in group:
                running.routine = routine(running)
                self._resume(running, None)

    def _episode(self, problem: Problem, running: _Running) -> _Routine[None]:
        tasks = self._tasks
        episode = running.episode
        try:
            environment, conversation = yield from _call(tasks.start, problem, running.unclosed.append)
            episode.prompt = conversation.prompt.text
            while not episode.unfinished:
                if fault := tasks.fault(conversation.prompt):
                    raise _Failed(fault)
                completion = yield _next_turn(conversation, self._sampling, episode.version)
                reply = conversation.record(completion)
                episode.add_reply(reply, completion)
                result = yield from _call(_step, environment, conversation, reply)
                episode.add_result(result)
                if result.done:
                    break
                episode.unfinished = len(episode.lengths) >= tasks.max_turns or tasks.is_too_long(conversation.prompt)
            episode.samples = conversation.samples if self._keep_samples else []
        except _Failed as failure:
            episode.failure = str(failure)
        if running.unclosed and hasattr(running.unclosed[0], "close"):  # Even if its reset failed.
            _warn_if_not_closed((yield partial(_close, running.unclosed)))

    def _resume(self, running: _Running, answer: Outcome | Completion | None) -> None:
        """Runs an episode until it next has to wait."""
        try:
            wanted = running.routine.send(answer)
        except StopIteration:
            del self._running[running.serial]
            self._ended.append((running.number, running.index, running.episode))
        else:
            if not isinstance(wanted, _Turn):
                self._calls.add(wanted, partial(self._resume, running))
            elif running.episode.lengths:
                self._repeatable &= jax.default_backend() == "cpu"
                self._request(wanted, [running])
            else:
                running.first_turn = wanted
        self._start_if_reset(running.number)

    def _start_if_reset(self, number: int) -> None:
        """Episodes that open alike share one request, and so one reading of their prompt."""
        group = self._starting.get(number)
        if not group or not all(running.first_turn or running.episode.failure for running in group):
            return
        del self._starting[number]
        alike = defaultdict(list)
        for running in group:
            if running.first_turn:
                alike[running.first_turn].append(running)
        for turn, sharers in alike.items():
            self._request(turn, sharers)

    def _request(self, turn: _Turn, sharers: list[_Running]) -> None:
        first = sharers[0]
        turns = len(first.episode.lengths)
        seed = (*first.seed, first.index, turns) if first.index or turns else first.seed
        # Ids sort by episode, however many hosts there are and whichever reset ends first, and tell the host.
        request_id = (first.serial * self._tasks.max_turns + turns) * hosts.count() + hosts.index()
        self._awaiting_engine |= {(request_id, index): running for index, running in enumerate(sharers)}
        fields: dict[str, Any] = turn._asdict() | {"prompt": list(turn.prompt)}
        self._requests.append(Request(request_id, samples=len(sharers), seed=seed, **fields))

    def _tell_hosts(self) -> None:
        starting = sum(map(len, self._starting.values()))
        own = [self._cancelled.is_set(), self._repeatable, starting, len(self._awaiting_engine), self._ended]
        cancelled, repeatable, startings, samplings, ended = zip(*hosts.gather(own, "rollout"), strict=True)
        self._ended = []
        if any(cancelled):
            raise Cancelled
        self._repeatable = all(repeatable)
        self.starting = sum(startings)
        self.sampling = sum(samplings)
        for number, index, episode in itertools.chain(*ended):
            self.groups[number][index] = episode
            self.open_episodes -= 1


def play(
    engine: Engine,
    tasks: Tasks,
    problems: Sequence[Problem],
    group_size: int,
    sampling: Sampling,
    seed: Seed,
    *,
    cancelled: threading.Event | None = None,
    keep_samples: bool = True,
) -> list[Group]:
    """Plays a group of episodes to its end for each of the leading host's problems. Every host gets them all."""
    player = Player(engine, tasks, sampling, cancelled=cancelled, keep_samples=keep_samples)
    try:
        player.open(0, problems, group_size, ((*seed, number) for number in itertools.count()))
        while player.open_episodes:
            player.advance()
    finally:
        player.close()
    return [player.ended(number) for number in player.groups]


def _next_turn(conversation: Conversation, sampling: Sampling, oldest_version: int | None) -> _Turn:
    prompt = conversation.prompt
    caching = conversation.may_go_on, conversation.stable_tokens, oldest_version
    return _Turn(prompt.tokens, sampling, prompt.reasoning_prefilled, *caching)


def _bare_turn(turn: _Turn, running: _Running) -> _Routine[None]:
    completion = yield turn
    running.episode.version = completion.version
    running.episode.samples = [sample_of(turn.prompt, completion, None)]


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


def _close(unclosed: list[Any]) -> None:
    if unclosed and hasattr(environment := unclosed.pop(), "close"):
        factory.close(environment)


def _warn_if_not_closed(outcome: Outcome) -> None:
    if outcome.failure:
        _log.warning("An environment did not close: %s.", outcome.failure)
