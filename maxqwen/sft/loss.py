"""Cross-entropy, as sums: the learner divides once, by the whole step's trained tokens."""

from jaxtyping import Array

from maxqwen.batch import Batch
from maxqwen.model import Model
from maxqwen.ops.logprobs import token_logprobs


def cross_entropy(model: Model, batch: Batch) -> tuple[Array, tuple[dict[str, Array], None]]:
    trained = batch.loss_weights > 0
    hidden, routing = model.hidden_states(batch)
    logprobs, _ = token_logprobs(hidden, model.head, batch.targets, trained, 1.0)
    sums = {"trained": trained.sum()} | ({"load": routing.load} if routing else {})
    return -logprobs.sum(), (sums, None)
