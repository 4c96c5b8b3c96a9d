"""The multi-token prediction layer: from position t's final hidden state and token t + 1, a state for token t + 2."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from maxqwen.config.architecture import ATTENTION, Architecture
from maxqwen.data.batch import Layout
from maxqwen.distributed.mesh import TOKENS, constrain
from maxqwen.layers.block import Block
from maxqwen.layers.linear import UNSPLIT, Linear
from maxqwen.layers.norm import RMSNorm


class MTP(nnx.Module):
    """One attention block over the joined hidden state and next embedding. It shares the model's head."""

    def __init__(self, architecture: Architecture, backend: str) -> None:
        hidden = architecture.hidden_size
        norm = (hidden, architecture.norm_eps, architecture.zero_centered_norms)
        self.pre_fc_norm_embedding = RMSNorm(*norm)
        self.pre_fc_norm_hidden = RMSNorm(*norm)
        self.fc = Linear(2 * hidden, hidden, UNSPLIT)
        self.layers = nnx.List([Block(architecture, ATTENTION, backend)])
        self.norm = RMSNorm(*norm)

    def __call__(
        self, next_embeddings: Float[Array, "B T H"], hidden: Float[Array, "B T H"], layout: Layout, cache: Any = None
    ) -> tuple[Float[Array, "B T H"], Any]:
        both = jnp.concatenate([self.pre_fc_norm_embedding(next_embeddings), self.pre_fc_norm_hidden(hidden)], axis=-1)
        output, cache, _ = self.layers[0](constrain(self.fc(both), *TOKENS), layout, cache, None)
        return self.norm(output), cache
