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
    """Whether most episodes were lost, and most of those for a cause that may pass with time or with other replies."""
    lost = _lost(groups)
    may_pass = [episode for episode in lost if _is_transient(episode) or not episode.failure]
    return 2 * len(lost) > sum(map(len, groups)) and 2 * len(may_pass) > len(lost)


def check_failures(groups: Sequence[Group], *, rides_out: bool = False) -> None:
    """Warns of failed episodes. If most are lost it stops the run, unless that `rides_out` an outage."""
    episodes = [episode for group in groups for episode in group]
    lost = _lost(groups)
    if 2 * len(lost) > len(episodes):
        summary = _summary(lost, len(episodes))
        if rides_out and is_outage(groups):
            _log.warning("%s. This counts as an outage, so the run goes on without these results.", summary)
        elif 2 * sum(map(_is_transient, lost)) > len(lost):
            raise EpisodesFailed(f"{summary}. Run the same command again when the service or the environment answers")
        else:
            raise EpisodesFailed(f"{summary}. Mend the environment, and run the same command again")
    elif failed := [episode for episode in episodes if episode.has_failed]:
        summary = _summary(failed, len(episodes))
        if any(not episode.failure for episode in failed):
            summary += ". Those that a reply may have caused earn environment.failure_reward"
        elif any(episode.lengths and episode.error and not episode.error.is_blameless for episode in failed):
            summary += ". If a reply can cause that, set environment.failure_reward so that it does not pay"
        _log.warning("%s.", summary)


def _lost(groups: Sequence[Group]) -> list[Episode]:
    """Those that earned `environment.failure_reward` count only if no episode shows that the environment works."""
    episodes = [episode for group in groups for episode in group]
    return episodes if all(each.has_failed for each in episodes) else [each for each in episodes if each.failure]


def _is_transient(episode: Episode) -> bool:
    return bool(episode.error and episode.error.is_transient)


def _summary(failed: Sequence[Episode], played: int) -> str:
    messages = [episode.error.message if episode.error else str(episode.failure) for episode in failed]
    commonest = Counter(messages).most_common(1)[0][0]
    origin = failed[messages.index(commonest)].origin
    summary = f"{len(failed)} of {played} episodes failed, most often with {commonest}, as on {origin}"
    if "is None, not a finite number" in commonest:
        summary += ". A failed episode is not trained on, so give a wrong answer a reward of 0"
    return summary
