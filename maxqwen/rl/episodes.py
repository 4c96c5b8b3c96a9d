"""Episodes, and what is logged about them."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maxqwen.chat.reply import Reply
from maxqwen.config.redaction import masked
from maxqwen.data.batch import Sample
from maxqwen.engine import Completion
from maxqwen.envs.protocol import StepResult
from maxqwen.errors import RunError
from maxqwen.model import Model

_log = logging.getLogger(__name__)


class EpisodesFailed(RunError):
    """Most episodes of a step or an evaluation failed. Every host raises this at the same point."""


@dataclass
class Episode:
    """One attempt at a problem, of one or more turns."""

    origin: str
    prompt: str = ""
    transcript: list[str] = field(default_factory=list)  # the replies, and between them what the environment said
    samples: list[Sample] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # of each reply, in tokens
    rewards: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    truncated: bool = False  # a reply reached rollout.max_new_tokens
    unfinished: bool = False  # it reached environment.max_turns or data.max_prompt_tokens
    failure: str | None = None
    version: int | None = None  # of the oldest weights that read or sampled any of it

    @property
    def reward(self) -> float:
        """The sum of its rewards."""
        return sum(self.rewards.values())

    def add_reply(self, reply: Reply, completion: Completion) -> None:
        """Records a turn of the model's."""
        self.transcript.append(str(reply))
        self.lengths.append(len(completion.tokens))
        self.version = completion.version if self.version is None else min(self.version, completion.version)
        self.truncated |= reply.truncated

    def add_result(self, result: StepResult) -> None:
        """Records the environment's answer to a turn."""
        for name, reward in result.rewards.items():
            self.rewards[name] = self.rewards.get(name, 0) + reward
        self.info |= result.info
        self.transcript += [f"[{message['role']}] {message['content']}" for message in result.messages]

    def record(self) -> dict[str, Any]:
        """The episode as JSON, for the logs and `maxqwen eval --completions`, with secrets masked."""
        texts = {"origin": self.origin, "prompt": self.prompt, "completion": "\n".join(self.transcript)}
        results = {"reward": self.reward, "truncated": self.truncated}
        info = {name: value for name, value in self.info.items() if name not in texts}
        return masked(texts | info | results | ({"failure": self.failure} if self.failure else {}))


Group = list[Episode]


@dataclass
class Check:
    """For a parity check: samples that one version of the weights alone produced, and the trainer's copy of that."""

    version: int
    snapshot: Model | None  # None on a host that only samples, and once the trainer has used it
    samples: list[list[Sample]]  # by group
    metrics: dict[str, float] = field(default_factory=dict)  # what the trainer found


@dataclass
class Rollout:
    """One step's episodes. It has checks only if earlier weights than those that train on it may have sampled it."""

    groups: list[Group]
    metrics: dict[str, float]
    next_prompt: int  # the position in the data after its problems
    check: Check | None = None  # its own
    due_checks: list[Check] = field(default_factory=list)  # of this step and later ones, to be made before the update


def survivors(groups: Sequence[Group]) -> list[Group]:
    """The groups without their failed episodes. A group that has none left is dropped."""
    kept = ([episode for episode in group if not episode.failure] for group in groups)
    return [group for group in kept if group]


def is_uniform(group: Group) -> bool:
    """Whether all its rewards are equal, so that it teaches nothing."""
    return len({episode.reward for episode in group if not episode.failure}) < 2


def check_failures(groups: Sequence[Group]) -> None:
    """Warns of failed episodes, and stops the run if they are the majority."""
    episodes = [episode for group in groups for episode in group]
    causes = Counter(episode.failure for episode in episodes if episode.failure)
    if not causes:
        return
    cause = causes.most_common(1)[0][0]
    origin = next(episode.origin for episode in episodes if episode.failure == cause)
    summary = f"{causes.total()} of {len(episodes)} episodes failed, most often with {cause}, as on {origin}"
    if "is None, not a finite number" in cause:
        summary += ". A failed episode is not trained on, so give a wrong answer a reward of 0"
    if 2 * causes.total() > len(episodes):
        raise EpisodesFailed(f"{summary}. Mend the environment, and run the same command again")
    _log.warning("%s.", summary)


def check_versions(group: Group, oldest: int, newest: int) -> None:
    """Only weights that were loaded while the group was open may have touched it."""
    versions = {episode.version for episode in group if episode.version is not None}
    versions |= {int(sample.signals["versions"].max()) for episode in group for sample in episode.samples}
    if others := versions.difference(range(oldest, newest + 1)):
        raise RunError(f"the sampler used the weights of step {min(others)}, not {oldest}: a sync was skipped")


def episode_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """What training and evaluation both log. Failed episodes are in no mean."""
    episodes = [episode for group in survivors(groups) for episode in group]
    played = sum(map(len, groups))
    metrics = {
        "failed": played - len(episodes),
        "failed_share": (played - len(episodes)) / played,
        "length": np.mean([sum(episode.lengths) for episode in episodes]) if episodes else 0,
        "turns": np.mean([len(episode.lengths) for episode in episodes]) if episodes else 0,
        "truncated": np.mean([episode.truncated for episode in episodes]) if episodes else 0,
        "unfinished": np.mean([episode.unfinished for episode in episodes]) if episodes else 0,
        "grader_failures": sum(episode.info.get("grader_failed") is True for episode in episodes),
    }
    return {name: float(value) for name, value in metrics.items()}


def reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """The mean of each reward over the episodes that did not fail. It is NaN if there are none."""
    episodes = [episode for group in survivors(groups) for episode in group]
    rewards = [episode.reward for episode in episodes] or [np.nan]
    names = dict.fromkeys(name for episode in episodes for name in episode.rewards)
    parts = {name: np.mean([episode.rewards.get(name, 0) for episode in episodes]) for name in names}
    metrics = {"mean": np.mean(rewards), "std": np.std(rewards)} | parts
    return {f"reward/{name}": float(value) for name, value in metrics.items()}


def staleness_metrics(groups: Sequence[Group], version: int) -> dict[str, float]:
    """By how many steps the sampler's weights lag that version: the mean over tokens, and the most for any cache."""
    episodes = [episode for group in survivors(groups) for episode in group]
    sampled = [sample.signals["versions"][sample.scored] for episode in episodes for sample in episode.samples]
    oldest = min(episode.version for episode in episodes if episode.version is not None)
    mean = np.concatenate(sampled).mean()
    return {"rollout/staleness": float(version - mean), "rollout/max_staleness": float(version - oldest)}


def rollout_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """What a step logs of its episodes. It stops the run if most of them failed."""
    check_failures(groups)
    metrics = {f"rollout/{name}": value for name, value in episode_metrics(groups).items()}
    metrics |= reward_metrics(groups) | {"reward/uniform_groups": float(np.mean(list(map(is_uniform, groups))))}
    if metrics["rollout/truncated"] == 1:
        _log.warning("Every completion of this step was cut off by rollout.max_new_tokens.")
    elif metrics["rollout/unfinished"] == 1:
        _log.warning("Every episode of this step was ended by environment.max_turns or data.max_prompt_tokens.")
    elif metrics["reward/uniform_groups"] == 1:
        _log.warning("No group of this step has two different rewards, so there is nothing to learn from.")
    return metrics
