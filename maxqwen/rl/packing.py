"""Chooses how a step's samples become batches. The gradient is the same either way."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from absl import logging

from maxqwen.config.schema import Config
from maxqwen.data.batch import FEW_PER_ROW, Batch, Sample, pack, pack_groups

Packer = Callable[[Sequence[Sequence[Sample]]], list[Batch]]


def choose_packer(config: Config, shards: int, mean_prompt_tokens: float) -> Packer:
    """Packing repeats each prompt. Sharing does not, but pads every completion to the length limit."""
    rl, trainer = config.rl, config.trainer
    prefix, row = (math.ceil(n / 64) * 64 for n in (config.data.max_prompt_tokens, config.rollout.max_new_tokens))
    group_tokens, budget = prefix + rl.group_size * row, trainer.rows_per_device * config.row_length
    groups_per_shard, samples = math.ceil(rl.prompts_per_step / shards), rl.prompts_per_step * rl.group_size
    share = trainer.share_prompts
    if share is None and config.mesh.context == 1:
        # Completions are taken to run to half their limit.
        packed_tokens = samples * (mean_prompt_tokens + config.rollout.max_new_tokens / 2) / shards
        share = config.is_single_turn and group_tokens <= budget and groups_per_shard * group_tokens < packed_tokens
    if share:
        passes = math.ceil(groups_per_shard / max(1, budget // group_tokens))
        count = shards * math.ceil(groups_per_shard / passes)
        logging.info("A pass takes %d shared prompt(s) and their completions; a short one is padded", count)
        return lambda groups: pack_groups(_by_prompt(groups), count, prefix, row, rl.group_size)
    most_rows = math.ceil(samples / (config.row_length // config.longest_sample))
    rows = shards * min(trainer.rows_per_device, math.ceil(most_rows / shards))
    logging.info("A pass takes %d packed row(s) of %d tokens; a short one is padded", rows, config.row_length)
    short_sample = mean_prompt_tokens + config.rollout.max_new_tokens / 8
    most_per_row = max(FEW_PER_ROW, math.ceil(config.row_length / short_sample))
    return lambda groups: pack([sample for group in groups for sample in group], rows, config.row_length, most_per_row)


def _by_prompt(groups: Sequence[Sequence[Sample]]) -> list[list[Sample]]:
    """An environment may open the episodes of one group differently."""
    alike = defaultdict(list)
    for number, group in enumerate(groups):
        for sample in group:
            alike[number, sample.tokens[sample.versions < 0].tobytes()].append(sample)
    return list(alike.values())
