"""Finds the key that the writer of an unknown one meant."""

import difflib
import typing
from collections.abc import Iterator
from typing import Any

import pydantic

# Only names that differ from ours in more than their section; the others are found by their last part.
_MAXTEXT_KEYS = {
    "base_output_directory": "output_dir",
    "run_name": "output_dir",
    "num_batches": "steps",
    "data_shuffle_seed": "seed",
    "init_weights_seed": "seed",
    "model_name": "model.path",
    "load_parameters_path": "model.path",
    "tokenizer_path": "model.tokenizer",
    "dtype": "model.compute_dtype",
    "dataset_name": "data.train",
    "dataset_path": "data.train",
    "hf_path": "data.train",
    "hf_train_files": "data.train",
    "eval_dataset_name": "data.eval",
    "hf_eval_files": "data.eval",
    "ici_data_parallelism": "mesh.data",
    "dcn_data_parallelism": "mesh.data",
    "ici_fsdp_parallelism": "mesh.fsdp",
    "ici_expert_parallelism": "mesh.expert",
    "ici_tensor_parallelism": "mesh.tensor",
    "ici_context_parallelism": "mesh.context",
    "lr": "optimizer.learning_rate",
    "adam_weight_decay": "optimizer.weight_decay",
    "adam_b1": "optimizer.beta1",
    "adam_b2": "optimizer.beta2",
    "gradient_clipping_threshold": "optimizer.max_grad_norm",
    "warmup_steps_fraction": "optimizer.warmup_fraction",
    "remat_policy": "trainer.remat",
    "gradient_accumulation_steps": "trainer.rows_per_device",
    "grpo_epsilon": "rl.clip",
    "num_iterations": "rl.updates_per_step",
    "max_prefill_predict_length": "data.max_prompt_tokens",
    "sampler_devices_fraction": "rollout.device_fraction",
    "rollout_data_parallelism": "rollout.mesh.data",
    "rollout_tensor_parallelism": "rollout.mesh.tensor",
    "stop_strings": "rollout.stop",
    "loss_algo": "rl.objective",
    "batch_size": "rl.prompts_per_step",
    "per_device_batch_size": "rl.prompts_per_step",
    "num_generations": "rl.group_size",
    "grpo_beta": "rl.kl_beta",
    "max_target_length": "rollout.max_new_tokens",
    "decode_sampling_temperature": "rollout.temperature",
    "decode_sampling_top_k": "rollout.top_k",
    "decode_sampling_nucleus_p": "rollout.top_p",
    "lora_rank": "lora.rank",
    "eval_interval": "eval.every",
    "num_test_batches": "eval.limit",
    "num_eval_passes": "eval.samples",
    "checkpoint_period": "checkpoint.every",
    "max_num_checkpoints_to_keep": "checkpoint.keep",
    "mtp_loss_scaling_factor": "sft.mtp_weight",
}


def suggest_key(unknown: str, schema: type[pydantic.BaseModel]) -> str:
    """A sentence that names the likely key, or else the keys that are allowed in that place."""
    keys = list(_keys(schema))
    written = unknown.lower().replace("-", "_")
    section, _, name = written.rpartition(".")
    if _MAXTEXT_KEYS.get(name) in keys:
        return f"Did you mean {_MAXTEXT_KEYS[name]}?"
    siblings = [_last(key) for key in keys if key.rpartition(".")[0] == section]
    prefix = f"{section}." if section else ""
    guesses = (
        [key for key in keys if key == written]
        or [prefix + near for near in difflib.get_close_matches(name, siblings, n=1, cutoff=0.8)]
        or [key for key in keys if _last(key) == name]
        or [key for key in keys if _last(key) in difflib.get_close_matches(name, map(_last, keys), n=1, cutoff=0.8)]
        or difflib.get_close_matches(written, [*keys, "base_config"], n=1, cutoff=0.75)
    )
    if guesses:
        return f"Did you mean {' or '.join(guesses)}?"
    return f"The keys here are {', '.join(siblings or schema.model_fields)}."


def _last(key: str) -> str:
    return key.rpartition(".")[2]


def _keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _keys(field.annotation, f"{prefix}{name}.")
    else:
        for member in typing.get_args(annotation):
            yield from _keys(member, prefix)
