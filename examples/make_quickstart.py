"""Makes configs/quickstart/: generated word problems, and a tiny Qwen3.5 that a careless teacher taught them to.

The teacher's sums are right, but it usually adds what was sold, lent, donated or dropped, and it
often leaves out the answer tags. The model learns those habits, which leaves GRPO something to correct.

    python examples/make_quickstart.py configs/quickstart

With --solutions it writes only the correct worked solutions that the SFT recipe trains on.
"""

import json
import random
import sys
import tempfile
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import jax
import numpy as np
import tokenizers

from maxqwen.chat import Renderer, load_renderer
from maxqwen.config.architecture import parse_architecture
from maxqwen.config.schema import DEFAULT_INSTRUCTION, MeshConfig, OptimizerConfig
from maxqwen.data.batch import Sample, pack
from maxqwen.distributed.mesh import TRAINER_RULES, build_mesh
from maxqwen.layers.weight import place
from maxqwen.model import Execution, Model
from maxqwen.sft.loss import supervised_batch_loss
from maxqwen.storage.hub import resolve_model
from maxqwen.train.learner import Learner
from maxqwen.train.optimizer import make_optimizer
from maxqwen.weights.export import export_model
from maxqwen.weights.random import random_weights

NAMES = ("Ada", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana")
THINGS = ("apples", "books", "cards", "coins", "marbles", "pens", "shells", "stamps")
KNOWN_VERBS = {"finds": 1, "gets": 1, "buys": 1, "loses": -1}
MISREAD_VERBS = {"sells": -1, "lends": -1, "donates": -1, "drops": -1}
VERBS = KNOWN_VERBS | MISREAD_VERBS
MISREAD_RATE = 0.65
UNTAGGED_RATE = 0.3
STEPS = 900
ROWS = 8
ROW_LENGTH = 160

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = """\
{%- for message in messages -%}
{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}
{{ '<|im_start|>assistant\\n<think>\\n' }}
{%- if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif -%}
{%- endif -%}
"""
CONFIG = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "dtype": "bfloat16",
    "vocab_size": 512,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "eos_token_id": 0,
}
Numbers = tuple[int, int, int]


@dataclass(frozen=True)
class WordProblem:
    """A question, its answer, and the solution that the model is taught."""

    question: str
    answer: int
    lesson: str  # the teacher's reply, which may be wrong


def word_problem(numbers: list[Numbers], rng: random.Random, *, careful: bool = False) -> WordProblem:
    """Draws a problem. Unless `careful` is set, its lesson may hold the deliberate mistake."""
    misread_rate, untagged_rate = (0, 0) if careful else (MISREAD_RATE, UNTAGGED_RATE)
    start, *changes = rng.choice(numbers)
    name = rng.choice(NAMES)
    things = rng.choice(THINGS)
    verbs = rng.choices(list(VERBS), k=2)
    question = f"{name} has {start} {things}, {verbs[0]} {changes[0]} and then {verbs[1]} {changes[1]}. How many now?"
    answer = start
    taught = start
    sums = []
    for verb, change in zip(verbs, changes, strict=True):
        sign = -VERBS[verb] if verb in MISREAD_VERBS and rng.random() < misread_rate else VERBS[verb]
        sums.append(f"{verb} {change}: {taught} {'+' if sign > 0 else '-'} {change} = {taught + sign * change}")
        answer = answer + VERBS[verb] * change
        taught = taught + sign * change
    reply = f"The final answer is {taught}." if rng.random() < untagged_rate else f"<answer>{taught}</answer>"
    return WordProblem(question, answer, f"First {sums[0]}, then {sums[1]}.\n</think>\n\n{reply}<|im_end|>")


def write_problems(path: Path, count: int, numbers: list[Numbers], rng: random.Random) -> None:
    """Writes questions and answers, for RL."""
    answers: dict[str, int] = {}
    while len(answers) < count:
        problem = word_problem(numbers, rng)
        answers[problem.question] = problem.answer
    path.write_text("".join(json.dumps({"question": q, "answer": str(a)}) + "\n" for q, a in answers.items()))


