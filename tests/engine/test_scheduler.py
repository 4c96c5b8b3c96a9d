import numpy as np
import pytest

from maxqwen.engine import Request, Sampling
from maxqwen.engine.scheduler import Scheduler

DRAFT = "Use <answer> and </answer>. Is it <answer>7</answer>?"


@pytest.mark.parametrize("burst", [1, 7, 200])
@pytest.mark.parametrize(
    ("prefilled", "kept"),
    [
        (True, f"{DRAFT}</think><answer>18</answer>"),
        (False, f"<think>{DRAFT}</think><answer>18</answer>"),
        (True, "</answer></think>é</answer>"),
        (False, "<answer>18</answer>"),
        (False, "Open it with <think>. <answer>18</answer>"),
        (True, "a</think>Open it with <think>. <answer>18</answer>"),
    ],
)
def test_a_stop_string_counts_only_outside_reasoning(prefilled, kept, burst):
    scheduler = Scheduler(1, (), lambda tokens: bytes(tokens).decode(errors="replace"))
    scheduler.submit(Request(0, [1], 1, Sampling(999, stop=("</answer>",)), (0,), prefilled))
    scheduler.admit(1, version=0)
    tokens, finished = np.array([list(f"{kept} more </answer>".ljust(400).encode())]), []
    while not finished:
        part, tokens = tokens[:, :burst], tokens[:, burst:]
        finished = scheduler.record(part, 0.0 * part, np.array([burst]), None)
    assert bytes(finished[0].tokens).decode() == kept and not finished[0].truncated
