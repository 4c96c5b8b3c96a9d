"""Tunix's own GRPOLearner teaches the quickstart model its task. Run it again with more steps, and it resumes.

pip install '.[tunix]'
python examples/tunix_grpo.py runs/tunix
"""

import argparse
import json
from pathlib import Path

import numpy as np
import optax
import orbax.checkpoint as ocp

from maxqwen.integrations.tunix import (
    Cluster,  # first, since it says what to install
    reward,  # first, since it says what to install
)

# isort: split
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rl_cluster import Mode, RLTrainingConfig
from tunix.rl.rollout.base_rollout import RolloutConfig

QUICKSTART = Path(__file__).parents[1] / "configs/quickstart"
PROMPTS_PER_STEP = 8


def read_problems(cluster: Cluster, name: str) -> dict[str, np.ndarray]:
    """One of the quickstart's sets, as the columns that Tunix takes."""
    rows = [json.loads(line) for line in (QUICKSTART / name).read_text().splitlines()]
    prompts = [cluster.tokenizer.apply_chat_template([{"role": "user", "content": row["question"]}]) for row in rows]
    return {"prompts": np.array(prompts), "answer": np.array([row["answer"] for row in rows])}


def report_accuracy(cluster: Cluster, problems: dict[str, np.ndarray]) -> None:
    """Prints the accuracy of the current weights."""
    replies = cluster.generate(problems["prompts"], mode=Mode.EVAL).text
    accuracy = np.mean(np.array(reward(completions=replies, **problems)) >= 1)
    print(f"step {cluster.actor_trainer.train_steps}: held-out accuracy {accuracy:.3f}")


def main(folder: Path, steps: int) -> None:
    """Trains for that many steps, with the accuracy before and after."""
    training = RLTrainingConfig(
        actor_optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adam(5e-5, b2=0.99)),
        max_steps=steps,
        eval_every_n_steps=steps,
        checkpoint_root_directory=str(folder.resolve() / "checkpoints"),
        checkpointing_options=ocp.CheckpointManagerOptions(save_interval_steps=10, max_to_keep=2),
    )
    lengths = {"max_prompt_length": 32, "max_tokens_to_generate": 40}
    rollout = {Mode.TRAIN: RolloutConfig(temperature=1, **lengths), Mode.EVAL: RolloutConfig(temperature=0, **lengths)}
    cluster = Cluster(QUICKSTART / "model", training, rollout, stop=["</answer>"])
    learner = GRPOLearner(cluster, GRPOConfig(num_generations=8, beta=0.01, kl_loss_mode="low_var_kl"), reward)

    train = read_problems(cluster, "train.jsonl")
    test = read_problems(cluster, "test.jsonl")
    report_accuracy(cluster, test)
    if cluster.actor_trainer.train_steps < steps:  # Tunix would take one more.
        # Always from the first batch: after a restore, Tunix skips those that it has seen.
        picks = np.random.default_rng(0).integers(len(train["prompts"]), size=(steps, PROMPTS_PER_STEP))
        learner.train({name: column[pick] for name, column in train.items()} for pick in picks)
        report_accuracy(cluster, test)
    cluster.export(folder / "export")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="GRPO on the quickstart task, in Tunix's loop.")
    parser.add_argument("folder", type=Path, help="for checkpoints and the export")
    parser.add_argument("--steps", type=int, default=50)
    main(**vars(parser.parse_args()))
