"""Released weights against transformers and on GSM8K: `make test-released`. They are downloaded."""

import json
import os

import numpy as np
import pytest

import maxqwen
from maxqwen.chat import load_renderer
from maxqwen.storage.hub import resolve_model
from tests.models import error
from tests.peers.test_transformers import transformers_run
from tests.runs import run

pytestmark = pytest.mark.released
MODEL = os.environ.get("MAXQWEN_RELEASED_MODEL", "Qwen/Qwen3.5-0.8B")
QUESTION = "A van holds 6 people, and each of them brings 2 bags. How many bags do 8 vans hold? Explain."


def test_logits_and_greedy_text_are_those_of_transformers(tmp_path):
    tokenizer = load_renderer(resolve_model(MODEL))
    # Longer than a chunk of the GDN scan, so that the state is carried.
    prompt = tokenizer.encode(tokenizer.render([{"role": "user", "content": " ".join([QUESTION] * 3)}]))
    expected = transformers_run(MODEL, tmp_path, tokens=[prompt], new_tokens=32)
    logits = maxqwen.load_model(MODEL).logits([[*prompt, *expected["greedy"][:-1]]])
    assert len(prompt) > 64 and error(logits[:, : len(prompt)], expected["logits"]) < 1e-4
    np.testing.assert_array_equal(logits[0, len(prompt) - 1 :].argmax(-1), expected["greedy"])


def test_the_engine_solves_gsm8k():
    settings = ["qwen35_0.8b_gsm8k", f"model.path={MODEL}", "eval.limit=256", "rollout.slots=64"]
    if folder := os.environ.get("MAXQWEN_TEST_DATA"):
        settings.append(f"data.eval={folder}/gsm8k/test.jsonl")
    metrics = json.loads(run("eval", *settings, "--json", module="maxqwen", optimised=True).stdout)
    print(metrics)
    # A model that is loaded or cached wrongly gets a few in a hundred, by luck.
    [accuracy] = (value for name, value in metrics.items() if name.endswith("/accuracy"))
    assert accuracy > 0.15
