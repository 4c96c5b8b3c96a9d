"""Estimates what a pass's programs need beyond the resident arrays, by adding up their large buffers."""

import math

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from kernels_pallas.attention.xla import MAX_BLOCK
from maxqwen.config.architecture import GDN, Architecture
from maxqwen.data.batch import Batch
from maxqwen.distributed.mesh import batch_shards, exchange_shards
from maxqwen.model import Model
from maxqwen.ops.experts import rows_per_round
from maxqwen.ops.logprobs import KEPT_TILES, TILE_TOKENS
from maxqwen.train.memory import resident_bytes, weights_used
from maxqwen.train.placement import Placement
from maxqwen.train.workload import Workload

_FP32 = 4


def estimate_gradient_bytes(model: Model, workload: Workload, placement: Placement) -> float:
    """The working bytes of one pass, on one device of the trainer."""
    mesh = placement.trainer.abstract_mesh
    size = jnp.dtype(model.execution.dtype).itemsize
    tokens = workload.pass_tokens(model.architecture, mesh)
    keeps = workload.passes.remat == "elementwise"
    weights = resident_bytes(model, workload, placement)[0]["weights"]
    # The compiler casts the whole stack of weights at once, ahead of the loop over layers.
    rounded = weights * size / _FP32 if size < _FP32 else 0
    kept = min(tokens, KEPT_TILES * TILE_TOKENS) if keeps else 0
    softmax = kept * model.architecture.vocab_size // mesh.shape["tensor"] * size
    # A pass's own gradient is whole before it is added to the step's. The kept softmax is gone by then.
    activations = _activations(model, mesh, tokens, size, keeps)
    batch = workload.example_batch(model.architecture, batch_shards(mesh))
    activations += _tower_bytes(workload, batch, size)
    if spans := batch.layout.spans:
        added = _added_by_sharing(model.architecture, tokens if keeps else 0, spans.sources[0].size)
        activations += size * added / mesh.shape["tensor"]
    return max(weights, softmax) + rounded + activations


def estimate_teacher_bytes(model: Model, workload: Workload, placement: Placement) -> float:
    """The working bytes of the teacher's pass, which holds one block's weights and products, or the head's."""
    if not (teacher := workload.teacher_shapes(model)):
        return 0
    mesh = placement.trainer.abstract_mesh
    shape = teacher.architecture
    size = jnp.dtype(teacher.execution.dtype).itemsize
    tokens = workload.pass_tokens(model.architecture, mesh)
    vocabulary = shape.vocab_size // mesh.shape["tensor"]
    head = vocabulary * (shape.hidden_size * size + min(tokens, TILE_TOKENS) * _FP32)
    widest = max(layer_widths(shape, mesh, tokens)) + 2 * _expert_rows(shape, mesh, tokens) * shape.hidden_size
    return max(head, size * weights_used(teacher, mesh) / len(shape.layer_types) + tokens * widest * _FP32)


def _tower_bytes(workload: Workload, batch: Batch, size: int) -> int:
    """A shard's pixels and states, and one block's products in a round. Training keeps each block's input."""
    if not (batch.images and (shape := workload.vision)):
        return 0
    _, rounds, length = batch.images.patches.segment_ids.shape
    states = rounds * length // shape.merge_size**2 * shape.output_size * size
    block = length * (min(length, MAX_BLOCK) * shape.heads + shape.mlp_width) * (size + _FP32)
    backward = states + block + length * shape.depth * shape.width * size
    # RL keeps all of a step's batches on the devices.
    passes = workload.step_tokens(batch.layout.paths is not None)[0] / batch.tokens.size if workload.sampler else 1
    pixels = math.ceil(passes) * batch.images.patches.pixels[0].nbytes
    return pixels + states + block + backward * workload.images.train_tower


def _added_by_sharing(shape: Architecture, kept_tokens: int, span_tokens: int) -> int:
    """The numbers in attention's kept outputs, and in one GDN layer's inputs in spans with their gradient."""
    attention_layers = sum(kind != GDN for kind in shape.layer_types)
    outputs = kept_tokens * attention_layers * shape.attention.heads * shape.attention.head_size
    return outputs + (2 * span_tokens * shape.gdn.conv_channels if shape.gdn else 0)


def _activations(model: Model, mesh: AbstractMesh, tokens: int, size: int, keeps: bool) -> float:
    shape = model.architecture
    widths = layer_widths(shape, mesh, tokens)
    depth = len(shape.layer_types)
    saved = depth * shape.hidden_size + (sum(widths) if keeps else 0)
    vocabulary = shape.vocab_size // mesh.shape["tensor"]
    # The gathered head and, unless it is frozen, its gradient in FP32.
    head = vocabulary * shape.hidden_size * (size + _FP32 * (model.execution.lora is None))
    logits = vocabulary * min(tokens, TILE_TOKENS) * (size + _FP32)  # a tile, with its gradient
    # One block's backward pass: its gathered weights and its products, each with its gradient.
    routed = 2 * _expert_rows(shape, mesh, tokens) * shape.hidden_size
    in_layers = weights_used(model, mesh) - vocabulary * shape.hidden_size * (1 if shape.tied_embeddings else 2)
    block = 2 * size * in_layers / depth + tokens * (max(widths) + routed) * (size + _FP32)
    return tokens * saved * size + head + max(logits, block)  # The logits are gone before any block's turn.


def layer_widths(shape: Architecture, mesh: AbstractMesh, tokens: int) -> list[float]:
    """The numbers that each layer's matmuls put out for each of a chip's `tokens`."""
    attention = shape.attention
    gdn = shape.gdn
    recurrent = gdn.conv_channels + gdn.value_heads * gdn.value_size if gdn else 0
    heads = ((1 + attention.gated) * attention.heads + 2 * attention.kv_heads) * attention.head_size
    whole = shape.hidden_size + (2 * shape.moe.expert_width * _expert_rows(shape, mesh, tokens) if shape.moe else 0)
    mixers = (recurrent if kind == GDN else heads for kind in shape.layer_types)
    return [(mixer + 2 * shape.mlp_width) / mesh.shape["tensor"] + whole for mixer in mixers]


def _expert_rows(shape: Architecture, mesh: AbstractMesh, tokens: int) -> float:
    """For each of its own tokens, a chip keeps room for every choice that any chip could send it in one round."""
    return min(exchange_shards(mesh) * shape.moe.top_k, rows_per_round(mesh) / tokens) if shape.moe else 0
