"""The model that the plug-in registers: maxqwen's own, behind the call that vLLM's runner makes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh
from jax.stages import Lowered
from jaxtyping import Array, Float, Int
from tpu_inference.kernels.ragged_paged_attention.v3 import kernel
from tpu_inference.layers.common.attention_metadata import AttentionMetadata
from tpu_inference.models.common import model_loader
from vllm.config import VllmConfig

from maxqwen.config.architecture import GDN
from maxqwen.data.batch import Layout
from maxqwen.distributed.mesh import lower
from maxqwen.errors import UserError
from maxqwen.integrations.vllm.caches import Pages, Slots, read_step
from maxqwen.integrations.vllm.setup import Setup
from maxqwen.layers.weight import shardings_of
from maxqwen.model import Model

ARCHITECTURE = "MaxqwenForCausalLM"


def register_with_vllm() -> None:
    """Adds maxqwen's model to the architectures that vLLM can build."""
    model_loader.register_model(ARCHITECTURE, MaxqwenForCausalLM)


def setup_of(vllm_config: VllmConfig) -> Setup:
    """The `Setup` that travels in vLLM's config."""
    return vllm_config.additional_config["maxqwen"]


def layer_name(number: int) -> str:
    """The name by which vLLM knows a layer's cache."""
    return f"layer.{number}"


class MaxqwenForCausalLM(nnx.Module):
    """The model as vLLM's runner calls it.

    It holds shapes only, so that vLLM allocates no weights. Each call is given the values of the last sync.
    """

    _self_manages_sharding = True

    def __init__(self, vllm_config: VllmConfig, rng: Array, mesh: Mesh) -> None:
        setup = setup_of(vllm_config)
        if setup.architecture.gdn and vllm_config.cache_config.enable_prefix_caching:
            raise UserError(
                "prefix caching cannot be used with recurrent layers: a hit would restore keys and values, "
                "but not the state that goes with them"
            )
        self.model = setup.shapes
        self.chunk = setup.chunk

    def __call__(
        self,
        kv_caches: list[Any],
        input_ids: Int[Array, " T"],
        attention_metadata: Any,
        inputs_embeds: None,
        positions: Int[Array, " T"],
        cache_indices: tuple[tuple[str, int], ...],
        *unused: Any,
    ) -> tuple[list[Any], Float[Array, "T H"], list[Array], Array | None]:
        names = [layer_name(number) for number in range(len(kv_caches))]
        # vLLM orders caches by their group, and has metadata by layer only if there are several groups.
        indices = [dict(cache_indices)[name] for name in names]
        metadata = [
            attention_metadata[name] if isinstance(attention_metadata, dict) else attention_metadata for name in names
        ]
        caches, hidden, experts = forward(self.model, [kv_caches[n] for n in indices], input_ids, metadata, self.chunk)
        return [caches[indices.index(n)] for n in range(len(caches))], hidden, [], experts

    def compute_logits(self, hidden: Float[Array, "requests H"]) -> Float[Array, "requests V"]:
        """Turns each request's last hidden state into FP32 logits."""
        return self.model.project(hidden[None])[0]

    def modules(self) -> list[Any]:
        """vLLM looks here for torch modules to shut down."""
        return []


def forward(
    model: Model, arrays: list[Any], tokens: Int[Array, " T"], metadata: list[AttentionMetadata], chunk: int
) -> tuple[list[Any], Float[Array, "T H"], Int[Array, "T layers k"] | None]:
    """Runs one step's tokens through the model. Returns the updated caches, the hidden states and an MoE's experts."""
    step = read_step(metadata[0])
    caches: Any = tuple(
        Slots(held, own.mamba_state_indices, step, chunk) if kind == GDN else Pages(held, own.block_tables, step)
        for kind, held, own in zip(model.architecture.layer_types, arrays, metadata, strict=True)
    )
    hidden, caches, routing = model(
        tokens[None], Layout(step.live[None].astype(jnp.int32), step.positions[None]), caches
    )
    experts = None if routing is None else routing.experts[:, 0].swapaxes(0, 1).astype(jnp.int16)
    return [cache.arrays for cache in caches], hidden[0], experts


def lower_forward(setup: Setup) -> Iterator[tuple[str, Lowered]]:
    """The forward pass at each length of step, from shapes alone."""
    caches = setup.caches()
    requests = setup.shaped((setup.rows,))
    program = jax.jit(forward, donate_argnums=1, static_argnums=4, out_shardings=(shardings_of(caches), None, None))
    for name, length in setup.step_tokens.items():
        tokens = setup.shaped((length,))
        metadata = AttentionMetadata(
            input_positions=tokens,
            block_tables=setup.shaped((setup.rows * setup.max_length // setup.page_size,)),
            seq_lens=requests,
            query_start_loc=setup.shaped((setup.rows + 1,)),
            request_distribution=setup.shaped((3,)),
            mamba_state_indices=requests,
        )
        with _tiled_for_the_mesh():
            lowered = lower(program, setup.mesh, setup.shapes, caches, tokens, [metadata] * len(caches), setup.chunk)
        yield name, lowered


@contextmanager
def _tiled_for_the_mesh() -> Iterator[None]:
    """vLLM's kernel asks which TPU this machine has, and takes no argument for it. A plan is for another machine."""
    of_this_machine = kernel.get_tpu_version
    kernel.get_tpu_version = lambda: pltpu.get_tpu_info().generation
    try:
        yield
    finally:
        kernel.get_tpu_version = of_this_machine
