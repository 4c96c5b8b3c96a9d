"""Samples and scores groups of episodes, and turns them into training samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from absl import logging

from maxqwen.batch import Sample
from maxqwen.chat import Tokenizer
from maxqwen.engine import Completion, Engine, Request, Sampling, generate
from maxqwen.rl.environment import Environment, Reply, Score
from maxqwen.rl.objectives import OBJECTIVES
from maxqwen.rl.prompts import Prompt


@dataclass(frozen=True)
class Episode:
    prompt: Prompt
    completion: Completion
    text: str
    score: Score

    @property
    def reward(self) -> float:
        return sum(self.score.rewards.values())


Group = list[Episode]


@dataclass(frozen=True)
class Collector:
    engine: Engine
    tokenizer: Tokenizer
    environment: Environment

    def collect(self, prompts: Sequence[Prompt], size: int, sampling: Sampling, seed: tuple[int, ...]) -> list[Group]:
        requests = [
            Request(n, prompt.tokens.tolist(), size, sampling, (*seed, n), prompt.reasoning_prefilled)
            for n, prompt in enumerate(prompts)
        ]
        groups = zip(prompts, generate(self.engine, requests), strict=True)
        return [[self._episode(prompt, completion) for completion in group] for prompt, group in groups]

    def _episode(self, prompt: Prompt, completion: Completion) -> Episode:
        ends_turn = completion.tokens[-1] in self.tokenizer.stop_ids
        text = self.tokenizer.decode(completion.tokens[:-1] if ends_turn else completion.tokens)
        reply = Reply(text, completion.truncated, prompt.reasoning_prefilled)
        return Episode(prompt, completion, text, self.environment.score(prompt.problem, reply))

    def examples(self, group: Group) -> list[dict[str, Any]]:
        return [
            {
                "origin": episode.prompt.problem.origin,
                "prompt": self.tokenizer.decode(episode.prompt.tokens),
                "completion": episode.text,
                "answer": episode.score.grade.answer,
                "gold": episode.prompt.problem.answer,
                "reward": episode.reward,
                "truncated": episode.completion.truncated,
            }
            for episode in group
        ]


def training_samples(groups: Sequence[Group], mask_truncated: bool) -> list[list[Sample]]:
    """Each sequence's weights sum to 1, which makes the loss a mean over tokens and then over sequences."""
    advantages = OBJECTIVES["grpo"].advantages(np.array([[episode.reward for episode in group] for group in groups]))
    return [
        [_sample(episode, advantage, mask_truncated) for episode, advantage in zip(group, row, strict=True)]
        for group, row in zip(groups, advantages, strict=True)
    ]


def _sample(episode: Episode, advantage: float, mask_truncated: bool) -> Sample:
    completion = episode.completion
    tokens = np.concatenate([episode.prompt.tokens, completion.tokens])
    sampled = np.arange(len(tokens)) >= len(episode.prompt.tokens)
    weight = 0 if mask_truncated and completion.truncated else 1 / len(completion.tokens)
    logprobs = np.concatenate([np.zeros(len(episode.prompt.tokens)), completion.logprobs])
    versions = np.where(sampled, completion.version, -1)
    # The last token was never an input, so any experts can stand in for its own.
    experts = np.concatenate([*completion.experts, completion.experts[-1][-1:]]) if completion.experts else None
    return Sample(tokens, sampled * weight, logprobs, sampled * advantage, versions, experts)


def rollout_metrics(groups: Sequence[Group]) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group]
    rewards = np.array([[episode.reward for episode in group] for group in groups])
    metrics = {
        "reward/mean": rewards.mean(),
        "reward/std": rewards.std(),
        "reward/uniform_groups": (np.ptp(rewards, axis=1) == 0).mean(),
        "rollout/length": np.mean([len(episode.completion.tokens) for episode in episodes]),
        "rollout/truncated": np.mean([episode.completion.truncated for episode in episodes]),
        "rollout/grader_failures": sum(episode.score.grade.grader_failed for episode in episodes),
    }
    for name in episodes[0].score.rewards:
        metrics[f"reward/{name}"] = np.mean([episode.score.rewards[name] for episode in episodes])
    if metrics["rollout/truncated"] == 1:
        logging.warning("Every completion of this step was cut off by rollout.max_new_tokens.")
    elif metrics["reward/uniform_groups"] == 1:
        logging.warning("No group of this step has two different rewards, so there is nothing to learn from.")
    return {name: float(value) for name, value in metrics.items()}
