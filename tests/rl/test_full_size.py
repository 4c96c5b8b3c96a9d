"""GRPO on a Hopper GPU at released sizes, with random weights, the real tokenizer and the real GSM8K."""

import gc
import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.data.batch import pack
from maxqwen.distributed.compilation import CompilationCounter
from maxqwen.layers.lora import split
from maxqwen.layers.weight import named_weights, with_weights
from maxqwen.model import Model
from maxqwen.ops.backends import chosen_backends
from maxqwen.rl.episodes import training_samples
from maxqwen.rl.job import Job
from maxqwen.rl.policy import score
from maxqwen.rl.train import take_step
from maxqwen.train.timer import PhaseTimer
from tests.runs import CHECKSUM

GAP = 0.02
ONE_CARD = ["mesh.expert=1", "rollout.device_fraction=0", "rollout.mesh.tensor=1"]
CASES = {
    "0.8b": ("qwen35_0.8b_gsm8k", "Qwen3.5-0.8B", 24, [], 40),
    "35b_four_layers": ("qwen35_35b_gsm8k", "Qwen3.5-35B-A3B", 4, ONE_CARD, 110),
    "35b_lora": ("qwen35_35b_gsm8k_lora", "Qwen3.5-35B-A3B", 40, [], 110),
}


def errors_against_fp32(job, rollout):
    """Of the sampler, and of bf16 with no kernel and no cache. Only before the adapters have left zero."""
    frozen, groups = job.policy.learner.frozen, training_samples(rollout.groups, job.config)[0]
    weights, batches = named_weights(frozen), pack([group[0] for group in groups[:4]], 1, job.config.row_length)
    scored = np.stack([batch.layout.live & (batch.versions >= 0) for batch in batches])

    def plain(dtype):
        execution = replace(frozen.execution, dtype=dtype, kernels="xla", lora=None)
        model = with_weights(Model(frozen.architecture, execution, scanned=False), weights)
        program = jax.jit(lambda model, batch: score(model, batch, 1.0, replay=True)[0])
        return np.stack([program(model, batch) for batch in batches])

    exact, sampled = plain("float32"), np.stack([batch.sampler_logprobs for batch in batches])
    return [np.abs(other - exact)[scored].mean() for other in (sampled, plain("bfloat16"))]


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_grpo_steps_on_the_hopper_kernels(test_data, tmp_path, case):
    recipe, model, layers, overrides, gib = CASES[case]
    gc.collect()
    if jax.devices()[0].memory_stats()["bytes_limit"] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of device memory")
    config = json.loads((test_data / "configs" / model / "config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": layers, "layer_types": config["text_config"]["layer_types"][:layers]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    overrides = [*overrides, f"model.path={tmp_path}", "model.init=random", f"model.tokenizer={test_data}/tokenizer"]
    overrides += [f"data.train={test_data}/gsm8k/train.jsonl", "data.eval=null", "optimizer.warmup_fraction=0"]
    job = Job(read_config(Config, recipe, [*overrides, *CHECKSUM]))
    backends = chosen_backends(job.shapes.architecture, job.shapes.execution.dtype, job.config.model.kernels)
    assert set(backends.values()) == {"gpu"}
    job.start()
    job.publish(0)

    @jax.jit
    def corners(model):
        return {name: weight[(slice(32),) * weight.ndim] for name, weight in named_weights(split(model)[0]).items()}

    before, timer = jax.device_get(corners(job.policy.learner.model)), PhaseTimer()
    steps, rollouts = [], []
    with CompilationCounter() as compilations:
        for step in (1, 2, 3):
            metrics, rollout = take_step(job, step, timer)
            steps.append(metrics | timer.pop() | {"compilations": compilations.pop()})
            rollouts.append(rollout)
            print(step, json.dumps(steps[-1]), flush=True)
    print(f"peak {jax.devices()[0].memory_stats()['peak_bytes_in_use'] / 2**30:.1f} GiB")
    after = corners(job.policy.learner.model)
    assert [name for name in before if np.array_equal(after[name], before[name])] == []
    assert [metrics["compilations"] for metrics in steps[1:]] == [0, 0]
    assert all(metrics["grad_norm"] > 0 for metrics in steps)
    gap = max(metrics["policy/logprob_gap"] for metrics in steps)
    if job.config.lora.rank:
        sampler, rounding = errors_against_fp32(job, rollouts[0])
        print(f"from FP32: the sampler {sampler:.4f}, plain bf16 {rounding:.4f}")
        assert sampler < 1.25 * rounding
        # Forty random layers magnify rounding. Two programs that each err as plain bf16 does differ by √2 times that.
        assert gap < 2**0.5 * rounding
    else:
        assert gap < GAP
