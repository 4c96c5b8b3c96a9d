"""Chooses how a step's samples become batches. The gradient is the same either way."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from maxqwen.config.schema import RLConfig, TrainerConfig
from maxqwen.data.batch import FEW_PER_ROW, Batch, Sample, pack, pack_groups


class Packer(NamedTuple):
    """A way to turn groups of samples into batches of one shape, and a sentence that says which."""

    pack: Callable[[Sequence[Sequence[Sample]]], list[Batch]]
    description: str


def choose_packer(
    trainer: TrainerConfig,
    rl: RLConfig,
    shards: int,
    *,
    rows_per_device: int,
    prompt_limit: int,
    completion_limit: int,
    row_length: int,
    mean_prompt: float,
    can_share: bool,
) -> Packer:
    """Packing repeats each prompt. Sharing does not, but pads every completion to the length limit."""
    prefix_length = math.ceil(prompt_limit / 64) * 64
    completion_length = math.ceil(completion_limit / 64) * 64
    group_tokens = prefix_length + rl.group_size * completion_length
    budget = rows_per_device * row_length
    groups_per_shard = math.ceil(rl.prompts_per_step / shards)
    samples = rl.prompts_per_step * rl.group_size
    share = trainer.share_prompts
    if share is None:
        # Completions are taken to run to half their limit.
        packed_tokens = samples * (mean_prompt + completion_limit / 2) / shards
        share = can_share and group_tokens <= budget and groups_per_shard * group_tokens < packed_tokens
    if share:
        passes = math.ceil(groups_per_shard / max(1, budget // group_tokens))
        count = shards * math.ceil(groups_per_shard / passes)
        return Packer(
            lambda groups: pack_groups(_by_prompt(groups), count, prefix_length, completion_length, rl.group_size),
            f"A pass takes {count} shared prompt(s) and their completions; a short one is padded",
        )
    most_rows = math.ceil(samples / (row_length // (prompt_limit + completion_limit)))
    rows = shards * min(rows_per_device, math.ceil(most_rows / shards))
    short_sample = mean_prompt + completion_limit / 8
    most_per_row = max(FEW_PER_ROW, math.ceil(row_length / short_sample))
    return Packer(
        lambda groups: pack([sample for group in groups for sample in group], rows, row_length, most_per_row),
        f"A pass takes {rows} packed row(s) of {row_length} tokens; a short one is padded",
    )


def _by_prompt(groups: Sequence[Sequence[Sample]]) -> list[list[Sample]]:
    """An environment may open the episodes of one group differently."""
    alike = defaultdict(list)
    for number, group in enumerate(groups):
        for sample in group:
            alike[number, sample.tokens[~sample.scored].tobytes()].append(sample)
    return list(alike.values())
