"""Estimates what each program needs beyond the resident arrays, by adding up the large buffers that it holds."""

import jax.numpy as jnp

from maxqwen.memory import cache_bytes, resident_bytes
from maxqwen.mesh import batch_shards
from maxqwen.plan.layout import RunLayout


def estimate_working_bytes(layout: RunLayout) -> dict[str, int]:
    config, model = layout.config, layout.model
    training, sampling = resident_bytes(model, config, layout.trainer, layout.sampler)
    prompt_rows = layout.prefill_rows * batch_shards(layout.sampler)
    staging = cache_bytes(model, layout.sampler, prompt_rows, config.data.max_prompt_tokens)
    logits = 4 * layout.slots * model.architecture.vocab_size
    return {
        "gradient": _gradient(layout, training["weights"]),
        "sync": sampling["engine"],
        "prefill": staging,
        "decode": 3 * logits,
    }


def _gradient(layout: RunLayout, master: int) -> int:
    architecture, tensor = layout.model.architecture, layout.trainer.shape["tensor"]
    size, tokens = jnp.dtype(layout.model.execution.dtype).itemsize, layout.pass_tokens
    saved = tokens * len(architecture.layer_types) * architecture.hidden_size * size
    head = architecture.vocab_size // tensor * ((size + 4) * architecture.hidden_size + 6 * min(tokens, 1024))
    return master + saved + head
