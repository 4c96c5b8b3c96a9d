"""Chooses the tokens of each step's parity check when sampling overlaps training, and keeps the weights for it.

A token that follows a change of weights was sampled from caches of two versions, which no pass of the trainer's can
reproduce. So an episode counts only as far as its first version sampled it.
"""

from collections import deque
from collections.abc import Iterable, Mapping

import numpy as np

from maxqwen.data.batch import Sample
from maxqwen.model import Model
from maxqwen.rl.episodes import Check, Group

# The gap is a mean, and in bf16 a single token may be over its limit.
ENOUGH_TOKENS = 64


class ParityChecks:
    """Holds the snapshots of the last `versions` that the engine loaded, and makes one `Check` for each step.

    A step's longest episode may outlast any number of versions. So before a snapshot goes, it is used for the steps in
    flight, with those of their episodes that have ended. Groups are named by their positions in the data.
    """

    def __init__(self, versions: int) -> None:
        self.due: deque[Check] = deque()  # for the trainer to take
        self._versions = versions
        self._snapshots: dict[int, Model | None] = {}
        self._early: dict[int, Check] = {}  # by the position of a group that it has samples of

    def hold(self, version: int, snapshot: Model | None, in_flight: Iterable[Mapping[int, Group]]) -> None:
        """Takes the snapshot of the version that is about to be loaded. `in_flight` has each step's ended episodes."""
        if len(self._snapshots) == self._versions:
            oldest = min(self._snapshots)
            for groups in in_flight:
                if self._early.keys().isdisjoint(groups) and (check := self._make([oldest], groups.values())):
                    self._early[next(at for at, group in groups.items() if _pure(group, oldest))] = check
            del self._snapshots[oldest]
        self._snapshots[version] = snapshot

    def of_step(self, positions: range, groups: list[Group]) -> Check | None:
        """The check of a step that has ended. There is none if the versions that are held sampled too little of it."""
        early = [check for position, check in self._early.items() if position in positions]
        self._early = {position: check for position, check in self._early.items() if position >= positions.stop}
        if early:
            return early[0]
        sampled = sum(_tokens(episode.samples) for group in groups for episode in group)
        return self._make(self._snapshots, groups, min(ENOUGH_TOKENS, max(1, sampled / 2)))

    def of_probe(self, group: Group) -> Check | None:
        """The check of a group that was sampled just for it, unless the weights changed too soon for that as well."""
        return self._make(self._snapshots, [group], 1)

    def _make(self, versions: Iterable[int], groups: Iterable[Group], least: float = ENOUGH_TOKENS) -> Check | None:
        choices = {version: [_pure(group, version) for group in groups] for version in versions}
        counts = {version: sum(map(_tokens, choice)) for version, choice in choices.items()}
        version = max(counts, key=counts.__getitem__)
        if counts[version] < least:
            return None
        # The trainer scores one pass, which takes the first groups.
        samples = sorted(filter(None, choices[version]), key=_tokens, reverse=True)
        check = Check(version, self._snapshots[version], samples)
        self.due.append(check)
        return check


def _pure(group: Group, version: int) -> list[Sample]:
    """The samples of the episodes that began under that version, each cut after the last token that it sampled."""
    samples = (sample for episode in group if episode.version == version for sample in episode.samples)
    places = ((sample, np.flatnonzero(sample.signals["versions"] == version)) for sample in samples)
    return [sample[: own[-1] + 1] for sample, own in places if len(own)]


def _tokens(samples: list[Sample]) -> int:
    return sum(int(sample.scored.sum()) for sample in samples)
