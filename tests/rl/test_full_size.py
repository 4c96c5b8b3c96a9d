"""GRPO on a Hopper GPU at released sizes, with random weights, the real tokenizer and the real GSM8K."""

import gc
import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from maxqwen.data.batch import pack
from maxqwen.layers.lora import split
from maxqwen.layers.weight import named_weights, with_weights
from maxqwen.model import Model
from maxqwen.ops.backends import chosen_backends
from maxqwen.rl.rollouts import Rollouts
from maxqwen.rl.train import RLTrainer
from maxqwen.train.scorer import score
from tests.runs import CHECKSUM

GAP = 0.02
ONE_CARD = ["mesh.expert=1", "rollout.device_fraction=0", "rollout.mesh.tensor=1"]
CASES = {
    "0.8b": ("qwen35_0.8b_gsm8k", "Qwen3.5-0.8B", 24, [], 40),
    "35b_four_layers": ("qwen35_35b_gsm8k", "Qwen3.5-35B-A3B", 4, ONE_CARD, 110),
    "35b_lora": ("qwen35_35b_gsm8k_lora", "Qwen3.5-35B-A3B", 40, [], 110),
}


def errors_against_fp32(trainer, rollout):
    """Of the sampler, and of bf16 with no kernel and no cache. Only before the adapters have left zero."""
    frozen, samples = split(trainer.model)[1], [group[0].samples[0] for group in rollout.groups[:4]]
    weights, batches = named_weights(frozen), pack(samples, 1, trainer._workload.row_length)
    scored = np.stack([batch.scored for batch in batches])

    def plain(dtype):
        execution = replace(frozen.execution, dtype=dtype, kernels="xla", lora=None)
        model = with_weights(Model(frozen.architecture, execution, scanned=False), weights)
        program = jax.jit(lambda model, batch: score(model, batch, 1.0, replay=True).logprobs)
        return np.stack([program(model, batch) for batch in batches])

    exact, sampled = plain("float32"), np.stack([batch.signals["sampler_logprobs"] for batch in batches])
    return [np.abs(other - exact)[scored].mean() for other in (sampled, plain("bfloat16"))]


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_grpo_steps_on_the_hopper_kernels(test_data, tmp_path, monkeypatch, case):
    recipe, model, layers, overrides, gib = CASES[case]
    gc.collect()
    if jax.devices()[0].memory_stats()["bytes_limit"] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of device memory")
    config = json.loads((test_data / "configs" / model / "config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": layers, "layer_types": config["text_config"]["layer_types"][:layers]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    overrides = [*overrides, f"model.path={tmp_path}", "model.init=random", f"model.tokenizer={test_data}/tokenizer"]
    overrides += [f"data.train={test_data}/gsm8k/train.jsonl", "data.eval=null", "optimizer.warmup_fraction=0"]
    rollouts, next_rollout = [], Rollouts.next
    monkeypatch.setattr(Rollouts, "next", lambda self: rollouts.append(next_rollout(self)) or rollouts[-1])
    monkeypatch.setattr(RLTrainer, "save", lambda self: None)  # The disk may have no room for this state.

    @jax.jit
    def corners(model):
        return {name: weight[(slice(32),) * weight.ndim] for name, weight in named_weights(split(model)[0]).items()}

    with RLTrainer(recipe, [*overrides, *CHECKSUM, f"output_dir={tmp_path}/run"]) as trainer:
        architecture, execution = trainer.model.architecture, trainer.model.execution
        assert set(chosen_backends(architecture, execution.dtype, execution.kernels).values()) == {"gpu"}
        before = jax.device_get(corners(trainer.model))
        steps = [trainer.step() for _ in range(3)]
        print(*map(json.dumps, steps), sep="\n")
        print(f"peak {jax.devices()[0].memory_stats()['peak_bytes_in_use'] / 2**30:.1f} GiB")
        after = corners(trainer.model)
        limit = GAP
        if trainer.config.lora.rank:
            sampler, rounding = errors_against_fp32(trainer, rollouts[0])
            print(f"from FP32: the sampler {sampler:.4f}, plain bf16 {rounding:.4f}")
            assert sampler < 1.25 * rounding
            # Forty random layers magnify rounding. Two programs that each err as plain bf16 differ by √2 times that.
            limit = 2**0.5 * rounding
    assert [name for name in before if np.array_equal(after[name], before[name])] == []
    assert [metrics["compilations"] for metrics in steps[1:]] == [0, 0]
    assert all(metrics["grad_norm"] > 0 for metrics in steps)
    assert max(metrics["policy/logprob_gap"] for metrics in steps) < limit
