"""What a run does when episodes fail: it warns of a few, rides out a service's outage, and otherwise stops."""

import logging
from collections import Counter
from collections.abc import Sequence

from maxqwen.errors import RunError
from maxqwen.rl.episodes import Episode, Group

_log = logging.getLogger(__name__)


class EpisodesFailed(RunError):
    """Most episodes of a step or an evaluation failed. Every host raises this at the same point."""


def is_outage(groups: Sequence[Group]) -> bool:
    """Whether most episodes were lost, and most of those for a cause that may pass."""
    lost = _lost(groups)
    transient = [episode for episode in lost if episode.error and episode.error.is_transient]
    return 2 * len(lost) > sum(map(len, groups)) and 2 * len(transient) > len(lost)


def check_failures(groups: Sequence[Group], *, rides_out: bool = False) -> None:
    """Warns of failed episodes. If they are the majority it stops the run, unless that `rides_out` an outage."""
    episodes = [episode for group in groups for episode in group]
    lost = _lost(groups)
    if 2 * len(lost) > len(episodes):
        summary = _summary(lost, len(episodes))
        if not is_outage(groups):
            raise EpisodesFailed(f"{summary}. Mend the environment, and run the same command again")
        if not rides_out:
            raise EpisodesFailed(f"{summary}. Run the same command again when the service or the environment answers")
        _log.warning("%s. This looks like an outage, so the run goes on without these results.", summary)
    elif failed := [episode for episode in episodes if episode.failure or episode.error]:
        summary = _summary(failed, len(episodes))
        if any(not episode.failure for episode in failed):
            summary += ". Those that a reply may have caused earn environment.failure_reward"
        elif any(episode.lengths and episode.error and not episode.error.is_blameless for episode in failed):
            summary += ". If a reply can cause that, set environment.failure_reward so that it does not pay"
        _log.warning("%s.", summary)


def _lost(groups: Sequence[Group]) -> list[Episode]:
    """A timeout that was given a score counts too, since a service that hangs gives nothing else."""
    return [each for group in groups for each in group if each.failure or (each.error and each.error.is_transient)]


def _summary(failed: Sequence[Episode], played: int) -> str:
    messages = [episode.error.message if episode.error else str(episode.failure) for episode in failed]
    commonest = Counter(messages).most_common(1)[0][0]
    origin = failed[messages.index(commonest)].origin
    summary = f"{len(failed)} of {played} episodes failed, most often with {commonest}, as on {origin}"
    if "is None, not a finite number" in commonest:
        summary += ". A failed episode is not trained on, so give a wrong answer a reward of 0"
    return summary
