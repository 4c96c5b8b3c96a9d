"""The engine's benchmark rows, on a tiny model: they must do the work that they report. No speed is judged."""

import numpy as np
import pytest

from benchmarks import decode, rollout
from benchmarks.models import QWEN35_35B_FOUR_LAYERS
from maxqwen.engine import decode as program

pytestmark = pytest.mark.slow

TINY = QWEN35_35B_FOUR_LAYERS | {"vocab_size": 512, "hidden_size": 32, "head_dim": 32, "num_attention_heads": 2}
TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
TINY |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
TINY |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name, value in {"PROMPT": 12, "NEW": 30, "MEDIAN": 20, "LIMIT": 100, "STREAMED": 2000}.items():
        monkeypatch.setattr(decode, name, value)
    for name in ("agree", "sample_after"):  # The rows replace these for good.
        monkeypatch.setattr(program, name, getattr(program, name))


def checked(case):
    result = case.run()
    assert case.error(result) < 0.03
    return result


def test_the_tails_lengths_are_log_normal_and_its_traffic_is_counted():
    case = decode._tail(TINY, 128)
    lengths = [len(completion.tokens) for group in checked(case) for completion in group]
    assert 16 <= np.median(lengths) <= 24 and 0.65 < np.log(lengths).std() < 0.95
    assert (case.notes["tokens"], case.notes["rollout/prefill_tokens"]) == (sum(lengths), 16 * 11)
    state = (2 * 16 * 16 * 4 + 3 * 64 * 2) * 1.125 * sum(lengths)
    keys = 2 * 2 * 32 * 2 * sum(length * (12 + length / 2) for length in lengths)
    dense, routed = 2 * 512 * 32, 2 * 2 * 8 * 3 * 32 * 16
    assert dense + routed / 4 < (case.notes["bytes_moved"] - state - keys) / max(lengths) < 3 * dense + routed


def test_each_stretch_of_the_stream_samples_its_tokens():
    case = decode._stream(TINY, 8)
    finished = checked(case) + case.run() + case.run()
    assert abs(sum(len(completion.tokens) for completion in finished) - 3 * 2000) < 400


@pytest.mark.slow
def test_drafts_are_forced_to_three_tokens():
    case = decode._drafted(TINY, 32)  # The wider of its two programs makes no drafts.
    checked(case)
    assert case.notes["rollout/accepted_tokens"] == 3


def test_turns_read_each_token_once_with_an_adapter_or_without():
    case = rollout.play(TINY, 4, [(10, 5), (20, 5), (20, 5)])
    checked(case)
    assert case.notes["rollout/prefill_tokens"] == 4 * (9 + 20 + 20)
    checked(decode._equal_lengths(TINY, 8, 8, lora_rank=2))
