"""SFT's loss: cross-entropy or the user's own, and beside it that of the multi-token prediction layer."""

from jaxtyping import Array, Float

from maxqwen.data.batch import Batch
from maxqwen.model import Model
from maxqwen.train.loss import TokenLoss, Tokens, summed_loss
from maxqwen.train.mtp import mtp_logprobs
from maxqwen.train.scorer import score


def cross_entropy(tokens: Tokens) -> Float[Array, "B T"]:
    """The default loss."""
    return -tokens.logprobs


def supervised_batch_loss(
    model: Model, batch: Batch, mtp_weight: float = 0, loss: TokenLoss = cross_entropy
) -> tuple[Array, tuple[dict[str, Array], None]]:
    """The batch's summed loss, and its sums for the metrics."""
    scores = score(model, batch)
    total, sums = summed_loss(loss, scores, batch)
    if mtp_weight:
        logprobs, wanted = mtp_logprobs(model, scores.hidden, batch)
        sums |= {"mtp_loss": -logprobs.sum(), "mtp_trained": wanted.sum()}
        total += mtp_weight * sums["mtp_loss"]
    return total, (sums, None)
