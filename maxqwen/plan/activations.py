"""Estimates what each program needs beyond the resident arrays, by adding up the large buffers that it holds."""

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from maxqwen.config.architecture import GDN, Architecture
from maxqwen.distributed.mesh import batch_shards, exchange_shards
from maxqwen.engine.runner import FORK_WIDTH
from maxqwen.ops.logprobs import KEPT_TILES, TILE_TOKENS
from maxqwen.plan.layout import RunLayout
from maxqwen.plan.roofline import weights_used
from maxqwen.train.memory import cache_bytes, resident_bytes

_FP32 = 4


def estimate_working_bytes(layout: RunLayout) -> dict[str, int]:
    """The update and the reference are left out: the gradient needs more than either."""
    config, model, sampler = layout.config, layout.model, layout.sampler
    shape, size, shards = model.architecture, jnp.dtype(model.execution.dtype).itemsize, batch_shards(sampler)
    training, sampling = resident_bytes(model, config, layout.trainer, sampler)
    prompt = config.data.max_prompt_tokens
    staging = cache_bytes(model, sampler, layout.prefill_rows * shards, prompt)
    chunk = layout.prefill_rows * min(config.rollout.prefill_chunk, prompt)
    # Split weights are gathered outside the loop over tokens, so all of them at once.
    gathered = weights_used(model, sampler) * size if sampler.shape["fsdp"] > 1 else 0
    logits = layout.slots * shape.vocab_size // sampler.shape["tensor"] * _FP32
    # The compiler casts the whole stack of weights at once, ahead of the loop over layers.
    rounded = training["weights"] * size / _FP32 if size < _FP32 else 0
    kept = min(layout.pass_tokens, KEPT_TILES * TILE_TOKENS) if config.trainer.remat == "elementwise" else 0
    softmax = kept * shape.vocab_size // layout.trainer.shape["tensor"] * size
    working = {
        # A pass's own gradient is whole before it is added to the step's. The kept softmax is gone by then.
        "gradient": max(training["weights"], softmax) + rounded + _activations(layout, size),
        # Over several chips, the weights are gathered as stacks and then copied out layer by layer.
        "sync": sampling["engine"] * min(2, layout.trainer.size),
        "prefill": staging + chunk * max(_layer_widths(shape, sampler)) * _FP32,
        "fork": staging + cache_bytes(model, sampler, FORK_WIDTH * shards, prompt),
        "decode": gathered + 3 * logits,
    }
    return {name: int(needs) for name, needs in working.items()}


def _activations(layout: RunLayout, size: int) -> float:
    shape, mesh, tokens = layout.model.architecture, layout.trainer, layout.pass_tokens
    widths, depth = _layer_widths(shape, mesh), len(shape.layer_types)
    saved = depth * shape.hidden_size + (sum(widths) if layout.config.trainer.remat == "elementwise" else 0)
    vocabulary = shape.vocab_size // mesh.shape["tensor"]
    # The gathered head and a tile of logits, each with its gradient. The head's is summed in FP32, then rounded.
    head = vocabulary * (shape.hidden_size * (2 * size + _FP32) + min(tokens, TILE_TOKENS) * (size + _FP32))
    # One block's backward pass: its gathered weights and its products, each with its gradient.
    routed = 2 * _expert_rows(shape, mesh) * shape.hidden_size
    block = 2 * size * weights_used(layout.model, mesh) / depth + tokens * (max(widths) + routed) * (size + _FP32)
    return tokens * saved * size + head + block


def _layer_widths(shape: Architecture, mesh: AbstractMesh) -> list[float]:
    """The numbers that each layer's matmuls put out for a token, on one chip."""
    attention, gdn = shape.attention, shape.gdn
    recurrent = gdn.conv_channels + gdn.value_heads * gdn.value_size if gdn else 0
    heads = ((1 + attention.gated) * attention.heads + 2 * attention.kv_heads) * attention.head_size
    whole = shape.hidden_size + (2 * shape.moe.expert_width * _expert_rows(shape, mesh) if shape.moe else 0)
    mixers = (recurrent if kind == GDN else heads for kind in shape.layer_types)
    return [(mixer + 2 * shape.mlp_width) / mesh.shape["tensor"] + whole for mixer in mixers]


def _expert_rows(shape: Architecture, mesh: AbstractMesh) -> int:
    """For each of its own tokens, a chip keeps room for every choice that any chip could send it."""
    return exchange_shards(mesh) * shape.moe.top_k if shape.moe else 0
