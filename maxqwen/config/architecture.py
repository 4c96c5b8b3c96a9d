"""Reads a model's shape from its Hugging Face `config.json`."""

import math
from dataclasses import dataclass
from typing import Any

from etils import epath

from maxqwen.errors import UserError
from maxqwen.storage.json_file import read_json_object

GDN = "linear_attention"
ATTENTION = "full_attention"
_QWEN35_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_MODEL_TYPES = (*_QWEN35_TYPES, "qwen3", "llama")


@dataclass(frozen=True)
class RopeShape:
    """Describes the rotary position embedding."""

    channels: int  # of each head; the others do not rotate
    theta: float
    sections: tuple[int, ...] = (0, 0, 0)  # frequencies given to time, height and width
    llama3_scaling: tuple[float, ...] | None = None  # factor, low and high frequency factors, original length


@dataclass(frozen=True)
class AttentionShape:
    """Describes a full-attention layer."""

    heads: int
    kv_heads: int
    head_size: int
    gated: bool
    qk_norm: bool
    bias: bool
    rope: RopeShape


@dataclass(frozen=True)
class GDNShape:
    """Describes a Gated DeltaNet layer."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_taps: int

    @property
    def conv_channels(self) -> int:
        """The channels of the short convolution, which runs over queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class MoEShape:
    """Describes the routed experts of a mixture-of-experts layer."""

    experts: int
    top_k: int
    expert_width: int


