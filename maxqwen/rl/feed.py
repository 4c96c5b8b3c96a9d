"""Which problems each step gets, and its episodes. Both follow from the seed, the step and one position in the data."""

from dataclasses import dataclass
from typing import Any

from maxqwen.config.schema import Config
from maxqwen.data.order import PromptOrder
from maxqwen.data.problems import ProblemSet
from maxqwen.engine import Sampling
from maxqwen.rl.collect import Collector
from maxqwen.rl.episodes import Group, check_failures, is_uniform, rollout_metrics, survivors
from maxqwen.rl.objectives import OBJECTIVES, length_penalty

_TRAINING_STREAM = 0


@dataclass
class Rollout:
    groups: list[Group]
    metrics: dict[str, float]
    next_prompt: int  # the position after its problems
    version: int = -1  # of the weights that sampled it
    witness: Any = None  # the trainer's copy of those weights, until the two have been compared


class Feed:
    def __init__(self, problems: ProblemSet, collector: Collector, config: Config) -> None:
        self._problems, self._collector, self._config = problems, collector, config
        self._order = PromptOrder(len(problems), config.seed)
        self.position = 0

    def sample(self, step: int) -> Rollout:
        rl, objective = self._config.rl, OBJECTIVES[self._config.rl.objective]
        drawn = self._draw(rl.prompts_per_step, (step,))
        # Of the first draw alone, which is a fair sample of the data.
        metrics, groups = rollout_metrics(drawn), drawn
        if objective.resamples:
            groups = self._resample(drawn, step, metrics)
        if objective.penalises_length:
            self._penalise_length(groups, metrics)
        return Rollout(groups, metrics, self.position)

    def in_flight(self, trained: Rollout) -> list[str]:
        """The problems that were drawn after those of `trained`. Only the leading host knows them."""
        indices = self._order.take(trained.next_prompt, self.position - trained.next_prompt)
        return [problem.origin for problem in self._problems.pick(indices)]

    def _draw(self, count: int, key: tuple[int, ...]) -> list[Group]:
        config, rollout = self._config, self._config.rollout
        problems = self._problems.pick(self._order.take(self.position, count))
        self.position += count
        sampling = Sampling(rollout.max_new_tokens, rollout.temperature, rollout.top_k, rollout.top_p, rollout.stop)
        return self._collector.collect(problems, config.rl.group_size, sampling, (config.seed, _TRAINING_STREAM, *key))

    def _resample(self, first: list[Group], step: int, metrics: dict[str, float]) -> list[Group]:
        """Replaces groups of equal rewards, which teach nothing, with groups on the next problems."""
        kept = [group for group in first if not is_uniform(group)]
        later: list[Group] = []
        for attempt in range(1, self._config.rl.max_resamples + 1):
            if missing := len(first) - len(kept):
                groups = self._draw(missing, (step, attempt))
                kept += [group for group in groups if not is_uniform(group)]
                later += groups
        if failed := sum(bool(episode.failure) for group in later for episode in group):
            metrics["rollout/failed"] += failed
            check_failures(first + later)
        metrics |= {"rollout/resampled": len(later), "rollout/missing_groups": len(first) - len(kept)}
        # With none at all the step still runs, so that the sampler is still checked.
        return kept or first

    def _penalise_length(self, groups: list[Group], metrics: dict[str, float]) -> None:
        limit, stretch = self._config.rollout.max_new_tokens, self._config.rl.overlong_tokens
        episodes = [episode for group in survivors(groups) for episode in group]
        penalties = [length_penalty(max(episode.lengths), limit, stretch) for episode in episodes]
        for episode, penalty in zip(episodes, penalties, strict=True):
            episode.rewards["overlong"] = episode.rewards.get("overlong", 0) + penalty
        metrics["reward/overlong"] = sum(penalties) / len(penalties)
