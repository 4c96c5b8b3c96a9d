"""Samples, and the packer that lays them out in batches of one shape."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

# Attention on GPU needs a bound on the samples in a row, and takes one cuDNN call for up to this many.
FEW_PER_ROW = 15


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Layout:
    """Where the sequences lie in their rows. Each is one run of a segment id, and id 0 is padding."""

    segment_ids: Int[Any, "B T"]
    positions: Int[Any, "B T"] | Int[Any, "3 B T"]
    max_segments: int | None = field(default=None, metadata={"static": True})

    @property
    def live(self) -> Array:
        return self.segment_ids != 0


def segment_positions(segment_ids: Int[Array, "B T"]) -> Int[Array, "B T"]:
    """Counts from 0 within each run of equal ids."""
    index = jnp.arange(segment_ids.shape[1])
    starts = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    return index - jax.lax.cummax(jnp.where(starts, index, 0), axis=1)


@dataclass(frozen=True)
class Sample:
    """One sequence. Every array has an entry for each token, which is about predicting that token."""

    tokens: np.ndarray
    loss_weights: np.ndarray  # 0 for tokens that are not trained on
    sampler_logprobs: np.ndarray
    advantages: np.ndarray
    versions: np.ndarray  # of the policy that sampled the token; -1 if none did
    experts: np.ndarray | None = None  # [tokens, layers, k]: where the sampler routed the token as an input

    def __getitem__(self, span: slice) -> "Sample":
        return Sample(**{name: array[span] for name, array in vars(self).items() if array is not None})


class Prefixes(NamedTuple):
    """One sequence a row, padded on the right."""

    tokens: Int[Any, "P T"]
    layout: Layout
    experts: Int[Any, "P T layers k"] | None


class Batch(NamedTuple):
    """Packed rows. The four arrays after `targets` are shifted as it is: entry t is about the token after t."""

    tokens: Int[Any, "B T"]
    layout: Layout
    targets: Int[Any, "B T"]
    loss_weights: Float[Any, "B T"]
    sampler_logprobs: Float[Any, "B T"]
    advantages: Float[Any, "B T"]
    versions: Int[Any, "B T"]
    experts: Int[Any, "B T layers k"] | None = None  # not shifted
    # If there are P of these, each is continued by the next B / P rows, which hold one sample each.
    prefixes: Prefixes | None = None


def pack(samples: Sequence[Sample], rows: int, row_length: int, most_per_row: int = FEW_PER_ROW) -> list[Batch]:
    """Host batches of `rows` × `row_length`, filled longest sample first; the last ends in empty rows."""
    return lay_out(fit_rows(samples, row_length, most_per_row), rows, row_length, most_per_row)


def fit_rows(samples: Sequence[Sample], row_length: int, most_per_row: int) -> list[list[Sample]]:
    """Each sample, the longest first, goes whole into the first row with room for it."""
    packed: list[list[Sample]] = []
    room = np.zeros(len(samples), np.int64)
    for sample in sorted(samples, key=lambda sample: -len(sample.tokens)):
        # The last token is only a target.
        size = len(sample.tokens) - 1
        if not 0 < size <= row_length:
            raise ValueError(f"a sample of {size + 1} tokens cannot be packed: a row takes 2 to {row_length + 1}")
        row = int(np.argmax(room >= size))
        if room[row] < size:
            row = len(packed)
            packed.append([])
            room[row] = row_length
        packed[row].append(sample)
        room[row] = room[row] - size if len(packed[row]) < most_per_row else 0
    return packed


def lay_out(packed: Sequence[Sequence[Sample]], rows: int, row_length: int, most_per_row: int) -> list[Batch]:
    return [_fill(packed[at : at + rows], (rows, row_length), most_per_row + 1) for at in range(0, len(packed), rows)]


def pack_groups(
    groups: Sequence[Sequence[Sample]], groups_per_batch: int, prefix_length: int, row_length: int, group_size: int = 0
) -> list[Batch]:
    """Batches that hold each group's prompt once, but for its last token, which predicts a sampled one."""
    batches, group_size = [], group_size or max(map(len, groups))
    for at in range(0, len(groups), groups_per_batch):
        prompts, rows, starts = [], [], np.zeros((groups_per_batch, group_size), np.int32)
        for number, group in enumerate(groups[at : at + groups_per_batch]):
            shared = starts[number] = int(np.argmax(group[0].versions >= 0)) - 1
            if any(not np.array_equal(sample.tokens[:shared], group[0].tokens[:shared]) for sample in group):
                raise ValueError("the samples of a group do not start with the same prompt")
            prompts.append([group[0][: shared + 1]])
            rows += [[sample[shared:]] for sample in group] + [[]] * (group_size - len(group))
        prefixes = _fill(prompts, (groups_per_batch, prefix_length), max_segments=2)
        batch = _fill(rows, (starts.size, row_length), max_segments=2)
        batch.layout.positions[:] += starts.reshape(-1, 1)
        batches.append(batch._replace(prefixes=Prefixes(prefixes.tokens, prefixes.layout, prefixes.experts)))
    return batches


def _fill(rows: Sequence[Sequence[Sample]], shape: tuple[int, int], max_segments: int) -> Batch:
    tokens, segment_ids, positions, targets, versions = np.zeros((5, *shape), np.int32)
    loss_weights, sampler_logprobs, advantages = np.zeros((3, *shape), np.float32)
    routed = rows[0][0].experts
    experts = None if routed is None else np.zeros((*shape, *routed.shape[1:]), routed.dtype)
    for row, samples in enumerate(rows):
        start = 0
        for segment, sample in enumerate(samples, 1):
            size = len(sample.tokens) - 1
            span = (row, slice(start, start + size))
            tokens[span], targets[span] = sample.tokens[:-1], sample.tokens[1:]
            segment_ids[span], positions[span] = segment, np.arange(size)
            loss_weights[span], sampler_logprobs[span] = sample.loss_weights[1:], sample.sampler_logprobs[1:]
            advantages[span], versions[span] = sample.advantages[1:], sample.versions[1:]
            if experts is not None and sample.experts is not None:
                experts[span] = sample.experts[:-1]
            start += size
    layout = Layout(segment_ids, positions, max_segments)
    return Batch(tokens, layout, targets, loss_weights, sampler_logprobs, advantages, versions, experts)
