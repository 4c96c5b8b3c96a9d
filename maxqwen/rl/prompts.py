"""Renders and checks every prompt before the run starts, so that none can fail it hours in."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from absl import logging

from maxqwen.chat import Tokenizer
from maxqwen.config.schema import DataConfig
from maxqwen.data import Problem
from maxqwen.errors import UserError
from maxqwen.grading import opens_reasoning
from maxqwen.rl.environment import Environment


@dataclass(frozen=True)
class Prompt:
    problem: Problem
    tokens: np.ndarray
    reasoning_prefilled: bool


def render_prompts(
    problems: Iterable[Problem], environment: Environment, tokenizer: Tokenizer, config: DataConfig, vocab_size: int
) -> list[Prompt]:
    prompts = []
    for problem in problems:
        text = tokenizer.render(environment.messages(problem), thinking=config.thinking)
        tokens = np.array(tokenizer.encode(text), np.int32)
        if not tokens.size:
            raise UserError(f"{problem.origin}: the chat template of {tokenizer.name} renders an empty prompt")
        if tokens.max() >= vocab_size:
            raise UserError(
                f"{problem.origin}: the tokenizer of {tokenizer.name} gives id {tokens.max()}, but the model's "
                f"vocabulary has {vocab_size}. Check model.tokenizer"
            )
        prompts.append(Prompt(problem, tokens, opens_reasoning(text)))
    return _within_limit(prompts, config)


def _within_limit(prompts: list[Prompt], config: DataConfig) -> list[Prompt]:
    long = [prompt for prompt in prompts if len(prompt.tokens) > config.max_prompt_tokens]
    if not long:
        return prompts
    summary = (
        f"{long[0].problem.origin}: the prompt has {len(long[0].tokens)} tokens, over "
        f"data.max_prompt_tokens={config.max_prompt_tokens}. {len(long)} of {len(prompts)} prompts are too long; "
        f"the longest has {max(len(prompt.tokens) for prompt in long)}"
    )
    if len(long) == len(prompts):
        raise UserError(f"{summary}. Raise the limit")
    if config.long_prompts == "error":
        raise UserError(f"{summary}. Raise the limit, or set data.long_prompts=skip")
    logging.warning("%s. They are skipped.", summary)
    return [prompt for prompt in prompts if len(prompt.tokens) <= config.max_prompt_tokens]
