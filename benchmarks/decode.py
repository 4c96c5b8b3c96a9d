"""The rollout engine on the 0.8B, with prefill, sampling and the host's scheduling in the time."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Case, Row, Side
from benchmarks.models import QWEN35_0_8B, on_one_device, plain_logprobs

_SLOTS = 256
_GROUP = 8
_PROMPT = 128
_WEIGHT_BYTES = 2 * 752_393_024
_STATE_BYTES = 18 * 16 * 128 * 128 * 4  # of one sequence
_KV_BYTES = 6 * 2 * 2 * 256 * 2  # of one token


def _generate(lengths: list[int], **filters: Any) -> Case:
    from maxqwen.engine import Capacity, Request, Sampling, generate
    from maxqwen.engine.native import NativeEngine
    from maxqwen.engine.sync import WeightSync
    from maxqwen.weights.random import random_weights

    shapes, mesh = on_one_device(QWEN35_0_8B)
    model = random_weights(shapes, seed=0)
    capacity = Capacity(_SLOTS, _PROMPT, max(lengths), prefill_chunk=128)
    engine = NativeEngine(shapes.architecture, shapes.execution, mesh, capacity, stop_ids=(), decode=str)
    WeightSync(mesh, engine)(model, 0)
    prompts = np.random.default_rng(0).integers(248_000, size=(len(lengths), _PROMPT)).tolist()
    requests = [Request(n, prompts[n], _GROUP, Sampling(length, **filters), (n,)) for n, length in enumerate(lengths)]

    def error(groups: Any) -> float:
        completion = groups[-1][-1]
        expected = plain_logprobs(model, np.array([prompts[-1] + completion.tokens[:128]]))[0, _PROMPT - 1 :]
        return float(np.abs(expected - np.array(completion.logprobs[:128])).mean())

    return Case(lambda: generate(engine, requests), error)


def _row(title: str, lengths: list[int], **filters: Any) -> Row:
    tokens = _GROUP * sum(lengths)
    live_kv = _GROUP * sum(length * (_PROMPT + length / 2) for length in lengths)
    # Weights once a step, each state read and written, and the live KV. Deferring the write moves less than this.
    moved = tokens / _SLOTS * _WEIGHT_BYTES + tokens * 2 * _STATE_BYTES + live_kv * _KV_BYTES
    return Row(title, Side(partial(_generate, lengths, **filters)), tolerance=0.03, bytes_moved=moved, tokens=tokens)


ROWS = {
    "full": _row("256 sequences of 256 new tokens", [256] * 32),
    "filtered": _row("the same with top-k 20 and top-p 0.95", [256] * 32, top_k=20, top_p=0.95),
    "spread": _row("512 sequences of 64 to 2,048 new tokens", np.linspace(2048, 64, 64, dtype=int).tolist()),
}
