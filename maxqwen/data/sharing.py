"""Packs samples so that the tokens with which several of them begin lie in a batch once.

A sample borrows its start from the sample before it, and only the rest of it goes into the row, as a segment. A token
that predicts a scored one is never borrowed, so a loss sees each sample's scored tokens as it does in plain packing.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from maxqwen.data.batch import Batch, Paths, Sample, fill, first_fit, fit_rows

# A row's whole samples may have this many times its tokens. Sharing more would save little: the mixers then dominate.
_MOST_REPEATS = 8
# Enough for the mixers' kernels to run at full speed. A larger round would only end in more padding.
_ROUND_TOKENS = 8192

# Estimated for the 0.8B on Hopper, as shares of a token's time in plain packing. Larger models spend less on mixing.
_COST_IN_ROW = 0.75
_COST_IN_MIXERS = 0.35  # with the copies to and from their layout
_LEAST_GAIN = 0.1


def sharing_pays(plain_tokens: float, row_tokens: float, sample_tokens: float) -> bool:
    """Whether shared rows of `row_tokens`, which spell samples of `sample_tokens`, are faster than plain rows."""
    return _COST_IN_ROW * row_tokens + _COST_IN_MIXERS * sample_tokens < (1 - _LEAST_GAIN) * plain_tokens


class Branch(NamedTuple):
    """A sample whose first `borrowed` tokens are those of the branch before it."""

    sample: Sample
    borrowed: int

    @property
    def length(self) -> int:
        """The sample's inputs. Its last token is only a target."""
        return len(self.sample.tokens) - 1


type Tree = list[Branch]


@dataclass(frozen=True)
class SharedPacking:
    """Batches with one row for each of `shards`, as long as `rows` plain rows of `row_length` together.

    The mixers get whole samples in plain rows, with up to `most_per_row` samples in each.
    """

    shards: int
    rows: int
    row_length: int
    most_per_row: int

    def pack(self, samples: Sequence[Sample]) -> list[Batch]:
        """As few host batches as hold the samples, with these spread evenly, since shards wait for each other."""
        branches = _branches(samples)
        most = _MOST_REPEATS * self.rows * self.row_length
        passes = math.ceil(len(self._split(branches, most)) / self.shards)
        # Long samples that share little leave gaps in that order, which the order of their lengths fills.
        by_length = fit_rows(samples, self.rows * self.row_length, self.rows * self.most_per_row)
        if math.ceil(len(by_length) / self.shards) < passes:
            return self.lay_out([tree for row in by_length for tree in self.trees(row)])

        def is_enough(limit: int) -> bool:
            return len(self._split(branches, limit)) <= passes * self.shards

        # In plain rows: the least limit on a tree's whole samples that takes no more passes.
        rows = bisect_left(range(0, most, self.row_length), True, lo=1, key=is_enough)
        return self.lay_out(self._split(branches, rows * self.row_length))

    def trees(self, samples: Sequence[Sample]) -> list[Tree]:
        """Splits the samples into trees that each fit a row."""
        return self._split(_branches(samples), _MOST_REPEATS * self.rows * self.row_length)

    def size(self, tree: Tree) -> int:
        """How much of a row the tree takes. Trees whose sizes add up to a row's length fit it together."""
        own = sum(branch.length - branch.borrowed for branch in tree)
        return max(own, math.ceil(sum(map(self._weight, tree)) / _MOST_REPEATS))

    def lay_out(self, trees: Sequence[Tree]) -> list[Batch]:
        """Host batches with a tree in each row."""
        return [self._batch(trees[at : at + self.shards]) for at in range(0, len(trees), self.shards)]

    def _split(self, branches: Sequence[Branch], whole_limit: int) -> list[Tree]:
        trees: list[Tree] = []
        own_room = 0
        whole_room = 0
        for branch in branches:
            if not trees or branch.length - branch.borrowed > own_room or self._weight(branch) > whole_room:
                branch = branch._replace(borrowed=0)
                trees.append([])
                own_room = self.rows * self.row_length
                whole_room = whole_limit
            trees[-1].append(branch)
            own_room -= branch.length - branch.borrowed
            whole_room -= self._weight(branch)
        return trees

    def _weight(self, branch: Branch) -> int:
        """A short sample uses up one of the places in a plain row."""
        return max(branch.length, math.ceil(self.row_length / self.most_per_row))

    def _batch(self, trees: Sequence[Tree]) -> Batch:
        length = self.rows * self.row_length
        round_rows = min(self.rows, math.ceil(_ROUND_TOKENS / self.row_length))
        # First fit leaves at most one row half empty. A round that is not used takes no time.
        rounds = math.ceil(2 * _MOST_REPEATS * self.rows / round_rows)
        shape = self.shards, rounds * round_rows, self.row_length
        sources = np.full(shape, length, np.int32)
        segment_ids = np.zeros(shape, np.int32)
        is_own = np.zeros(shape, bool)
        plain = [first_fit([branch.length for branch in tree], self.row_length, self.most_per_row) for tree in trees]
        rests = [[sample[borrowed:] for sample, borrowed in tree] for tree in trees]
        batch = fill(rests, (self.shards, length), min(length, _MOST_REPEATS * self.rows * self.most_per_row) + 1)
        for shard, tree in enumerate(trees):
            paths = _paths(tree)
            for row, numbers in enumerate(plain[shard]):
                start = 0
                for segment, number in enumerate(numbers, 1):
                    path = paths[number]
                    end = start + len(path)
                    sources[shard, row, start:end] = path
                    segment_ids[shard, row, start:end] = segment
                    is_own[shard, row, start + tree[number].borrowed : end] = True
                    batch.layout.positions[shard, path] = np.arange(len(path))
                    start = end
        arrays = (each.reshape(self.shards, rounds, round_rows, -1) for each in (sources, segment_ids, is_own))
        paths_of_rows = Paths(*arrays, max_segments=self.most_per_row + 1)
        return batch._replace(layout=replace(batch.layout, paths=paths_of_rows))


def _branches(samples: Sequence[Sample]) -> list[Branch]:
    """The samples in the order of their tokens, where none begins more like a sample than the one just before it."""
    ordered = sorted(samples, key=lambda sample: sample.tokens.astype(np.int32).tobytes())
    return [Branch(sample, _borrowable(sample, ordered[at - 1]) if at else 0) for at, sample in enumerate(ordered)]


def _borrowable(sample: Sample, other: Sample) -> int:
    """How many of the sample's first inputs have the hidden states of the other's, and predict nothing it needs."""
    count = min(len(sample.tokens) - 2, len(other.tokens) - 1)
    stops = (sample.tokens[:count] != other.tokens[:count]) | (sample.scored | (sample.loss_weights > 0))[1 : count + 1]
    if sample.experts is not None and other.experts is not None:
        # A prefix that the sampler read twice may have been routed differently.
        stops |= (sample.experts[:count] != other.experts[:count]).any((1, 2))
    return int(np.argmax(np.append(stops, True)))


def _paths(tree: Tree) -> list[np.ndarray]:
    """For each sample, where its inputs lie in the tree's row."""
    paths = [np.zeros(0, np.int64)]
    start = 0
    for branch in tree:
        end = start + branch.length - branch.borrowed
        paths.append(np.concatenate([paths[-1][: branch.borrowed], np.arange(start, end)]))
        start = end
    return paths[1:]
