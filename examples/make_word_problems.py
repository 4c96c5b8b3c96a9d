"""Writes an experiment in which GRPO must find out that reasoning pays. docs/results.md has the commands.

Every lesson is right. But most do the whole sum in one line, which a small model cannot learn to do, and only some
go step by step, which it can.

    python examples/make_word_problems.py runs/words
"""

import json
import random
import sys
from collections.abc import Iterable
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from make_quickstart import CONFIG, NAMES, THINGS, VERBS, write_tokenizer

LESSONS = 120_000
RL_PROBLEMS = 10_000
TEST_PROBLEMS = 1000
STEPWISE_SHARE = 0.25
SIZES = {
    "hidden_size": 512,
    "num_hidden_layers": 8,
    "layer_types": CONFIG["layer_types"] * 2,
    "head_dim": 128,
    "rope_parameters": CONFIG["rope_parameters"] | {"mrope_section": [6, 5, 5]},
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 512,
}


class Problem(NamedTuple):
    """A question, and the running totals that solve it."""

    question: str
    totals: tuple[int, ...]  # at the start, and after each event


def draw_problem(rng: random.Random) -> Problem:
    """Draws a sum of several steps."""
    while True:
        start = rng.randint(10, 99)
        name = rng.choice(NAMES)
        things = rng.choice(THINGS)
        events = [(rng.choice(list(VERBS)), rng.randint(2, 39)) for _ in range(rng.randint(4, 6))]
        totals = tuple(accumulate((VERBS[verb] * count for verb, count in events), initial=start))
        if min(totals) >= 10 and max(totals) <= 99:
            story = ", ".join(f"{verb} {count}" for verb, count in events)
            return Problem(f"{name} has {start} {things}, then {story}. How many now?", totals)


def lesson(problem: Problem, rng: random.Random) -> list[dict[str, str]]:
    """A conversation that answers the problem, in some cases with its reasoning."""
    first = problem.totals[0]
    last = problem.totals[-1]
    steps = [(old, f"{'+' if new > old else '-'} {abs(new - old)}", new) for old, new in pairwise(problem.totals)]
    if rng.random() < STEPWISE_SHARE:
        reasoning = "\n".join(f"{old} {change} = {new}" for old, change, new in steps)
    else:
        reasoning = f"{first} {' '.join(change for _, change, _ in steps)} = {last}"
    reply = {"role": "assistant", "reasoning_content": reasoning, "content": f"<answer>{last}</answer>"}
    return [{"role": "user", "content": problem.question}, reply]


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Writes a JSONL file."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(folder: Path) -> None:
    """Writes the data, and the model's config and tokenizer, into the folder."""
    rng = random.Random(0)
    # Keyed by their numbers, so that no sum is in two sets under other words.
    unique: dict[tuple[int, ...], Problem] = {}
    while len(unique) < TEST_PROBLEMS + RL_PROBLEMS + LESSONS:
        problem = draw_problem(rng)
        unique[problem.totals] = problem
    problems = list(unique.values())
    test = problems[:TEST_PROBLEMS]
    train = problems[TEST_PROBLEMS:-LESSONS]
    taught = problems[-LESSONS:]
    lessons = [lesson(problem, rng) for problem in taught]
    (folder / "model").mkdir(parents=True, exist_ok=True)
    (folder / "model/config.json").write_text(json.dumps(CONFIG | SIZES, indent=2) + "\n")
    texts = [text for messages in lessons[:2000] for message in messages for text in message.values()]
    write_tokenizer(folder / "model", texts, single_digits=True)
    write_rows(folder / "lessons.jsonl", ({"messages": messages} for messages in lessons))
    for name, part in {"train": train, "test": test}.items():
        write_rows(folder / f"{name}.jsonl", ({"question": each.question, "answer": each.totals[-1]} for each in part))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
