"""TRL's losses and their gradients. Runs in the peers' environment: `python trl_reference.py FOLDER`.

FOLDER/jobs.json gives each job's GRPOConfig, and FOLDER/JOB.npz its inputs; the results go to FOLDER/results.json.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import get_soft_overlong_punishment

TOKENIZER = Path(__file__).parents[2] / "configs/quickstart/model"


class GivenLogprobs(GRPOTrainer):
    """The real trainer, but for the forward pass."""

    def _get_per_token_logps_and_entropies(self, *_, **__):
        return self.logprobs, torch.zeros_like(self.logprobs), None


def loss_and_gradient(folder, case, settings, importance):
    config = GRPOConfig(folder, use_cpu=True, bf16=False, report_to=[], **settings | {"beta": 0.0})
    model = Qwen3ForCausalLM(Qwen3Config(vocab_size=512, hidden_size=8, intermediate_size=8, num_hidden_layers=1))
    trainer = GivenLogprobs(
        model,
        lambda completions, **_: [0.0] * len(completions),
        config,
        Dataset.from_dict({"prompt": ["a"]}),
        processing_class=AutoTokenizer.from_pretrained(TOKENIZER),
    )
    # Set only now, or the trainer would fetch a reference model and start vLLM.
    trainer.beta, trainer.use_vllm = settings["beta"], importance
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    trainer.logprobs = case["logprobs"].requires_grad_()
    mask = case["mask"].long()
    inputs = {
        "prompt_ids": mask[:, :1],
        "prompt_mask": torch.ones_like(mask[:, :1]),
        "completion_ids": mask,
        "completion_mask": mask,
        "num_items_in_batch": mask.sum(),
        "advantages": case["advantages"].float(),
        "old_per_token_logps": case["old"],
        "ref_per_token_logps": case["reference"],
        "sampling_per_token_logps": case["sampler"],
    }
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    results = {"loss": loss.item(), "gradient": trainer.logprobs.grad.tolist()}
    logged = {"kl": "policy/kl", "sampling/importance_sampling_ratio/mean": "policy/importance_weight"}
    return results | {logged[name]: values[0] for name, values in trainer._metrics["train"].items() if name in logged}


def main(folder):
    jobs, results = json.loads((folder / "jobs.json").read_text()), {}
    for name, job in jobs["losses"].items():
        case = {key: torch.from_numpy(array) for key, array in np.load(folder / f"{name}.npz").items()}
        results[name] = loss_and_gradient(str(folder), case, **job)
    results["penalties"] = [
        get_soft_overlong_punishment(limit, stretch)([[0] * length for length in range(limit + 1)])
        for limit, stretch in jobs["penalties"]
    ]
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
