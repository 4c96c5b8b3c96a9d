"""Accuracy on held-out problems."""

from collections.abc import Sequence

import numpy as np

from maxqwen.rl.collect import Group


def evaluation_metrics(name: str, groups: Sequence[Group]) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group]
    # Samples of one problem are not independent, so the standard error is over problems.
    accuracies = np.array([np.mean([episode.score.grade.correct for episode in group]) for group in groups])
    metrics = {
        "accuracy": accuracies.mean(),
        "accuracy_stderr": np.sqrt(accuracies.var() / max(len(accuracies) - 1, 1)),
        "format": np.mean([episode.score.grade.formatted for episode in episodes]),
        "truncated": np.mean([episode.completion.truncated for episode in episodes]),
        "length": np.mean([len(episode.completion.tokens) for episode in episodes]),
        "grader_failures": sum(episode.score.grade.grader_failed for episode in episodes),
    }
    return {f"eval/{name}/{key}": float(value) for key, value in metrics.items()}
