"""Estimates what each program needs beyond the resident arrays, by adding up the large buffers that it holds."""

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from maxqwen.config.architecture import GDN, Architecture
from maxqwen.distributed.mesh import exchange_shards
from maxqwen.ops.logprobs import KEPT_TILES, TILE_TOKENS
from maxqwen.plan.layout import RunLayout
from maxqwen.plan.roofline import weights_used

_FP32 = 4


def estimate_working_bytes(layout: RunLayout) -> dict[str, int]:
    """By program. The update and the scorer are left out, since the gradient needs more than either."""
    execution = layout.model.execution
    size = jnp.dtype(execution.dtype).itemsize
    weights = layout.resident[0]["weights"]
    # The compiler casts the whole stack of weights at once, ahead of the loop over layers.
    rounded = weights * size / _FP32 if size < _FP32 else 0
    kept = min(layout.pass_tokens, KEPT_TILES * TILE_TOKENS) if layout.workload.config.trainer.remat != "full" else 0
    softmax = kept * layout.model.architecture.vocab_size // layout.meshes.trainer.shape["tensor"] * size
    # A pass's own gradient is whole before it is added to the step's. The kept softmax is gone by then.
    working = {"gradient": max(weights, softmax) + rounded + _activations(layout, size)}
    if layout.workload.sampler:
        working |= _sampling(layout, size)
    return {name: int(needs) for name, needs in working.items()}


def _sampling(layout: RunLayout, size: int) -> dict[str, float]:
    model = layout.model
    sampler = layout.meshes.sampler
    sizes = layout.engine
    rows, length = sizes.chunks[0]
    # Without a kernel, decoding works on a copy of its rows' states. So does verifying drafts.
    copied = max(0 if layout.has_kernels else sizes.slots, sizes.widths[0] if sizes.draft_tokens else 0)
    sampled = max(sizes.slots, sizes.widths[0] * (1 + sizes.draft_tokens))
    # Split weights are gathered outside the loop over tokens, so all of them at once.
    gathered = weights_used(model, sampler) * size if sampler.shape["fsdp"] > 1 else 0
    logits = sampled * model.architecture.vocab_size // sampler.shape["tensor"] * _FP32
    return {
        # Over several chips, the weights are gathered as stacks and then copied out layer by layer.
        "sync": layout.resident[1]["engine"] * min(2, layout.meshes.trainer.size),
        "prefill": rows * (sizes.state_bytes + length * max(_layer_widths(model.architecture, sampler)) * _FP32),
        "copy": sizes.copies * (sizes.state_bytes + sizes.page_bytes),
        "decode": gathered + 3 * logits + copied * sizes.state_bytes,
    }


def _activations(layout: RunLayout, size: int) -> float:
    shape = layout.model.architecture
    mesh = layout.meshes.trainer
    tokens = layout.pass_tokens
    widths = _layer_widths(shape, mesh)
    depth = len(shape.layer_types)
    saved = depth * shape.hidden_size + (sum(widths) if layout.workload.config.trainer.remat == "elementwise" else 0)
    vocabulary = shape.vocab_size // mesh.shape["tensor"]
    # The gathered head and a tile of logits, each with its gradient. The head's is summed in FP32, then rounded.
    head = vocabulary * (shape.hidden_size * (2 * size + _FP32) + min(tokens, TILE_TOKENS) * (size + _FP32))
    # One block's backward pass: its gathered weights and its products, each with its gradient.
    routed = 2 * _expert_rows(shape, mesh) * shape.hidden_size
    block = 2 * size * weights_used(layout.model, mesh) / depth + tokens * (max(widths) + routed) * (size + _FP32)
    return tokens * saved * size + head + block


def _layer_widths(shape: Architecture, mesh: AbstractMesh) -> list[float]:
    """The numbers that each layer's matmuls put out for a token, on one chip."""
    attention = shape.attention
    gdn = shape.gdn
    recurrent = gdn.conv_channels + gdn.value_heads * gdn.value_size if gdn else 0
    heads = ((1 + attention.gated) * attention.heads + 2 * attention.kv_heads) * attention.head_size
    whole = shape.hidden_size + (2 * shape.moe.expert_width * _expert_rows(shape, mesh) if shape.moe else 0)
    mixers = (recurrent if kind == GDN else heads for kind in shape.layer_types)
    return [(mixer + 2 * shape.mlp_width) / mesh.shape["tensor"] + whole for mixer in mixers]


def _expert_rows(shape: Architecture, mesh: AbstractMesh) -> int:
    """For each of its own tokens, a chip keeps room for every choice that any chip could send it."""
    return exchange_shards(mesh) * shape.moe.top_k if shape.moe else 0
