"""The released models' sizes, as transformers' configs, for benchmarks on random weights."""

from collections.abc import Sequence
from typing import Any

_COMMON = {
    "vocab_size": 248_320,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
QWEN35_0_8B: dict[str, Any] = _COMMON | {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "linear_num_value_heads": 16,
    "intermediate_size": 3584,
    "tie_word_embeddings": True,
}
QWEN35_4B: dict[str, Any] = QWEN35_0_8B | {
    "hidden_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 32,
    "intermediate_size": 9216,
}
QWEN35_35B_FOUR_LAYERS: dict[str, Any] = _COMMON | {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "tie_word_embeddings": False,
}
QWEN35_35B: dict[str, Any] = QWEN35_35B_FOUR_LAYERS | {"num_hidden_layers": 40}
_PATCHES = {"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 48**2}
TOWER_0_8B = _PATCHES | {
    "depth": 12,
    "hidden_size": 768,
    "num_heads": 12,
    "intermediate_size": 3072,
    "out_hidden_size": 1024,
}
TOWER_4B = _PATCHES | {
    "depth": 24,
    "hidden_size": 1024,
    "num_heads": 16,
    "intermediate_size": 4096,
    "out_hidden_size": 2560,
}


def on_one_device(config: dict[str, Any], **execution: Any) -> tuple[Any, Any]:
    """The model's shapes, computing in bf16, and their mesh."""
    import jax

    from maxqwen.config.architecture import parse_architecture
    from maxqwen.config.schema import MeshConfig
    from maxqwen.distributed.mesh import TRAINER_RULES, build_mesh
    from maxqwen.layers.weight import place
    from maxqwen.model import Execution, Model

    mesh = build_mesh(MeshConfig(), jax.devices()[:1])
    return place(Model(parse_architecture(config), Execution("bfloat16", **execution)), mesh, TRAINER_RULES), mesh


def plain_logprobs(
    model: Any,
    tokens: Any,
    experts: Any = None,
    quantization: str | None = None,
    images: Sequence[Any] = (),
    dtype: str | None = None,
) -> Any:
    """Each next token's log-prob with no custom kernel, to check a benchmark's results against.

    An MoE needs the `experts` that those results used, since rounding makes it pick others.
    """
    import dataclasses

    import jax
    import optax

    from maxqwen.data.batch import Layout
    from maxqwen.layers.weight import named_weights, with_weights
    from maxqwen.model import Model

    weights = named_weights(model)
    dtype = dtype or model.execution.dtype
    execution = dataclasses.replace(model.execution, dtype=dtype, kernels="xla", quantization=quantization)
    plain = Model(model.architecture, execution, scanned=model.scanned)
    if images:
        logits = with_weights(plain, weights).logits(tokens[:, :-1], images=list(images))
        return -optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])

    @jax.jit
    def loss(model: Model, tokens: jax.Array, experts: jax.Array | None) -> jax.Array:
        ones = jax.numpy.ones_like(tokens[:, 1:])
        hidden, _, _ = model(tokens[:, :-1], Layout(ones, ones.cumsum(1) - 1), experts=experts, training=True)
        return optax.softmax_cross_entropy_with_integer_labels(model.project(hidden), tokens[:, 1:])

    return -loss(with_weights(plain, weights), tokens, experts)
