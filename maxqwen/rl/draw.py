"""Which problems a step gets, and its episodes. Both follow from the seed, the step and one position in the data."""

from collections.abc import Callable
from dataclasses import dataclass

from maxqwen.config.schema import RLConfig
from maxqwen.rl.episodes import Group, check_failures, is_uniform, rollout_metrics, survivors
from maxqwen.rl.objectives import OBJECTIVES, length_penalty
from maxqwen.rl.parity import Check

# (position in the data, number of problems, what sets this draw's random numbers apart) -> their groups
type PlayProblems = Callable[[int, int, tuple[int, ...]], list[Group]]


@dataclass
class Rollout:
    """One step's episodes."""

    groups: list[Group]
    metrics: dict[str, float]
    next_prompt: int  # the position after its problems
    check: Check | None = None  # its parity check, if the weights that train on it may not be those that sampled it


def draw_step(play: PlayProblems, step: int, position: int, config: RLConfig, max_new_tokens: int) -> Rollout:
    """Plays the step's problems, from `position` on, and more of them if the objective resamples."""
    objective = OBJECTIVES[config.objective]
    groups = play(position, config.prompts_per_step, (step,))
    # The metrics are of the first draw alone, which is a fair sample of the data.
    rollout = Rollout(groups, rollout_metrics(groups), position + len(groups))
    if objective.resamples:
        _resample(rollout, play, step, config.max_resamples)
    if objective.penalises_length:
        _penalise_length(rollout, max_new_tokens, config.overlong_tokens)
    return rollout


def _resample(rollout: Rollout, play: PlayProblems, step: int, attempts: int) -> None:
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
    if failed := sum(bool(episode.failure) for group in later for episode in group):
        rollout.metrics["rollout/failed"] += failed
        check_failures(first + later)
    rollout.metrics |= {"rollout/resampled": len(later), "rollout/missing_groups": len(first) - len(kept)}
    # With none at all the step still runs, so that the sampler is still checked.
    rollout.groups = kept or first


def _penalise_length(rollout: Rollout, limit: int, stretch: int | None) -> None:
    episodes = [episode for group in survivors(rollout.groups) for episode in group]
    penalties = [length_penalty(max(episode.lengths), limit, stretch) for episode in episodes]
    for episode, penalty in zip(episodes, penalties, strict=True):
        episode.rewards["overlong"] = episode.rewards.get("overlong", 0) + penalty
    rollout.metrics["reward/overlong"] = sum(penalties) / len(penalties)
