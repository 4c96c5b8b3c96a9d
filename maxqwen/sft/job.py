"""Builds a run's parts from its config. Whatever can be refused is refused before any weights are fetched."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from absl import logging
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Lowered

from maxqwen.chat import load_renderer
from maxqwen.config.schema import Config
from maxqwen.config.sources import resolved
from maxqwen.data.batch import Batch, Sample
from maxqwen.distributed.compilation import compiling
from maxqwen.distributed.mesh import (
    TRAINER_RULES,
    batch_shards,
    build_mesh,
    check_divides,
    check_row_divides,
    describe,
    lower,
    put,
    row_sharding,
    shaped_rows,
)
from maxqwen.model import configured_model, placed_for_training
from maxqwen.ops.backends import chosen_backends, describe_backends, describe_quantization
from maxqwen.sft.footprint import check_fits
from maxqwen.sft.loss import cross_entropy
from maxqwen.sft.samples import nothing_fits
from maxqwen.sft.sets import SkippingEncoder, open_sets
from maxqwen.sft.stream import Stream, rows_per_pass
from maxqwen.train import memory
from maxqwen.train.identity import describe_run
from maxqwen.train.learner import Learner
from maxqwen.train.starting_point import starting_point


class Job:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.origin = starting_point(config)
        self.mesh = build_mesh(config.mesh, jax.devices())
        self.model = configured_model(config, self.origin.architecture, jax.devices()[0].platform)
        check_divides(self.model.architecture, self.mesh, TRAINER_RULES)
        check_row_divides(self.model.architecture, self.mesh, config.sft.sequence_length, "sft.sequence_length")
        check_fits(self.model, config, self.mesh)
        self.shapes = placed_for_training(self.model, self.mesh)
        self._rows_per_pass = rows_per_pass(config, batch_shards(self.mesh))
        self._describe()
        self.tokenizer = load_renderer(self.origin.tokenizer)
        self.encoder = SkippingEncoder(config, self.tokenizer, self.origin.architecture.vocab_size)
        self.train_set, self.eval_sets = open_sets(config, self.encoder, self._rows_per_pass)
        loss = partial(cross_entropy, mtp_weight=config.sft.mtp_weight)
        self.learner = Learner(self.shapes, self.mesh, loss, config.optimizer, config.steps)
        self._score = jax.jit(cross_entropy, out_shardings=NamedSharding(self.mesh, P()))

    def _describe(self) -> None:
        config, dtype = self.config, self.model.execution.dtype
        weights = "random weights" if config.model.init == "random" else "parameters"
        count = f"{memory.parameter_count(self.model):,}"
        logging.info("Model: %s, %s %s, %s, on %s", config.model.path, count, weights, dtype, describe(self.mesh))
        backends = chosen_backends(self.model.architecture, dtype, config.model.kernels)
        logging.info("%s", describe_backends(backends))
        if config.model.quantization:
            logging.info("%s", describe_quantization(config.model.quantization, backends))
        if config.sft.mtp_weight and config.lora.rank:
            logging.info("The MTP layer gets no adapters: it stays as it is, and its loss trains the others'")
        rows, length = config.sft.rows_per_step, config.sft.sequence_length
        logging.info("A step takes %d row(s) of %d tokens, %d in a pass", rows, length, self._rows_per_pass)
        if empty := -rows % self._rows_per_pass:
            logging.warning("%d empty row(s) pad each step. sft.rows_per_step=%d would use them", empty, rows + empty)

    def resolved_config(self) -> Config:
        origin, evals = self.origin, {each.corpus.spec: each.corpus.commit for each in self.eval_sets.values()}
        return resolved(self.config, origin.source.commit, origin.tokenizer.commit, self.train_set.corpus.commit, evals)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must not change when a run resumes."""
        data = {"data.train": f"{len(self.train_set.corpus)} conversations", "data.prompt": self.config.data.prompt}
        return describe_run("SFT", self.config, self.origin, self.shapes) | data

    def lower(self) -> Iterator[tuple[str, Lowered]]:
        """The programs, from shapes alone."""
        two = np.zeros(2, np.int32)
        batch = shaped_rows(self.train_set.batches([[Sample(two, two, two, two, two)]])[0], self.mesh)
        yield from self.learner.lower(batch)
        if self.eval_sets:
            yield "validation", lower(self._score, self.mesh, self.shapes, batch)

    def start(self, restore: Callable[[dict[str, Any]], dict[str, Any]] | None = None) -> None:
        logging.info("Compiling, and loading the weights")
        with compiling(self.lower()):
            if restore:
                first = self.origin.weights(self.shapes) if self.config.lora.rank else None
                self.learner.restore(restore(self.learner.state_shapes()), first)
            else:
                self.learner.start(self.origin.weights(self.shapes))

    def update(self, batches: list[Batch]) -> dict[str, float]:
        gradient = self.learner.accumulate(put(batch, row_sharding(self.mesh)) for batch in batches)
        sums = gradient.sums
        metrics = self.learner.update(gradient, float(sums["trained"]))
        metrics["trainer/trained_tokens"] = int(sums["trained"])
        if count := int(sums.get("mtp_trained", 0)):
            metrics |= {"mtp/loss": float(sums["mtp_loss"] / count), "mtp/trained_tokens": count}
        return metrics | ({"moe/peak_load": sums["load"].max() / sums["load"].mean()} if "load" in sums else {})

    def validate(self, stream: Stream, before_batch: Callable[[], None] = lambda: None) -> dict[str, float]:
        """The mean loss over the set's trained tokens."""
        model, parts, long_rows = self.learner.model, [], 0
        with jax.set_mesh(self.mesh):
            for window in stream.once():
                long_rows += len(window.too_long)
                for batch in stream.batches(window.rows):
                    before_batch()
                    loss, (sums, _) = self._score(model, put(batch, row_sharding(self.mesh)))
                    parts.append((loss, sums["trained"]))
        if not parts:
            raise nothing_fits(stream.corpus, self.config.sft.sequence_length)
        total, tokens = np.sum(jax.device_get(parts), axis=0, dtype=np.float64)
        return {"loss": total / tokens, "long_rows": long_rows}
