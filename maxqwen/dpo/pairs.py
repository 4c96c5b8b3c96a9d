"""Opens a run's sets of pairs, and turns them into samples, a step's worth at a time."""

import hashlib
import itertools
import logging
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from maxqwen.chat import Renderer
from maxqwen.config.schema import DataConfig, DPOConfig, SFTConfig
from maxqwen.data.batch import Sample
from maxqwen.data.conversations import Conversation
from maxqwen.data.corpus import Corpus
from maxqwen.data.order import PromptOrder
from maxqwen.data.pairs import PairColumns, common_length, is_plain, sides
from maxqwen.data.row_images import NO_IMAGES, ImageReader
from maxqwen.errors import UserError
from maxqwen.sft.samples import Encoder, likeliest_refused
from maxqwen.sft.sets import open_corpora

_log = logging.getLogger(__name__)

type Pair = list[Sample]  # the prompt with the chosen reply, and with the rejected one


class PairEncoder:
    """Renders and tokenizes pairs. Each reply gets the tokens and the loss weights that SFT would give it."""

    def __init__(
        self,
        dpo: DPOConfig,
        thinking: bool | None,
        renderer: Renderer,
        vocab_size: int,
        images: ImageReader = NO_IMAGES,
    ) -> None:
        self.images = images  # which its sets are read with
        self._dpo = dpo
        self._renderer = renderer
        self._vocab_size = vocab_size
        any_length = SFTConfig(sequence_length=sys.maxsize)
        modes = [None, True] if thinking is None else [thinking]
        self._encoders = [Encoder(any_length, mode, renderer, vocab_size, images) for mode in modes]

    def __call__(self, row: Conversation) -> Pair:
        """The row's two samples, or none if it is left out."""
        if not row.messages:
            return []
        pair = self._continuations(row) if is_plain(row) else self._replies(row)
        longest = max(len(sample.tokens) for sample in pair) - 1  # The last token is only a target.
        if longest <= self._dpo.sequence_length:
            return pair
        if self._dpo.long_rows == "error":
            raise UserError(
                f"{row.origin}: the prompt and a reply take {longest:,} tokens, over "
                f"dpo.sequence_length={self._dpo.sequence_length}. Raise that, or set dpo.long_rows=skip"
            )
        return []

    def check(self, corpus: Corpus) -> None:
        """Tries the rows that are likeliest to be refused, and refuses a set of which no pair fits."""
        for index in likeliest_refused(corpus):
            self(corpus[index])
        if not any(self(corpus[index]) for index in range(len(corpus))):
            length = self._dpo.sequence_length
            raise UserError(f"{corpus.spec}: every pair is too long for dpo.sequence_length={length}; raise that")

    def _replies(self, row: Conversation) -> Pair:
        # If only one reply has reasoning, the prompts differ until thinking is on for both.
        for encoder in self._encoders:
            pair = [sample for side in sides(row) for sample in encoder(side).samples]
            if len(pair) > 2:
                raise UserError(
                    f"{row.origin}: a reply has several turns, and the chat template rewrites the earlier ones. "
                    "End each reply before the user's next message"
                )
            prompts = [sample.tokens[: sample.scored.argmax()] for sample in pair]
            if np.array_equal(prompts[0], prompts[1]):
                break
        return pair

    def _continuations(self, row: Conversation) -> Pair:
        """As in TRL, a text is tokenized whole, and the prompt ends where its own tokens first differ from those."""
        renderer = self._renderer
        start, *endings = (message["content"] for message in row.messages)
        prompt, *texts = (renderer.encode(renderer.quoter.text(start + ending)) for ending in ("", *endings))
        given = max(1, common_length([prompt, *texts]))
        texts = [[*tokens, renderer.stop_ids[0]] for tokens in texts]
        if misfit := renderer.misfit(max(map(max, texts)), self._vocab_size):
            raise UserError(f"{row.origin}: {misfit}")
        return [Sample(np.array(tokens, np.int32), np.arange(len(tokens)) >= given) for tokens in texts]


def open_sets(
    data: DataConfig, dpo: DPOConfig, encoder: PairEncoder, eval_limit: int | None, given: Mapping[str, Any]
) -> tuple[Corpus, dict[str, Corpus]]:
    """Opens the training set, and the evaluation sets by their names. `given` holds the sets that are in memory."""
    columns = partial(PairColumns, plain_text=dpo.plain_text)
    return open_corpora(data, columns, encoder.check, "pairs", eval_limit, given, encoder.images)


class PairStream:
    """A corpus's pairs without end, shuffled anew for each epoch. It goes on from an earlier stream's `progress`."""

    def __init__(self, corpus: Corpus, encoder: PairEncoder, seed: int, progress: Mapping[str, Any] | None) -> None:
        self._corpus = corpus
        self._encoder = encoder
        self._order = PromptOrder(len(corpus), seed)
        self._drawn = progress["drawn"] if progress else 0
        self._long_rows = progress["long_rows"] if progress else 0
        # Of the rows met so far. The others may be mended without changing the run's past.
        self._digest = hashlib.sha256()
        for index in self._order.take(0, min(self._drawn, len(corpus))):
            self._digest.update(corpus.digest([index]))

    @property
    def progress(self) -> dict[str, Any]:
        """All the state of the stream, as JSON."""
        return {"drawn": self._drawn, "long_rows": self._long_rows, "digest": self._digest.hexdigest()}

    @property
    def metrics(self) -> dict[str, float]:
        """How far the stream has come."""
        return {"data/epochs": self._drawn / len(self._corpus), "data/long_rows": self._long_rows}

    def take(self, count: int) -> list[Pair]:
        """The next pairs."""
        return list(itertools.islice(filter(None, self._draw()), count))

    def _draw(self) -> Iterator[Pair]:
        while True:
            [index] = self._order.take(self._drawn, 1)
            row = self._corpus[index]
            pair = self._encoder(row)
            if self._drawn < len(self._corpus):
                self._digest.update(self._corpus.digest([index]))
                if row.messages and not pair:
                    if not self._long_rows:
                        _log.warning("%s is over dpo.sequence_length. data/long_rows counts such pairs", row.origin)
                    self._long_rows += 1
            self._drawn += 1
            yield pair
