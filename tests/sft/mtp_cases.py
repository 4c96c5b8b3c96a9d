"""Tiny checkpoints with a multi-token prediction layer, and that layer in float64 NumPy, from its formula."""

import re
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from maxqwen.data.batch import Sample
from tests.models import GOLDENS, VOCAB

HEADS, KV_HEADS, HEAD_SIZE, ROTATED, THETA, TOP_K = 4, 2, 32, 16, 100.0, 2


def mtp_tensors(donor):
    """A random MTP layer, stored as the last layer of the checkpoint `donor` is."""
    rng = np.random.default_rng(0)
    last = max(re.match(r".*layers\.\d+\.", key)[0] for key in donor if "self_attn" in key)
    (hidden,) = donor[f"{last}input_layernorm.weight"].shape
    shapes = {f"layers.0.{key.removeprefix(last)}": donor[key].shape for key in donor if key.startswith(last)}
    shapes |= {f"{norm}.weight": (hidden,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["fc.weight"] = (hidden, 2 * hidden)
    return {f"mtp.{key}": rng.normal(0, 0.25, shape).astype(np.float32) for key, shape in sorted(shapes.items())}


def with_mtp(root, name, like=None):
    """Writes root/name: a golden, with an MTP layer stored as the last layer of golden `like` is. Gives its tensors."""
    tensors = load_file(GOLDENS / name / "model.safetensors")
    tensors |= mtp_tensors(load_file(GOLDENS / (like or name) / "model.safetensors"))
    shutil.copytree(GOLDENS / name, root / name)
    save_file(tensors, root / name / "model.safetensors")
    return tensors


def documents(*lengths):
    """Each fills `length` places of a row. Runs of its tokens are masked, as the turns of a user are."""
    rng = np.random.default_rng(0)

    def document(size):
        trained = (np.arange(size) % 7 > 1) | (size < 4)
        return Sample(rng.integers(VOCAB, size=size), trained)

    return [document(length + 1) for length in lengths]


def mtp_logprobs(tensors, hidden, tokens):
    """Of tokens[2:], for one document. `hidden` holds the model's final states for tokens[:-2]."""
    weights = {re.sub(r"^mtp\.(layers\.0\.)?|\.weight$", "", k): v.astype(np.float64) for k, v in tensors.items()}
    (embedding,) = (value for key, value in weights.items() if key.endswith("embed_tokens"))
    halves = (
        norm(embedding[tokens[1:-1]], weights["pre_fc_norm_embedding"]),
        norm(hidden, weights["pre_fc_norm_hidden"]),
    )
    x = np.concatenate(halves, -1) @ weights["fc"].T
    x = x + attention(weights, norm(x, weights["input_layernorm"]))
    x = x + mlp(weights, norm(x, weights["post_attention_layernorm"]))
    logits = norm(x, weights["norm"]) @ weights.get("lm_head", embedding).T
    return np.log(softmax(logits))[np.arange(len(x)), tokens[2:]]


def norm(x, weight):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * (1 + weight)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def rotate(x):
    first, second, rest = np.split(x, [ROTATED // 2, ROTATED], -1)
    turns = np.arange(len(x))[:, None, None] * THETA ** -(np.arange(0, ROTATED, 2) / ROTATED)
    turned = (first + 1j * second) * np.exp(1j * turns)
    return np.concatenate([turned.real, turned.imag, rest], -1)


def attention(weights, x):
    q, gate = np.split((x @ weights["self_attn.q_proj"].T).reshape(len(x), HEADS, -1), 2, -1)
    k, v = (
        (x @ weights[f"self_attn.{part}_proj"].T).reshape(len(x), KV_HEADS, -1).repeat(HEADS // KV_HEADS, 1)
        for part in "kv"
    )
    q, k = rotate(norm(q, weights["self_attn.q_norm"])), rotate(norm(k, weights["self_attn.k_norm"]))
    scores = np.where(np.tri(len(x)), np.einsum("thd,shd->hts", q, k) / np.sqrt(HEAD_SIZE), -np.inf)
    mixed = np.einsum("hts,shd->thd", softmax(scores), v) * sigmoid(gate)
    return mixed.reshape(len(x), -1) @ weights["self_attn.o_proj"].T


def mlp(weights, x):
    def swiglu(gate, up, down):
        return (x @ gate.T * sigmoid(x @ gate.T) * (x @ up.T)) @ down.T

    def named(prefix):
        return swiglu(*(weights[f"{prefix}.{part}_proj"] for part in ("gate", "up", "down")))

    def expert(n):
        if "mlp.experts.gate_up_proj" not in weights:
            return named(f"mlp.experts.{n}")
        return swiglu(*np.split(weights["mlp.experts.gate_up_proj"][n], 2), weights["mlp.experts.down_proj"][n])

    if "mlp.gate" not in weights:
        return named("mlp")
    shares = softmax(x @ weights["mlp.gate"].T)
    shares *= shares >= np.sort(shares)[:, -TOP_K, None]
    routed = sum(shares[:, n, None] * expert(n) for n in range(shares.shape[1])) / shares.sum(1, keepdims=True)
    return routed + sigmoid(x @ weights["mlp.shared_expert_gate"].T) * named("mlp.shared_expert")
