"""SFT's loss: cross-entropy or the user's own, and beside it the MTP layer's loss and the experts' balance loss."""

from jaxtyping import Array, Float

from maxqwen.data.batch import Batch
from maxqwen.model import Model
from maxqwen.sft.balance import balance_loss
from maxqwen.train.loss import TokenLoss, Tokens, summed_loss
from maxqwen.train.mtp import mtp_logprobs
from maxqwen.train.scorer import score


def cross_entropy(tokens: Tokens) -> Float[Array, "B T"]:
    """The default loss."""
    return -tokens.logprobs


def supervised_batch_loss(
    model: Model, batch: Batch, mtp_weight: float = 0, loss: TokenLoss = cross_entropy, balance_weight: float = 0
) -> tuple[Array, tuple[dict[str, Array], None]]:
    """The batch's summed loss, and its sums for the metrics."""
    scores = score(model, batch)
    total, sums = summed_loss(loss, scores, batch._replace(signals={}))
    if balance_weight and scores.routing:
        sums["balance"], summed = balance_loss(scores.routing, batch)
        total += balance_weight * summed
    if mtp_weight:
        logprobs, wanted = mtp_logprobs(model, scores.hidden, batch)
        sums |= {"mtp_loss": -logprobs.sum(), "mtp_trained": wanted.sum()}
        total += mtp_weight * sums["mtp_loss"]
    return total, (sums, None)
