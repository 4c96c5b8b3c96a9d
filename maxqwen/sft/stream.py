"""Packed rows from a corpus. Grain shuffles it, and tokenizes a window of it ahead of the trainer."""

import functools
import hashlib
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from maxqwen.config.schema import SFTConfig
from maxqwen.data.batch import FEW_PER_ROW, Batch, Sample, fit_rows, lay_out
from maxqwen.data.corpus import Corpus
from maxqwen.data.order import PromptOrder
from maxqwen.sft.samples import Encoder, nothing_fits

_log = logging.getLogger(__name__)

# A window's last row is half empty on average, so one of about this many rows wastes 1%.
_WINDOW_ROWS = 64
_BYTES_PER_TOKEN = 4
# Attention needs a bound on the samples in a row, which is reached only if they are shorter than this.
_SHORT_SAMPLE = 32
_FORMAT = 2

type Row = list[Sample]


class Window(NamedTuple):
    """Conversations that are packed together."""

    rows: list[Row]
    too_long: list[str]  # their origins


class Position(NamedTuple):
    """All the state of a stream."""

    windows: int  # in an epoch
    window: int = 0  # over all epochs
    used: int = 0  # of that window's rows
    long_rows: int = 0  # met in the first epoch
    format: int = 1  # of the digest that goes with it. A run of format 1 saved none.


class Step(NamedTuple):
    """One step's batches."""

    batches: list[Batch]
    position: Position  # after it
    metrics: dict[str, float]


class Stream:
    """A corpus as packed rows. `format_1` reads it as the digest in a run folder of that format covers it."""

    def __init__(
        self,
        corpus: Corpus,
        encoder: Encoder,
        config: SFTConfig,
        seed: int,
        rows_per_pass: int,
        format_1: Callable[[], Corpus] | None = None,
    ) -> None:
        self._format_1 = format_1
        self.corpus = corpus
        self._encoder = encoder
        self.rows_per_pass = rows_per_pass  # A trainer sets it once it knows what fits its devices.
        self._sft = config
        self._seed = seed
        self._order = PromptOrder(len(corpus), seed)
        self._most_per_row = most_per_row(config.sequence_length)
        self._window_digest = functools.cache(lambda *window: corpus.digest(self._shuffled(*window)))
        window_bytes = _WINDOW_ROWS * _BYTES_PER_TOKEN * config.sequence_length
        # A window also has at least that many conversations, however long they are.
        self.start = Position(max(1, min(int(corpus.sizes().sum()) // window_bytes, len(corpus) // _WINDOW_ROWS)))

    def steps(self, start: Position) -> Generator[Step]:
        """The steps without end. They are the same from any position that an earlier stream has reached."""
        rows: list[Row] = []
        with closing(self._rows(start)) as stream:
            for row, position, epochs in stream:
                rows.append(row)
                if len(rows) == self._sft.rows_per_step:
                    tokens = sum(len(sample.tokens) - 1 for row in rows for sample in row)
                    metrics = {
                        "trainer/tokens": tokens,
                        "trainer/row_fill": tokens / (len(rows) * self._sft.sequence_length),
                        "data/epochs": epochs,
                        "data/long_rows": position.long_rows,
                    }
                    yield Step(self.batches(rows), position, metrics)
                    rows = []

    def once(self) -> Iterator[Window]:
        """The whole corpus, unshuffled."""
        count = self.start.windows
        return _ahead(lambda number: self._pack(self._span(count, number)), 0, count)

    def batches(self, rows: Sequence[Row]) -> list[Batch]:
        """The rows in batches, one for each pass."""
        return lay_out(rows, self.rows_per_pass, self._sft.sequence_length, self._most_per_row)

    def digest(self, position: Position) -> str:
        """A digest of the conversations met so far. The others may be mended without changing the run's past."""
        met = range(min(position.window + 1, position.windows))
        if position.format == 1 and self._format_1:
            stored = self._format_1()
            digests = [stored.digest(self._shuffled(position.windows, number)) for number in met]
        else:
            digests = [self._window_digest(position.windows, number) for number in met]
        return hashlib.sha256(b"".join(digests)).hexdigest()

    def _rows(self, start: Position) -> Generator[tuple[Row, Position, float]]:
        count, first, used, long_rows, _ = start
        last_filled = first
        with closing(_ahead(functools.partial(self._training_window, count), first, 2**62)) as windows:
            for number, (rows, too_long) in enumerate(windows, first):
                if too_long and number < count and not used:
                    long_rows += len(too_long)
                    _log.warning(
                        "%s is over sft.sequence_length=%d; sft.long_rows=%s has applied to %d of the first %d",
                        *(too_long[0], self._sft.sequence_length, self._sft.long_rows),
                        *(long_rows, self._span(count, number).stop),
                    )
                if rows:
                    last_filled = number
                elif number - last_filled >= 2 * count:
                    raise nothing_fits(self.corpus, self._sft.sequence_length)
                for done, row in enumerate(rows[used:], used + 1):
                    yield row, Position(count, number, done, long_rows, _FORMAT), (number + done / len(rows)) / count
                used = 0

    def _span(self, windows: int, number: int) -> range:
        """No window crosses the end of an epoch, so none holds a conversation twice."""
        return range(number * len(self.corpus) // windows, (number + 1) * len(self.corpus) // windows)

    def _shuffled(self, windows: int, number: int) -> list[int]:
        span = self._span(windows, number)
        return self._order.take(span.start, len(span))

    def _training_window(self, windows: int, number: int) -> Window:
        rows, too_long = self._pack(self._shuffled(windows, number))
        # Packing sorted them by length.
        order = np.random.default_rng([self._seed, number]).permutation(len(rows))
        return Window([rows[at] for at in order], too_long)

    def _pack(self, indices: Sequence[int]) -> Window:
        samples = []
        too_long = []
        for conversation in map(self.corpus.__getitem__, indices):
            encoded = self._encoder(conversation)
            samples += encoded.samples
            too_long += [conversation.origin] * encoded.too_long
        return Window(fit_rows(samples, self._sft.sequence_length, self._most_per_row), too_long)


def most_per_row(row_length: int) -> int:
    """The bound on the samples in a row, which attention needs."""
    return max(FEW_PER_ROW, row_length // _SHORT_SAMPLE)


def _ahead(make: Callable[[int], Window], start: int, stop: int) -> Generator[Window]:
    import grain

    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    with closing(iter(grain.MapDataset.range(start, stop).map(make).to_iter_dataset(options))) as windows:
        yield from windows
