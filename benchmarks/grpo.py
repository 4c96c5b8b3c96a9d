"""Whole GRPO steps of the 0.8B's recipe, as `maxqwen rl` takes them: sampling, the update and the weight sync."""

import os
from functools import partial
from pathlib import Path

from benchmarks import command, decode
from benchmarks.harness import Case, Row, Side
from benchmarks.models import QWEN35_0_8B
from benchmarks.peers import with_fla
from benchmarks.trl_step import trl_step

RECIPE = "qwen35_0.8b_gsm8k"
_NEW = 256


def _trl(**work: int) -> dict[str, Side]:
    step = partial(trl_step, QWEN35_0_8B, prompts=32, group=8, **work)  # type: ignore[arg-type]
    return {"trl with transformers generation": with_fla(step, "transformers", "causal_conv1d", "trl")}


def _equal_lengths() -> Row:
    arguments = [RECIPE, *command.toy_task("Varied"), "data.max_prompt_tokens=128", f"rollout.max_new_tokens={_NEW}"]
    ours, baseline = command.sides(command.steps, QWEN35_0_8B, arguments)
    peers = baseline | _trl(new_tokens=_NEW, rows_per_pass=32)
    return Row(f"0.8B, 32 prompts × 8 completions of {_NEW} tokens", ours, peers, 0.02, tokens=256 * _NEW)


def _tail() -> Row:
    arguments = [RECIPE, *command.toy_task("HalfUniform"), "data.max_prompt_tokens=128", "trainer.row_length=null"]
    arguments.append(f"rollout.max_new_tokens={decode.LIMIT}")
    ours, baseline = command.sides(command.steps, QWEN35_0_8B, arguments, "--tail")
    peers = baseline | _trl(new_tokens=decode.LIMIT, rows_per_pass=4, tail=True)
    # A forced stop keeps the log-prob of the token that it replaced, which widens the gap.
    return Row("The same with log-normal lengths, and half of the groups uniform", ours, peers, 0.03)


def _start_on_gsm8k(tree: Path) -> Case:
    if not (data := os.environ.get("MAXQWEN_TEST_DATA")):
        raise RuntimeError("this row needs GSM8K and Qwen's tokenizer, in the folder that MAXQWEN_TEST_DATA names")
    folder = Path(data).absolute()
    sources = [f"model.tokenizer={folder}/tokenizer", f"data.train={folder}/gsm8k/train.jsonl"]
    reward = ["environment.name=benchmarks.launcher:chance", "environment.max_turns=1"]
    return command.start(tree, QWEN35_0_8B, [RECIPE, *sources, *reward])


ROWS = {
    "0.8b": _equal_lengths(),
    "tail": _tail(),
    "start": Row("From the command to step 1 on GSM8K, with a warm cache", *command.sides(_start_on_gsm8k), 0.03),
}
