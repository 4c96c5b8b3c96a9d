"""The balance loss of a mixture of experts: E · Σ f P, over the E experts.

f is the share of tokens that choose an expert, and P is its mean probability. Both are means over all layers and all
tokens of a step. Only P has a gradient, so once f is known, the loss is a sum over the step's passes.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from maxqwen.data.batch import Batch
from maxqwen.layers.moe import Routing

# What a pass is told of its step. Every row has a copy, so that these are split over the devices as any signal is.
_OTHERS_LOAD = "others_load"
_STEP_COUNT = "step_count"


def with_step_totals(batches: Sequence[Batch], loads: ArrayLike) -> list[Batch]:
    """Tells each host batch how the others load the experts. `loads` has a row for each batch."""
    loads = np.asarray(loads, np.float64)
    count = sum(int((batch.loss_weights > 0).sum()) for batch in batches)
    told = []
    for batch, load in zip(batches, loads, strict=True):
        rows = len(batch.tokens)
        others = np.tile(loads.sum(0) - load, (rows, 1)).astype(np.float32)
        told.append(batch.with_signals(**{_OTHERS_LOAD: others, _STEP_COUNT: np.full(rows, count, np.float32)}))
    return told


def balance_loss(routing: Routing, batch: Batch) -> tuple[Array, Array]:
    """This pass's part of the step's loss, and that part times the count by which the learner will divide it."""
    load = batch.signals[_OTHERS_LOAD][0] + routing.load.sum(0, dtype=jnp.float32)
    choices = load.sum() / routing.experts.shape[-1]  # one for each token in each layer
    part = len(load) * jnp.sum(load / choices * routing.probability.sum(0) / choices)
    return part, part * batch.signals[_STEP_COUNT][0]
