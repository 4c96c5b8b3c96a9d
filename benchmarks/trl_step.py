"""TRL's side of the GRPO row: its GRPOTrainer, sampling with transformers' `generate` and not with vLLM."""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import Case

QUICKSTART = Path(__file__).parents[1] / "configs/quickstart"


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that varies within a group, even for random weights."""
    return [float(sum(ids) % 7) for ids in completion_ids]


def trl_step(config: dict[str, Any], prompts: int, group: int, new_tokens: int, rows_per_pass: int) -> Case:
    """One step of TRL's GRPO trainer on the same work."""
    import datasets
    import torch
    import transformers
    import trl

    on_gpu = torch.cuda.is_available()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each length, which slows decoding many times over.
    with torch.device("cuda" if on_gpu else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    questions = [json.loads(line)["question"] for line in (QUICKSTART / "train.jsonl").read_text().splitlines()]
    rows = [{"prompt": [{"role": "user", "content": " ".join([question] * 6)}]} for question in questions]
    settings = trl.GRPOConfig(
        output_dir=tempfile.mkdtemp(),
        per_device_train_batch_size=rows_per_pass,
        gradient_accumulation_steps=prompts * group // rows_per_pass,
        num_generations=group,
        max_completion_length=new_tokens,
        loss_type="grpo",
        beta=0.0,
        bf16=on_gpu,
        gradient_checkpointing=False,
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = trl.GRPOTrainer(
        model,
        checksum,
        settings,
        datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(QUICKSTART / "model"),
    )

    def run() -> dict[str, float]:
        trainer.train()
        return trainer.state.log_history[0]

    def error(log: dict[str, float]) -> float:
        """The share of the tokens that it did not generate, if it trained at all."""
        return 1 - log["completions/mean_length"] / new_tokens if log["grad_norm"] > 0 else 1.0

    return Case(run, error)
