"""One episode, from start to end. Training and evaluation both run this coroutine, many at once."""

import asyncio

from maxqwen.data.columns import Problem
from maxqwen.engine import Sampling
from maxqwen.envs.failures import EpisodeFailure, Failure, fails_episode, failure_from
from maxqwen.envs.guarded import GuardedEnvironment
from maxqwen.rl.episodes import Episode
from maxqwen.rl.requests import Generate, Turn
from maxqwen.rl.tasks import Tasks


async def play_episode(
    tasks: Tasks, sampling: Sampling, problem: Problem, generate: Generate, *, keep_samples: bool = True
) -> Episode:
    """The model and a new environment take turns, until the environment is done or a limit is reached.

    `generate` is `Rollouts._generate`, which waits until the engine has sampled a turn.
    """
    episode = Episode(problem.origin, category=problem.category)
    environment = GuardedEnvironment(tasks.spec, tasks.config, tasks.workers, tasks.durations)
    conversation = None
    try:
        messages = await environment.reset(problem)
        with fails_episode("template"):
            conversation = tasks.conversation(messages, environment.tools)
            episode.begin(conversation.prompt.text, messages)
        while not episode.ended:
            if fault := tasks.fault(conversation.prompt):
                raise EpisodeFailure(Failure(fault, "prompt"))
            completion = await generate(Turn.next_in(conversation, sampling, episode.version))
            reply = conversation.record(completion)
            episode.add_reply(reply, completion)
            result = await environment.step(reply)
            with fails_episode("template"):
                episode.add_result(result)
                if not result.done:
                    conversation.observe(result.messages)
            if result.done:
                episode.ended = "done"
            elif len(episode.lengths) >= tasks.max_turns:
                episode.ended = "max_turns"
            elif tasks.is_too_long(conversation.prompt):
                episode.ended = "max_prompt_tokens"
    except EpisodeFailure as error:
        episode.fail(error.failure, tasks.config.failure_reward)
    except asyncio.CancelledError as error:  # By a run that stops, or by a client that the environment keeps open.
        episode.fail(failure_from(error), reward=None)
    finally:
        await environment.close()
    episode.retries = environment.retries.count
    if conversation and keep_samples and not episode.failure:
        episode.samples = conversation.samples
    return episode
