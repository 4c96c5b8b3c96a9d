"""One AdamW step on FP32 weights, with bf16 compute and the loss over every sampled token."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks import command, sharing
from benchmarks.harness import Case, Row, Side
from benchmarks.models import QWEN35_0_8B, QWEN35_4B, QWEN35_35B, QWEN35_35B_FOUR_LAYERS, on_one_device, plain_logprobs
from benchmarks.peers import with_fla

_CHECKED = 256  # tokens whose log-probs are compared with plain XLA's
_LONG = 131_072
_DEEP_GAP = 0.15  # Forty random layers magnify rounding to about half of this, as docs/performance.md shows.


def step(
    config: dict[str, Any],
    batches: Any,
    first_sample: np.ndarray,
    segment: int = 1,
    images: Sequence[Any] = (),
    against_fp32: bool = False,
    **execution: Any,
) -> Case:
    """Our step. `first_sample`, which shows `images`, is checked. It ends in that segment of the first row.

    The error is the distance from plain bf16 or, `against_fp32`, the distance from FP32 over plain bf16's own.
    """
    import jax

    from maxqwen.config.schema import OptimizerConfig
    from maxqwen.distributed.compilation import compile_all
    from maxqwen.distributed.mesh import row_sharding
    from maxqwen.train.learner import Learner
    from maxqwen.train.optimizer import make_optimizer
    from maxqwen.train.scorer import score
    from maxqwen.weights.random import random_weights

    def loss(model: Any, batch: Any) -> tuple[Any, Any]:
        scores = score(model, batch)
        return -scores.logprobs.sum(), ({}, (scores.logprobs, scores.routing))

    shapes, mesh = on_one_device(config, **{"remat": "elementwise"} | execution)
    learner = Learner(shapes, mesh, loss, make_optimizer(OptimizerConfig(), shapes, updates=1))
    scored = batches[0].scored[0].copy()
    scored &= batches[0].layout.positions[0] < len(first_sample) - 1
    scored &= batches[0].layout.segment_ids[0] == segment
    batches = jax.device_put(batches, row_sharding(mesh))
    compile_all(learner.lower(batches[0]))
    learner.start(random_weights(shapes, seed=0))

    def run() -> Any:
        gradient = learner.accumulate(batches)
        learner.update(gradient, count=1)
        return gradient.outputs[0]

    def error(output: Any) -> float:
        logprobs, routing = jax.device_get(output)
        experts = routing and np.moveaxis(routing.experts, 0, 2)[:1, : len(first_sample) - 1]
        first = random_weights(shapes, seed=0)

        def plain(quantization: str | None, dtype: str | None = None) -> np.ndarray:
            logprobs = plain_logprobs(first, first_sample[None], experts, quantization, images, dtype)
            return np.asarray(logprobs)[0, -scored.sum() :]

        expected = plain(None)
        if against_fp32:
            exact = plain(None, "float32")
            return float(np.abs(logprobs[0, scored] - exact).mean() / np.abs(expected - exact).mean())
        distance = float(np.abs(logprobs[0, scored] - expected).mean())
        if not shapes.execution.quantization:
            return distance
        # A deep random model magnifies 8-bit rounding. So it must err about as much as an emulation that rounds so.
        return abs(distance / float(np.abs(plain("mxfp8") - expected).mean()) - 1)

    return Case(run, error)


def _samples(count: int, prompt: np.ndarray, length: int) -> list[Any]:
    from maxqwen.data.batch import Sample

    random = np.random.default_rng(int(prompt[0]))
    sampled = np.arange(len(prompt) + length) >= len(prompt)
    tokens = (np.concatenate([prompt, random.integers(248_000, size=length)]) for _ in range(count))
    return [Sample(row, sampled) for row in tokens]


def sft_workload(config: dict[str, Any], rows: int, length: int, vision: Any = None, **trainer: Any) -> Any:
    """SFT on such steps, with the passes that a run on this device would choose for the `trainer` settings."""
    import jax

    from maxqwen.config.schema import Config, ModelConfig, SFTConfig, TrainerConfig
    from maxqwen.distributed.devices import device_bytes
    from maxqwen.sft.workload import SFTWorkload
    from maxqwen.train.passes import PassChooser
    from maxqwen.train.placement import Placement
    from maxqwen.train.wiring import workload_fields

    sft = SFTConfig(sequence_length=length, rows_per_step=rows)
    settings = Config(output_dir=".", model=ModelConfig(path="."), sft=sft, trainer=TrainerConfig(**trainer))
    shapes, mesh = on_one_device(config, vision=vision, freeze_tower=True)
    device = jax.devices()[0]
    workload = SFTWorkload(**workload_fields(settings) | {"vision": vision}, sft=sft)
    return PassChooser(workload, shapes, Placement(mesh, None), device.platform, device_bytes(device)).workload


def _rows(
    config: dict[str, Any],
    rows: int,
    length: int,
    each: int = 0,
    quantization: str | None = None,
    against_fp32: bool = False,
    **trainer: Any,
) -> Case:
    """A row holds samples of `each` tokens, or one sample."""
    from maxqwen.data.batch import pack

    samples = _samples(rows * length // (each or length), np.array([1]), each or length)
    workload = sft_workload(config, rows, length, **trainer)
    shape = workload.rows_per_pass(1), length
    # For a long row, the bound that SFT sets.
    batches = pack(samples, *shape, length // 32) if length >= _LONG else pack(samples, *shape)
    passes = workload.passes
    execution = {"remat": passes.remat, "unroll_layers": passes.unroll_layers, "quantization": quantization}
    case = step(config, batches, samples[0].tokens[: _CHECKED + 1], against_fp32=against_fp32, **execution)
    return Case(case.run, case.error, {"settings": str(passes)})


def _sharing(
    config: dict[str, Any], samples: Callable[[int], Any], length: int, most_tokens: int | None, *, shared: bool
) -> Case:
    """`most_tokens` is what RL of one turn knows of a step beforehand: the most that a shared row would hold."""
    from maxqwen.data.batch import FEW_PER_ROW, fit_rows

    made = samples(config["vocab_size"])
    workload = sft_workload(config, len(fit_rows(made, length, FEW_PER_ROW)), length, share_prompts=shared)
    batches, checked, segment = sharing.packed(made, workload.rows_per_pass(1), length, most_tokens, shared=shared)
    passes = workload.passes
    case = step(config, batches, checked, segment, remat=passes.remat, unroll_layers=passes.unroll_layers)
    notes = {"settings": str(passes), "tokens": sum(len(each.tokens) - 1 for each in made), "passes": len(batches)}
    return Case(case.run, case.error, notes | {"row_tokens": sum(int(each.layout.live.sum()) for each in batches)})


def _transformers(config: dict[str, Any], rows: int, length: int, passes: int) -> Case:
    import torch
    import transformers

    torch.manual_seed(0)
    experts = {"experts_implementation": "grouped_mm"} if "num_experts" in config else {}
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config), **experts)
    tokens = torch.randint(248_000, (rows, length), device="cuda")
    return torch_step(model, config, [{"input_ids": part, "labels": part} for part in tokens.chunk(passes)])


def torch_step(model: Any, config: dict[str, Any], passes: list[dict[str, Any]]) -> Case:
    """A step of transformers' `model`, with these inputs in its passes."""
    import torch

    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-6, fused=True)

    def run() -> Any:
        for inputs in passes:
            with torch.autocast(model.device.type, torch.bfloat16):
                loss = model(**inputs, use_cache=False).loss
            (loss / len(passes)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    # Random weights give normal logits of variance 0.02² × hidden size, whose expected loss is known.
    expected = np.log(config["vocab_size"]) + 0.02**2 * config["hidden_size"] / 2
    return Case(run, lambda loss: abs(float(loss) / expected - 1))


def _against_transformers(name: str, config: dict[str, Any], rows: int, length: int, peer_passes: int = 1) -> Row:
    prepare = partial(_transformers, config, rows, length, peer_passes)
    peer = partial(with_fla, prepare, "transformers", "causal_conv1d")
    peers = {"transformers+fla": peer(), "transformers+FlashQLA": peer(flash_qla=True)}
    title = f"{name}, {rows} × {length:,} tokens"
    return Row(title, Side(partial(_rows, config, rows, length)), peers, 0.03, tokens=rows * length)


def _on_the_4b() -> Row:
    """Its 32 random layers put plain bf16 itself 0.04 from FP32, so ours must be about as near to FP32 as that is."""
    # transformers recomputes nothing, so one pass of all four rows could exceed an H200.
    row = _against_transformers("4B", QWEN35_4B, 4, 2048, peer_passes=2)
    ours = Side(partial(_rows, QWEN35_4B, 4, 2048, against_fp32=True), tolerance=1.25)
    return replace(row, ours=ours)


def _without_hopper_kernels() -> Row:
    prepare = partial(_rows, QWEN35_0_8B, 4, 2048)
    ours = Side(prepare, environment={"MAXQWEN_NO_HOPPER": "1"})
    return Row(
        "0.8B, 4 × 2,048 tokens, as other GPUs run it", ours, {"Hopper kernels": Side(prepare)}, 0.03, tokens=8192
    )


def _with_adapters() -> Row:
    arguments = ["qwen35_35b_gsm8k_lora", *command.toy_task("Varied"), f"rl.max_logprob_gap={_DEEP_GAP}"]
    ours, peers = command.sides(command.steps, QWEN35_35B, arguments, timed="time/train")
    title = "The 35B's LoRA recipe: the reference's pass and the update, on 32 completions of 768 tokens"
    return Row(title, ours, peers, _DEEP_GAP, tokens=32 * (120 + 768))


def _against_unshared(title: str, *work: Any) -> Row:
    ours, unshared = (Side(partial(_sharing, *work, shared=shared)) for shared in (True, False))
    return Row(title, ours, {"unshared": unshared}, 0.03)


def _groups(prompt_length: int, count: int) -> Row:
    samples = partial(sharing.groups, count=count, prompt_length=prompt_length)
    most_tokens = count * (prompt_length + sharing.GROUP * sharing.COMPLETION)
    title = f"0.8B, {count} × 8 completions of {sharing.COMPLETION} tokens that share prompts of {prompt_length:,}"
    return _against_unshared(title, QWEN35_0_8B, samples, prompt_length + sharing.COMPLETION, most_tokens)


def _turns(name: str, config: dict[str, Any]) -> Row:
    return _against_unshared(f"{name}, 8 episodes of 8 user turns with reasoning", config, sharing.episodes, 9216, None)


def _long(what: str, each: int) -> Row:
    ours = Side(partial(_rows, QWEN35_0_8B, 1, _LONG, each, remat="full"))
    return Row(f"0.8B, {_LONG:,} tokens {what}", ours, {}, 0.03, tokens=_LONG)


def _against_bf16(rows: int, length: int) -> Row:
    fp8, bf16 = (Side(partial(_rows, QWEN35_4B, rows, length, quantization=each)) for each in ("fp8", None))
    return Row(f"4B in FP8, {rows} × {length:,} tokens", fp8, {"bf16": bf16}, 0.25, tokens=rows * length)


ROWS = {
    "0.8b": _against_transformers("0.8B", QWEN35_0_8B, 4, 2048),
    "4b": _on_the_4b(),
    "0.8b_no_hopper": _without_hopper_kernels(),
    "35b_lora": _with_adapters(),
    "35b": _against_transformers("Four layers of the 35B, all experts", QWEN35_35B_FOUR_LAYERS, 4, 2048),
    "0.8b_long": Row("0.8B, 1 × 20,480 tokens", Side(partial(_rows, QWEN35_0_8B, 1, 20_480)), {}, 0.03, tokens=20_480),
    "0.8b_short": Row("0.8B, 1 × 2,048 tokens", Side(partial(_rows, QWEN35_0_8B, 1, 2048)), {}, 0.03, tokens=2048),
    "0.8b_wide": Row(
        "0.8B, 10 × 2,048 tokens",
        Side(partial(_rows, QWEN35_0_8B, 10, 2048, rows_per_device=10)),
        {},
        0.03,
        tokens=20_480,
    ),
    "128k_packed": _long("in documents of 1,024", 1024),
    "128k_document": _long("as one document", _LONG),
    "4b_fp8": _against_bf16(4, 2048),
    "shared128": _groups(128, 4),
    "shared4096": _groups(4096, 1),
    "turns": _turns("0.8B", QWEN35_0_8B),
    "turns_4b": _turns("4B", QWEN35_4B),
}
