"""TRL's side of the GRPO rows: its GRPOTrainer, sampling with transformers' `generate` and not with vLLM."""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.decode import log_normal_lengths
from benchmarks.harness import Case
from benchmarks.launcher import half_uniform

QUICKSTART = Path(__file__).parents[1] / "configs/quickstart"


def trl_step(
    config: dict[str, Any], prompts: int, group: int, new_tokens: int, rows_per_pass: int, tail: bool = False
) -> Case:
    """One step of TRL's GRPO trainer on the same work. With `tail`, that is the work of `grpo/tail`."""
    import datasets
    import torch
    import transformers
    import trl

    on_gpu = torch.cuda.is_available()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each length, which slows decoding many times over.
    with torch.device("cuda" if on_gpu else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    questions = [json.loads(line)["question"] for line in (QUICKSTART / "train.jsonl").read_text().splitlines()]
    rows = [
        {"prompt": [{"role": "user", "content": " ".join([question] * 6)}], "asked": question} for question in questions
    ]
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
    tokenizer = transformers.AutoTokenizer.from_pretrained(QUICKSTART / "model")
    lengths = np.full(prompts * group, new_tokens)
    if tail:
        lengths = np.random.default_rng(0).choice(log_normal_lengths(), len(lengths)).clip(max=new_tokens)
        _end_at(model, torch.tensor(lengths, device=model.device), tokenizer.eos_token_id)

    def reward(asked: list[str], **_: Any) -> list[float]:
        return [half_uniform(question) if tail else random.random() for question in asked]

    trainer = trl.GRPOTrainer(model, reward, settings, datasets.Dataset.from_list(rows), processing_class=tokenizer)

    def run() -> dict[str, float]:
        trainer.train()
        return trainer.state.log_history[0]

    def error(log: dict[str, float]) -> float:
        """How far its mean length is from the wanted one, if it trained at all."""
        return abs(1 - log["completions/mean_length"] / lengths.mean()) if log["grad_norm"] > 0 else 1.0

    return Case(run, error, runs=1 if tail else None)


def _end_at(model: Any, lengths: Any, stop_id: int) -> None:
    """Makes each row of the model's generations stop at its length."""
    import transformers

    generate = model.generate

    def generate_until(input_ids: Any, **options: Any) -> Any:
        def stop_when_due(tokens: Any, scores: Any) -> Any:
            scores[:, stop_id] += 1e4 * (tokens.shape[1] + 1 - input_ids.shape[1] >= lengths)
            return scores

        return generate(input_ids, logits_processor=transformers.LogitsProcessorList([stop_when_due]), **options)

    model.generate = generate_until
