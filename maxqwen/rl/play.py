"""One episode, from start to end. Training and evaluation both run this coroutine, many at once."""

import asyncio

from maxqwen.data.columns import Problem
from maxqwen.engine import Sampling
from maxqwen.envs.failures import EpisodeFailure, fails_episode, failure_from
from maxqwen.rl.episodes import Episode
from maxqwen.rl.requests import Generate, Turn
from maxqwen.rl.tasks import Tasks


async def play_episode(
    tasks: Tasks, sampling: Sampling, problem: Problem, generate: Generate, *, keep_samples: bool = True
) -> Episode:
    """The model and a new environment take turns, until the environment is done or a limit is reached."""
    episode = Episode(problem.origin)
    environment = tasks.environment()
    try:
        messages = await environment.reset(problem)
        with fails_episode():
            conversation = tasks.conversation(messages, environment.tools)
        episode.prompt = conversation.prompt.text
        while not episode.unfinished:
            if fault := tasks.fault(conversation.prompt):
                raise EpisodeFailure(fault)
            completion = await generate(Turn.next_in(conversation, sampling, episode.version))
            reply = conversation.record(completion)
            episode.add_reply(reply, completion)
            result = await environment.step(reply)
            episode.add_result(result)
            if result.done:
                break
            with fails_episode():
                conversation.observe(result.messages)
            episode.unfinished = len(episode.lengths) >= tasks.max_turns or tasks.is_too_long(conversation.prompt)
        episode.samples = conversation.samples if keep_samples else []
    except EpisodeFailure as failure:
        episode.failure = str(failure)
    except asyncio.CancelledError as error:  # By a run that stops, or by a client that the environment keeps open.
        episode.failure = str(failure_from(error))
    finally:
        await environment.close()
    return episode
