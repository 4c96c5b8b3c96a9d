"""The softmax's terms from logits that are written out once, whatever the number of shifts."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from kernels_pallas.arrays import full_precision


class Terms(NamedTuple):
    """What each token's softmax is built from. A logit's numerator is exp(logit - shift)."""

    peak: Float[Array, " N"]  # the largest logit
    total: Float[Array, " N"]  # of the numerators
    weighted: Float[Array, " N"]  # the sum of each numerator times its logit
    numerators: Float[Array, "N V"]  # in the head's dtype, with 0 for the target's


def prepare(hidden: Array, head: Array, targets: Array, temperature: float) -> tuple[Array, Callable[[Array], Terms]]:
    """Returns each target's logit, and a function that reduces the stored logits for a given shift."""
    products = jnp.einsum("nh,vh->nv", hidden, head, precision=full_precision(head), preferred_element_type=jnp.float32)

    def terms(shift: Array) -> Terms:
        logits = products / temperature
        numerators = jnp.exp(logits - shift[:, None])
        others = jnp.where(jnp.arange(len(head)) == targets[:, None], 0, numerators).astype(head.dtype)
        return Terms(logits.max(-1), numerators.sum(-1), (numerators * logits).sum(-1), others)

    own = products.at[jnp.arange(len(hidden)), targets]
    return own.get(mode="fill", fill_value=0, wrap_negative_indices=False) / temperature, terms
