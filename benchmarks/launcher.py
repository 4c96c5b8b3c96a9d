"""Runs `maxqwen rl` from a given checkout, with rewards and lengths that random weights could not give."""

import argparse
import random
import sys
import zlib
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import decode


class Varied:
    """Its rewards vary within every group, so that every sample is trained on."""

    def reset(self, task: dict[str, str]) -> list[dict[str, str]]:
        """Asks the question six times over."""
        self.question = task["question"]
        return [{"role": "user", "content": " ".join([self.question] * 6)}]  # about 120 tokens

    def step(self, reply: str) -> Any:
        """Ends the episode."""
        from maxqwen import StepResult

        return StepResult(rewards={"chance": self.reward()})

    def reward(self) -> float:
        """A random number."""
        return random.random()


class HalfUniform(Varied):
    """Half of the questions give their whole group one reward."""

    def reward(self) -> float:
        """A random number, or 0."""
        return half_uniform(self.question)


def half_uniform(question: str) -> float:
    """A random number for half of all questions, and 0 for the others."""
    return random.random() * (zlib.crc32(question.encode()) % 2)


def chance(reply: str, task: dict[str, str]) -> float:
    """A reward function that gives a random number."""
    return random.random()


def _end_at_hidden_lengths() -> None:
    from tokenizers import Tokenizer

    if find_spec("maxqwen.engine.decode"):
        tokenizer = Tokenizer.from_file(str(Path(__file__).parents[1] / "configs/quickstart/model/tokenizer.json"))
        return decode.hide_lengths(tokenizer.get_vocab()["<|im_end|>"])
    # Version 0.1.0 has no such seam. Its slots are of one size, so it gains nothing by being told each length.
    scheduler = import_module("maxqwen.engine.scheduler").Scheduler
    table = scheduler.table
    lengths = decode.log_normal_lengths()

    def table_with_limits(self: Any) -> Any:
        for slot, (request, completion) in self.running.items():
            length = int(lengths[self._seeds[slot, 0] % len(lengths)]) + decode.PROMPT - len(request.prompt)
            sampling = replace(request.sampling, max_new_tokens=max(1, min(length, request.sampling.max_new_tokens)))
            self.running[slot] = replace(request, sampling=sampling), completion
        return table(self)

    scheduler.table = table_with_limits


def main() -> None:
    """Runs the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tail", action="store_true", help="end completions at the lengths of decode/tail")
    parser.add_argument("tree", help="the checkout")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not Path(arguments.tree, "maxqwen/__init__.py").exists():
        parser.error(f"{arguments.tree} is not a checkout of maxqwen")
    sys.path.insert(0, arguments.tree)
    if arguments.tail:
        _end_at_hidden_lengths()
    sys.argv[1:] = ["rl", *arguments.arguments]
    import_module("maxqwen.cli").main()


if __name__ == "__main__":
    main()
