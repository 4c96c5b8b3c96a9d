"""The environment's side of an episode, as the sampler sees it: a completion goes in, and the next prompt comes out."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from maxqwen.chat import Prompt
from maxqwen.chat.pictures import Placed, map_pictures, pictures_of
from maxqwen.chat.reply import Message, Reply
from maxqwen.chat.rewrites import stable_length, tokens_before
from maxqwen.data.batch import Sample
from maxqwen.data.columns import Problem
from maxqwen.engine import Completion
from maxqwen.envs import guarded, images, retries
from maxqwen.envs.failures import EpisodeFailure, Failure, fails_episode, failure_from
from maxqwen.envs.protocol import StepResult
from maxqwen.envs.questions import Judged, Maths
from maxqwen.rl.episodes import Episode
from maxqwen.rl.tasks import Task, image_pad, is_too_long, opening_prompt, prompt_fault


class Turn(NamedTuple):
    """A prompt that an episode wants sampled. All fields but `number` are those of a `Request`."""

    prompt: tuple[int, ...]
    number: int = 0  # of the replies before it
    reasoning_prefilled: bool = False
    resumable: bool = False
    stable_tokens: int = 0
    oldest_version: int | None = None
    images: tuple[Placed, ...] = ()


class TokenEnvironment:
    """One episode's environment, in tokens. It holds the maths grader or the user's code, and all that was written.

    Whatever goes wrong in the user's code is raised as an `EpisodeFailure`. Sampled tokens are never encoded again
    while the template only adds to the text so far. Once it rewrites that text, as Qwen's drops the reasoning before a
    new user message, a new sample starts.
    """

    def __init__(self, task: Task, problem: Problem, *, keep_samples: bool = True, is_shown: bool = True) -> None:
        self._task = task
        self._problem = problem
        # A row's pictures have made the run load a tower.
        self._takes_images = bool(task.images.enabled) or problem.has_pictures
        self._keep_samples = keep_samples
        self._is_shown = is_shown  # with its pictures, which are otherwise not kept
        self._episode = Episode(problem.origin, category=problem.category, task=task.name)
        # What gives the rewards. A user's class is made later, under the deadline of its reset.
        self._instance: Any = None
        if task.spec.is_builtin:
            self._instance = Maths(problem, task.spec.reward)
        elif task.spec.asks_questions:
            self._instance = Judged(task.spec.code, problem)
        self._retries = retries.Retries(task.config.retries)
        self._threads: list[Future[Any]] = []  # on which its last call may still be running
        # The model's side.
        self._messages: list[Message] = []
        self._prompt = Prompt("", ())
        self._continues = False  # whether the prompt extends the last sample
        self._stable_length = 0  # of the text that the engine was last told to keep

    async def reset(self) -> Turn:
        """Starts the episode, and returns its first turn."""
        await self.first_prompt()
        return self._next_turn()

    async def step(self, completion: Completion) -> Turn | None:
        """Gives the user's environment the reply. Returns the next turn, or None if the episode is over."""
        task = self._task
        episode = self._episode
        reply, text_so_far = self._add_completion(completion)
        result = await guarded.step(task.spec, task.guards, self._threads, self._instance, reply)
        result = replace(result, messages=await images.checked(result.messages, task.images, self._takes_images))
        with fails_episode("template"):
            self._add_result(result)
            if not result.done:
                self._add_messages(result.messages, text_so_far)
        if result.done:
            episode.ended = "done"
        elif len(episode.lengths) >= task.max_turns:
            episode.ended = "max_turns"
        elif is_too_long(task, self._prompt):
            episode.ended = "max_prompt_tokens"
        return None if episode.ended else self._next_turn()

    def fail(self, error: EpisodeFailure | asyncio.CancelledError) -> None:
        """Ends the episode. It earns `environment.failure_reward` if a reply may be the cause, or else is left out."""
        episode = self._episode
        episode.ended = "failure"
        episode.error = failure_from(error)
        reward = self._task.config.failure_reward if isinstance(error, EpisodeFailure) else None
        if reward is None or episode.error.is_blameless or not episode.lengths:
            episode.failure = episode.error.message
        else:
            episode.rewards = {"failure": reward}

    async def close(self) -> Episode:
        """Closes the user's environment, even if its reset failed, and returns what is kept of the episode."""
        await guarded.close(self._task.guards, self._threads, self._instance)
        episode = self._episode
        episode.retries = self._retries.count
        episode.pictures = pictures_of(self._messages) if self._is_shown else []
        if episode.failure or not self._keep_samples:
            episode.samples = []
        return episode

    async def first_prompt(self) -> Prompt:
        """Makes and resets the user's environment, and renders the messages that it opens with."""
        retries.current.set(self._retries)
        images.are_enabled.set(self._takes_images)
        spec = self._task.spec
        problem = self._problem

        def make_and_reset() -> Any:
            self._instance = spec.code()
            return self._instance.reset(problem.task())

        if spec.asks_questions:
            self._messages += problem.messages(spec.instruction)
        else:
            messages = await guarded.reset(self._task.guards, self._threads, make_and_reset)
            self._messages += await images.checked(messages, self._task.images, self._takes_images)
        with fails_episode("template"):
            self._tools = getattr(self._instance, "tools", None)
            self._render = partial(self._task.renderer.render, thinking=self._task.data.thinking, tools=self._tools)
            self._prompt = opening_prompt(self._task, self._messages, self._tools)
            self._episode.prompt = self._prompt.text
            self._episode.messages = _as_logged(self._messages)
        return self._prompt

    def _next_turn(self) -> Turn:
        prompt = self._prompt
        if fault := prompt_fault(self._task, prompt):
            raise EpisodeFailure(Failure(fault, "prompt"))
        number = len(self._episode.lengths)
        may_go_on = number + 1 < self._task.max_turns
        with fails_episode("template"):
            stable_tokens = self._new_stable_tokens() if may_go_on else 0
        version = self._episode.version
        return Turn(prompt.tokens, number, prompt.reasoning_prefilled, may_go_on, stable_tokens, version, prompt.images)

    def _new_stable_tokens(self) -> int:
        """Where a later rewrite would part from the prompt. After a tool's result, that is mostly nothing new."""
        length = stable_length(self._task.renderer, self._render, self._messages, self._prompt)
        if length in (0, self._stable_length):
            return 0
        self._stable_length = length
        return tokens_before(self._task.renderer, self._prompt, length)

    def _add_completion(self, completion: Completion) -> tuple[Reply, str]:
        """Returns the reply, and all the text that the last sample's tokens now spell."""
        renderer = self._task.renderer
        episode = self._episode
        earlier = episode.samples.pop() if self._continues else None
        episode.samples.append(sample_of(self._prompt.tokens, completion, earlier, self._prompt.images))
        message, text = renderer.sampled_turn(self._prompt, completion.tokens)
        self._messages.append(message)
        reply = renderer.reply(completion.tokens, completion.truncated, self._prompt.reasoning_prefilled, self._tools)
        episode.messages.append(reply.message)
        episode.transcript.append(str(reply))
        episode.lengths.append(len(completion.tokens))
        episode.version = completion.version if episode.version is None else min(episode.version, completion.version)
        episode.truncated |= reply.truncated
        return reply, text

    def _add_result(self, result: StepResult) -> None:
        episode = self._episode
        for name, reward in result.rewards.items():
            episode.rewards[name] = episode.rewards.get(name, 0) + reward
        for name, value in result.metrics.items():
            episode.metrics[name] = episode.metrics.get(name, 0) + value
        episode.info |= result.info
        episode.messages += _as_logged(result.messages)
        episode.transcript += [f"[{message['role']}] {_as_text(message)}" for message in result.messages]

    def _add_messages(self, messages: Sequence[Message], text_so_far: str) -> None:
        """Makes the prompt for the model's next turn."""
        task = self._task
        last = self._episode.samples[-1]
        self._messages += messages
        self._prompt = task.renderer.prompt(
            self._messages,
            thinking=task.data.thinking,
            tools=self._tools,
            image_pad=image_pad(task.images, self._messages),
            after=Prompt(text_so_far, tuple(last.tokens.tolist()), last.images),
        )
        self._continues = self._prompt.rendered.startswith(text_so_far)