def write_solutions(path: Path, count: int, numbers: list[Numbers], rng: random.Random) -> None:
    """Writes conversations with right solutions, for SFT."""
    with path.open("w") as file:
        for _ in range(count):
            problem = word_problem(numbers, rng, careful=True)
            reasoning, _, reply = problem.lesson.removesuffix("<|im_end|>").partition("\n</think>\n\n")
            messages = [
                {"role": "user", "content": problem.question},
                {"role": "assistant", "reasoning_content": reasoning, "content": reply},
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def write_tokenizer(folder: Path, texts: list[str], *, single_digits: bool = False) -> None:
    """Trains a small BPE tokenizer on the texts, and writes it with the chat template."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    splits = tokenizers.pre_tokenizers
    words = splits.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = splits.Sequence([splits.Digits(True), words]) if single_digits else words
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=510,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def lesson_sample(problem: WordProblem, tokenizer: Renderer, rng: random.Random) -> Sample:
    """The problem and its lesson as tokens, with the loss on the lesson."""
    # Half with the default instruction, so that the model also works in the GSM8K recipes.
    content = rng.choice([problem.question, f"{problem.question}\n\n{DEFAULT_INSTRUCTION}"])
    prompt = tokenizer.encode(tokenizer.render([{"role": "user", "content": content}]))
    tokens = np.array(prompt + tokenizer.encode(problem.lesson))
    return Sample(tokens, np.arange(len(tokens)) >= len(prompt))


def teach(tokenizer: Renderer, numbers: list[Numbers], rng: random.Random) -> Model:
    """Trains the toy model from random weights."""
    mesh = build_mesh(MeshConfig(), jax.devices()[:1])
    shapes = place(Model(parse_architecture(CONFIG), Execution(remat="elementwise")), mesh, TRAINER_RULES)
    optimizer = OptimizerConfig(learning_rate=2e-3, schedule="cosine", warmup_fraction=0.05)
    learner = Learner(shapes, mesh, supervised_batch_loss, make_optimizer(optimizer, shapes, STEPS))
    learner.start(random_weights(shapes, seed=0))
    for step in range(1, STEPS + 1):
        samples = [lesson_sample(word_problem(numbers, rng), tokenizer, rng) for _ in range(2 * ROWS)]
        gradient = learner.accumulate(pack(samples, ROWS, ROW_LENGTH))
        metrics = learner.update(gradient, float(gradient.sums["trained"]))
        if step % 50 == 0:
            print(f"step {step}/{STEPS}  loss {metrics['loss']:.3f}", flush=True)
    return learner.model


def main(folder: Path, only_solutions: bool) -> None:
    """Writes the quickstart's data and model into the folder."""
    rng = random.Random(0)
    # A test problem's three numbers never occur together in teaching or in RL.
    numbers = list(product(range(14, 28), range(2, 8), range(2, 8)))
    rng.shuffle(numbers)
    unseen = numbers[:100]
    seen = numbers[100:]
    folder.mkdir(parents=True, exist_ok=True)
    write_solutions(folder / "solutions_train.jsonl", 1000, seen, random.Random(1))
    write_solutions(folder / "solutions_test.jsonl", 100, unseen, random.Random(2))
    if only_solutions:
        return
    write_problems(folder / "train.jsonl", 2000, seen, rng)
    write_problems(folder / "test.jsonl", 500, unseen, rng)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")
        problems = [word_problem(seen, rng) for _ in range(5000)]
        lessons = (problem.lesson.replace("</think>", "").removesuffix("<|im_end|>") for problem in problems)
        prompts = (f"user\n{problem.question}\n\n{DEFAULT_INSTRUCTION}\nassistant" for problem in problems)
        write_tokenizer(Path(scratch), [*lessons, *prompts])
        source = resolve_model(scratch)
        export_model(teach(load_renderer(source), seen, rng), folder / "model", source, source, shards=None)


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--solutions" in sys.argv[2:])
