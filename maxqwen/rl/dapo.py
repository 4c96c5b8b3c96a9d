"""What DAPO does to a step's episodes before they are trained on."""

from collections.abc import Callable

from maxqwen.rl.episodes import Group, Rollout, is_uniform, survivors
from maxqwen.rl.objectives import length_penalty
from maxqwen.rl.outages import check_failures

# (position in the data, number of problems, what sets this draw's random numbers apart) -> their groups
type PlayProblems = Callable[[int, int, tuple[int, ...]], list[Group]]


def resample(rollout: Rollout, play: PlayProblems, step: int, attempts: int) -> None:
    """Replaces groups of equal rewards, which teach nothing, with groups on the next problems."""
    first = rollout.groups
    kept = [group for group in first if not is_uniform(group)]
    later: list[Group] = []
    for attempt in range(1, attempts + 1):
        if missing := len(first) - len(kept):
            groups = play(rollout.next_prompt, missing, (step, attempt))
            rollout.next_prompt += missing
            kept += [group for group in groups if not is_uniform(group)]
            later += groups
    if failed := sum(episode.has_failed for group in later for episode in group):
        rollout.metrics["rollout/failed"] += failed
        check_failures(first + later, rides_out=True)  # If an outage lasts, the next step will meet it.
    rollout.metrics |= {"rollout/resampled": len(later), "rollout/missing_groups": len(first) - len(kept)}
    # With none at all the step still runs, so that the sampler is still checked.
    rollout.groups = kept or first


def penalise_length(rollout: Rollout, limit: int, stretch: int | None) -> None:
    """Adds the reward `overlong`, which falls over the last `stretch` tokens before the limit."""
    episodes = [episode for group in survivors(rollout.groups) for episode in group]
    penalties = [length_penalty(max(episode.lengths), limit, stretch) for episode in episodes]
    for episode, penalty in zip(episodes, penalties, strict=True):
        episode.rewards["overlong"] = episode.rewards.get("overlong", 0) + penalty
    rollout.metrics["reward/overlong"] = sum(penalties) / len(penalties)
