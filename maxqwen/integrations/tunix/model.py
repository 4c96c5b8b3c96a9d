"""A model and a tokenizer, called as Tunix calls them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from maxqwen.chat import Renderer
from maxqwen.data.batch import Layout
from maxqwen.distributed.mesh import TRAINER_RULES, batch_shards
from maxqwen.errors import UserError
from maxqwen.layers.weight import weight_sharding
from maxqwen.model import Model

# Tunix masks by token id. Qwen's pad token is also a stop token, which must be trained on, so this is no token at all.
PAD_ID = -1


class TunixModel(nnx.Module):
    """Wraps a maxqwen model in the call that Tunix's trainers make."""

    def __init__(self, model: Model, mesh: Mesh) -> None:
        self.model = model
        self.mesh = mesh.abstract_mesh
        # Tunix lays out the optimizer's state by this. Without it, every device would hold all of that state.
        for weight in nnx.to_flat_state(nnx.state(model)).leaves:
            spec = weight_sharding(weight, mesh, TRAINER_RULES).spec
            weight.set_metadata(out_sharding=tuple(spec), eager_sharding=False)

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        cache: None,
        attention_mask: Array | None,
        segment_ids: Int[Array, "B T"],
    ) -> tuple[Float[Array, "B T V"], None]:
        """Only `segment_ids` mark the padding, on either side: an attention mask cannot keep it out of a recurrence."""
        if len(tokens) % batch_shards(self.mesh):
            raise UserError(
                f"a micro-batch of {len(tokens)} sequences (prompts × num_generations) cannot be split over the "
                f"mesh's {batch_shards(self.mesh)} batch shards"
            )
        # Tunix enters its mesh in a way that `shard_map` does not see.
        with jax.sharding.use_abstract_mesh(self.mesh):
            hidden, _, _ = self.model(jnp.maximum(tokens, 0), Layout(segment_ids, positions))
            return self.model.project(hidden), None


class TunixTokenizer:
    """Wraps a `Renderer` in the methods that Tunix expects of a tokenizer."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self.encode = renderer.encode
        self.decode = renderer.decode

    def bos_id(self) -> None:
        """Returns None, because the chat template writes any token that starts a text."""

    def eos_id(self) -> int:
        """Returns the first of the ids that end a turn."""
        return self._renderer.stop_ids[0]

    def pad_id(self) -> int:
        """Returns the id that pads a row, which is outside the vocabulary."""
        return PAD_ID

    def apply_chat_template(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool,
        tokenize: bool,
        enable_thinking: bool | None = None,
    ) -> str | list[int]:
        """Returns the prompt for the assistant's next turn, as marked text or, with `tokenize`, as ids."""
        if not add_generation_prompt:
            raise ValueError("only prompts can be rendered: add_generation_prompt must be True")
        text = self._renderer.render(messages, thinking=enable_thinking)
        return self.encode(text) if tokenize else text
