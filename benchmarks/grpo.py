"""A whole GRPO step on the 0.8B: 32 prompts × 8 completions of 256 tokens, the update and the weight sync."""

import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import Case, Row, Side
from benchmarks.models import QWEN35_0_8B
from benchmarks.peers import with_fla
from benchmarks.trl_step import trl_step
from maxqwen import StepResult


class Checksum:
    """Random weights earn no real reward. This one varies within a group, so that the gradient is not zero."""

    def reset(self, task: dict[str, str]) -> list[dict[str, str]]:
        """Asks the question six times over."""
        return [{"role": "user", "content": " ".join([task["question"]] * 6)}]  # about 120 tokens

    def step(self, reply: str) -> StepResult:
        """Rewards the reply's bytes."""
        return StepResult(rewards={"checksum": sum(reply.encode()) % 7})


def _step(unroll_layers: bool) -> Case:
    from maxqwen import RLTrainer

    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "config.json").write_text(json.dumps(QWEN35_0_8B))
    settings = [f"model.path={folder.name}", "model.init=random", "model.tokenizer=${recipes}/quickstart/model"]
    settings += ["data.train=${recipes}/quickstart/train.jsonl", "data.eval=null", "data.max_prompt_tokens=128"]
    settings += ["rollout.max_new_tokens=256", "trainer.share_prompts=true", "trainer.rows_per_device=5"]
    settings += ["environment.max_turns=1", f"trainer.unroll_layers={unroll_layers}"]
    trainer = RLTrainer("qwen35_0.8b_gsm8k", [*settings, f"output_dir={folder.name}/run"], environment=Checksum)
    phases: dict[str, float] = {}

    def run(_keeps_folder: object = folder) -> dict[str, float]:
        metrics = trainer.step()
        phases.update({f"time/{name}": metrics[f"time/{name}"] for name in ("step", "rollout", "train", "sync")})
        return metrics

    return Case(run, lambda metrics: metrics["policy/logprob_gap"] if metrics["grad_norm"] > 0 else 1.0, phases)


_TRL_STEP = partial(trl_step, QWEN35_0_8B, prompts=32, group=8, new_tokens=256, rows_per_pass=32)
_TRL = with_fla(_TRL_STEP, "transformers", "causal_conv1d", "trl")
_TITLE = "0.8B, 32 prompts × 8 completions of 256 tokens"
_PEERS = {"trl with transformers generation": _TRL, "our layer loop": Side(partial(_step, unroll_layers=False))}
ROWS = {"0.8b": Row(_TITLE, Side(partial(_step, unroll_layers=True)), _PEERS, 0.02, tokens=256 * 256)}