def _as_logged(messages: Sequence[Message]) -> list[Message]:
    return guarded.as_json(map_pictures(list(messages), str))


def _as_text(message: Message) -> Any:
    if not pictures_of([message]):
        return message["content"]
    return "".join(str(part.get("image") or part.get("text")) for part in message["content"])


def sample_of(
    prompt: Sequence[int], completion: Completion, earlier: Sample | None, images: tuple[Placed, ...] = ()
) -> Sample:
    """The prompt and its completion as a sample. If the prompt extends an `earlier` one, that keeps its signals."""
    tokens = np.array([*prompt, *completion.tokens], np.int32)
    logprobs = np.zeros(len(tokens), np.float32)
    versions = np.full(len(tokens), -1, np.int32)
    logprobs[len(prompt) :] = completion.logprobs
    versions[len(prompt) :] = completion.token_versions()
    # The last token was never an input, so any experts can stand in for its own.
    experts = np.concatenate([*completion.experts, completion.experts[-1][-1:]]) if completion.experts else None
    if earlier:
        known = len(earlier.tokens)
        logprobs[:known] = earlier.signals["sampler_logprobs"]
        versions[:known] = earlier.signals["versions"]
        if experts is not None and earlier.experts is not None:
            experts[: known - 1] = earlier.experts[:-1]
    signals = {"sampler_logprobs": logprobs, "versions": versions}
    return Sample(tokens, (versions >= 0).astype(np.float32), signals, experts, images)