@dataclass(frozen=True)
class Architecture:
    """Describes a language model fully enough to build its layers."""

    vocab_size: int
    hidden_size: int
    layer_types: tuple[str, ...]
    attention: AttentionShape
    gdn: GDNShape | None
    moe: MoEShape | None
    mlp_width: int  # of the shared expert, in an MoE
    mlp_bias: bool
    norm_eps: float
    zero_centered_norms: bool  # scale by 1 + w
    tied_embeddings: bool
    multimodal: bool  # the text model's weights are stored beside a vision tower's

    @property
    def period(self) -> int:
        """The length of the shortest pattern of layer types that repeats through the whole model."""
        types = self.layer_types
        return next(n for n in range(1, len(types) + 1) if types == types[:n] * (len(types) // n))


def read_architecture(path: epath.PathLike) -> Architecture:
    """Reads a `config.json`. One that is damaged or not supported raises a `UserError` that names the file."""
    config = read_json_object(epath.Path(path))
    try:
        return parse_architecture(config)
    except KeyError as error:
        raise UserError(f"{path}: {error} is missing") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: {error}") from None


def read_balance_weight(path: epath.PathLike) -> float:
    """The weight that a `config.json` gives an MoE's balance loss, or 0 if it names none."""
    config = read_json_object(epath.Path(path))
    text = _section(config, "text_config") or config
    try:
        return _number(text, "router_aux_loss_coef") if text.get("router_aux_loss_coef") else 0.0
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None


def parse_architecture(config: dict[str, Any]) -> Architecture:
    """Returns the architecture that the content of a `config.json` describes."""
    model_type = config["model_type"]
    if model_type not in _MODEL_TYPES:
        raise ValueError(f"model_type {model_type!r} is not supported; these are: {', '.join(_MODEL_TYPES)}")
    text = _section(config, "text_config") or config
    _refuse_unsupported(config | text)
    qwen35 = model_type in _QWEN35_TYPES
    moe = "moe" in model_type
    layer_types = _layer_types(text, qwen35)
    return Architecture(
        vocab_size=_size(text, "vocab_size"),
        hidden_size=_size(text, "hidden_size"),
        layer_types=layer_types,
        attention=_attention(text, model_type),
        gdn=_gdn(text) if GDN in layer_types else None,
        moe=_moe(text) if moe else None,
        mlp_width=_size(text, "shared_expert_intermediate_size" if moe else "intermediate_size"),
        mlp_bias=model_type == "llama" and _flag(text, "mlp_bias"),
        norm_eps=_number(text, "rms_norm_eps", 1e-6),
        zero_centered_norms=qwen35,
        tied_embeddings=_flag(text | config, "tie_word_embeddings"),
        multimodal=text is not config,
    )


def _size(text: dict[str, Any], key: str, default: int | None = None) -> int:
    value = text[key] if default is None else text.get(key) or default
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} must be a positive whole number, not {value!r}")
    return value


def _number(text: dict[str, Any], key: str, default: float | None = None) -> float:
    value = text[key] if default is None else text.get(key, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{key} must be a positive number, not {value!r}")
    return float(value)


def _flag(text: dict[str, Any], key: str) -> bool:
    value = text.get(key)
    if value not in (True, False, None):
        raise ValueError(f"{key} must be true or false, without quotes, not {value!r}")
    return bool(value)


def _section(text: dict[str, Any], key: str) -> dict[str, Any]:
    value = text.get(key) or {}
    if not isinstance(value, dict):
        raise ValueError(f"{key} must be an object, not {value!r}")
    return value


def _multiple(text: dict[str, Any], key: str, of_key: str) -> tuple[int, int]:
    count = _size(text, key)
    groups = _size(text, of_key, count)
    if count % groups:
        raise ValueError(f"{key}={count} is not a multiple of {of_key}={groups}")
    return count, groups


def _refuse_unsupported(config: dict[str, Any]) -> None:
    if _flag(config, "use_sliding_window"):
        raise ValueError("use_sliding_window=true is not supported")
    for key in ("quantization_config", "mlp_only_layers"):
        if config.get(key):
            raise ValueError(f"models with {key} are not supported")
    if config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"hidden_act {config['hidden_act']!r} is not supported, only 'silu'")
    if config.get("attn_output_gate") is not None and not _flag(config, "attn_output_gate"):
        raise ValueError("attn_output_gate=false is not supported")


def _layer_types(text: dict[str, Any], qwen35: bool) -> tuple[str, ...]:
    count = _size(text, "num_hidden_layers")
    interval = _size(text, "full_attention_interval", 4) if qwen35 else 1
    types = tuple(text.get("layer_types") or (GDN if (n + 1) % interval else ATTENTION for n in range(count)))
    if len(types) != count:
        raise ValueError(f"layer_types lists {len(types)} layers, but num_hidden_layers is {count}")
    if unknown := set(types) - {GDN, ATTENTION}:
        raise ValueError(f"layer type {unknown.pop()!r} is not supported")
    return types


def _attention(text: dict[str, Any], model_type: str) -> AttentionShape:
    heads, kv_heads = _multiple(text, "num_attention_heads", "num_key_value_heads")
    head_size = _size(text, "head_dim", _size(text, "hidden_size") // heads if model_type == "llama" else None)
    qwen35 = model_type in _QWEN35_TYPES
    return AttentionShape(
        heads,
        kv_heads,
        head_size,
        gated=qwen35,
        qk_norm=model_type != "llama",
        bias=_flag(text, "attention_bias"),
        rope=_rope(text, head_size, qwen35),
    )


def _rope(text: dict[str, Any], head_size: int, qwen35: bool) -> RopeShape:
    # Before transformers 5 these keys stood at the top level and under rope_scaling.
    rope = text | (_section(text, "rope_scaling") or _section(text, "rope_parameters"))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise ValueError(f"rope_type {kind!r} is not supported, only 'default' and 'llama3'")
    scaling_keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    return RopeShape(
        channels=_rotating_channels(rope, head_size) if qwen35 else head_size,
        theta=_number(rope, "rope_theta", 10_000),
        sections=_mrope_sections(rope) if qwen35 else (0, 0, 0),
        llama3_scaling=tuple(_number(rope, key) for key in scaling_keys) if kind == "llama3" else None,
    )


def _rotating_channels(rope: dict[str, Any], head_size: int) -> int:
    factor = _number(rope, "partial_rotary_factor", 0.25)
    channels = int(head_size * factor)
    if channels % 2 or not 0 < channels <= head_size:
        raise ValueError(f"partial_rotary_factor={factor} must leave an even number of a head's {head_size} channels")
    return channels


def _mrope_sections(rope: dict[str, Any]) -> tuple[int, ...]:
    sections = rope.get("mrope_section", [11, 11, 10])
    if not isinstance(sections, list | tuple) or [type(count) for count in sections] != [int] * 3:
        raise ValueError(f"mrope_section must be three whole numbers, not {sections!r}")
    return tuple(sections)


def _gdn(text: dict[str, Any]) -> GDNShape:
    value_heads, key_heads = _multiple(text, "linear_num_value_heads", "linear_num_key_heads")
    sizes = (_size(text, f"linear_{name}_dim") for name in ("key_head", "value_head", "conv_kernel"))
    return GDNShape(key_heads, value_heads, *sizes)


def _moe(text: dict[str, Any]) -> MoEShape:
    moe = MoEShape(*(_size(text, key) for key in ("num_experts", "num_experts_per_tok", "moe_intermediate_size")))
    if moe.top_k > moe.experts:
        raise ValueError(f"num_experts_per_tok={moe.top_k} exceeds num_experts={moe.experts}")
    return moe
