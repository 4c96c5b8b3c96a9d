"""Estimates what each program needs beyond the resident arrays, by adding up the large buffers that it holds."""

import jax.numpy as jnp

from maxqwen.plan.layout import RunLayout
from maxqwen.train.activations import estimate_gradient_bytes, layer_widths
from maxqwen.train.memory import weights_used

_FP32 = 4


def estimate_working_bytes(layout: RunLayout) -> dict[str, int]:
    """By program. The update and the scorer are left out, since the gradient needs more than either."""
    working: dict[str, float] = {"gradient": estimate_gradient_bytes(layout.model, layout.workload, layout.meshes)}
    if layout.workload.sampler:
        working |= _sampling(layout)
    return {name: int(needs) for name, needs in working.items()}


def _sampling(layout: RunLayout) -> dict[str, float]:
    model = layout.model
    size = jnp.dtype(model.execution.dtype).itemsize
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
        "prefill": rows * (sizes.state_bytes + length * max(layer_widths(model.architecture, sampler)) * _FP32),
        "copy": sizes.copies * (sizes.state_bytes + sizes.page_bytes),
        "decode": gathered + 3 * logits + copied * sizes.state_bytes,
    }
