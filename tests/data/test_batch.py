import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxqwen.data.batch import Sample, pack, segment_positions


def numbered(number, length):
    tokens = 1000 * number + np.arange(length)
    return Sample(tokens, tokens + 0.25, {"any name": tokens + 0.5, "another": tokens + 1})


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(2, 65), min_size=1, max_size=60), st.integers(1, 4))
def test_every_token_is_packed_once_beside_its_own_target(lengths, rows):
    samples = [numbered(number, length) for number, length in enumerate(lengths)]
    seen = []
    for batch in pack(samples, rows, 64):
        ids, live = batch.layout.segment_ids, batch.layout.live
        assert batch.tokens.shape == (rows, 64) and live.any()
        assert ids.max() < batch.layout.max_segments
        for array, offset in zip((*batch[2:4], *batch.signals.values()), (0, 0.25, 0.5, 1), strict=True):
            np.testing.assert_array_equal(array, live * (batch.tokens + 1 + offset))
        np.testing.assert_array_equal(batch.layout.positions, batch.tokens % 1000)
        same_sample = np.diff(batch.tokens // 1000) == 0
        np.testing.assert_array_equal((np.diff(ids) == 0)[live[:, 1:]], same_sample[live[:, 1:]])
        seen += batch.tokens[live].tolist()
    assert sorted(seen) == [token for sample in samples for token in sample.tokens[:-1]]


def test_rows_are_filled_well():
    lengths = np.random.default_rng(0).integers(100, 700, size=256)
    batches = pack([numbered(0, length) for length in lengths], 1, 2048)
    assert np.mean([batch.layout.live.mean() for batch in batches]) > 0.95


def test_a_sample_is_never_cut():
    with pytest.raises(ValueError, match="66 tokens"):
        pack([numbered(0, 66)], 1, 64)


def test_positions_restart_in_each_segment():
    assert segment_positions(np.array([[0, 0, 3, 3, 3, 1, 0]])).tolist() == [[0, 1, 0, 1, 2, 0, 0]]
