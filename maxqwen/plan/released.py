"""The sizes of Qwen's released models, with which a plan needs no hub."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from maxqwen.config.schema import Config
from maxqwen.config.sources import with_settings
from maxqwen.plan import make_plan
from maxqwen.plan.kinds import Kind
from maxqwen.plan.report import Plan
from maxqwen.plan.targets import Target
from maxqwen.storage.hub import hub_id
from maxqwen.train.wiring import run_origin

# Depth, width, heads and MLP width of the towers of the 0.8B and the 4B, by the text model's hidden size.
_SMALL_TOWERS = {1024: (12, 768, 12, 3072), 2560: (24, 1024, 16, 4096)}
# `images.max_tokens` alone then bounds an image.
PIXELS = {"size": {"shortest_edge": 32**2, "longest_edge": 4096**2}, "image_mean": 0.5, "image_std": 0.5}


def _qwen3(layers: int, hidden: int, heads: int, mlp: int, *, tied: bool = False) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 1e6,
        "tie_word_embeddings": tied,
    }


def _qwen35(
    layers: int, hidden: int, heads: tuple[int, int, int], mlp: int, *, tied: bool = False, **experts: int
) -> dict[str, Any]:
    """`heads` are attention's query and KV heads, and GDN's value heads. In an MoE, `mlp` is each expert's width."""
    text = _qwen3(layers, hidden, heads[0], mlp, tied=tied) | {
        "model_type": "qwen3_5_moe" if experts else "qwen3_5",
        "vocab_size": 248_320,
        "num_key_value_heads": heads[1],
        "head_dim": 256,
        "rope_theta": 1e7,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": heads[2],
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    if experts:
        text |= {"moe_intermediate_size": mlp, "shared_expert_intermediate_size": mlp, "router_aux_loss_coef": 0.001}
    depth, width, tower_heads, tower_mlp = _SMALL_TOWERS.get(hidden, (27, 1152, 16, 4304))
    vision = {"depth": depth, "hidden_size": width, "num_heads": tower_heads, "intermediate_size": tower_mlp}
    vision |= {"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2}
    vision |= {"num_position_embeddings": 48**2, "out_hidden_size": hidden}
    parts = {"text_config": text | experts, "vision_config": vision}
    return {"model_type": text["model_type"], "image_token_id": 248_056, **parts}


# What a plan reads of each model's config.json.
RELEASED = {
    "Qwen/Qwen3-0.6B": _qwen3(28, 1024, 16, 3072, tied=True),
    "Qwen/Qwen3-1.7B": _qwen3(28, 2048, 16, 6144, tied=True),
    "Qwen/Qwen3-8B": _qwen3(36, 4096, 32, 12_288),
    "Qwen/Qwen3.5-0.8B": _qwen35(24, 1024, (8, 2, 16), 3584, tied=True),
    "Qwen/Qwen3.5-4B": _qwen35(32, 2560, (16, 4, 32), 9216, tied=True),
    "Qwen/Qwen3.5-9B": _qwen35(32, 4096, (16, 4, 32), 12_288),
    "Qwen/Qwen3.5-27B": _qwen35(64, 5120, (24, 4, 48), 17_408),
    "Qwen/Qwen3.5-35B-A3B": _qwen35(40, 2048, (16, 2, 32), 512, num_experts=256, num_experts_per_tok=8),
    "Qwen/Qwen3.5-122B-A10B": _qwen35(48, 3072, (32, 2, 64), 1024, num_experts=256, num_experts_per_tok=8),
    "Qwen/Qwen3.5-397B-A17B": _qwen35(60, 4096, (32, 2, 64), 1024, num_experts=512, num_experts_per_tok=10),
    "Qwen/Qwen3.6-35B-A3B": _qwen35(40, 2048, (16, 2, 32), 512, num_experts=256, num_experts_per_tok=8),
}


def plan_settings(kind: Kind, config: Config, target: Target, **options: Any) -> Plan:
    """As `make_plan`, for a new run. It reads no tokenizer, and nothing of a released model with no revision."""
    offline = with_settings(config, "model", tokenizer=None, tokenizer_revision=None)
    with tempfile.TemporaryDirectory() as scratch:
        for section, model in (("model", config.model), ("teacher", config.teacher)):
            if model.path and not model.revision and (sizes := RELEASED.get(hub_id(model.path) or "")):
                folder = Path(scratch, section)
                folder.mkdir()
                (folder / "config.json").write_text(json.dumps(sizes))
                (folder / "preprocessor_config.json").write_text(json.dumps(PIXELS))
                offline = with_settings(offline, section, path=str(folder))
        plan = make_plan(kind.workload(offline), run_origin(offline).architecture, target, **options)
    return replace(plan, workload=replace(plan.workload, model=config.model))
