"""Calls a loss through the trainer's seam, with log-probs that a test chooses."""

from functools import partial

from maxqwen.rl.objectives import objective_loss
from maxqwen.train.loss import summed_loss
from maxqwen.train.scorer import Scores


def policy_loss(logprobs, old, reference, batch, config):
    """The summed loss, and the sums of what it logs."""
    batch = batch.with_signals(old_logprobs=old, reference_logprobs=reference)
    total, sums = summed_loss(partial(objective_loss, config), Scores(logprobs, None, None, None, None), batch)
    return total, {name.removeprefix("mean of "): value for name, value in sums.items() if "/" in name}
