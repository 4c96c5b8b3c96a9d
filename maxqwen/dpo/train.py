"""Direct preference optimisation. `DPOTrainer._train` is one step: score pairs with the reference, and update."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import optax

from maxqwen.chat import load_renderer
from maxqwen.config.reader import Overrides
from maxqwen.config.redaction import printable
from maxqwen.config.schema import Config
from maxqwen.data.batch import Batch
from maxqwen.data.corpus import Corpus
from maxqwen.data.given import NONE_GIVEN
from maxqwen.data.pairs import SIDES
from maxqwen.distributed.mesh import batch_shards, fetch, put, row_sharding
from maxqwen.dpo.loss import pair_means, pair_sums
from maxqwen.dpo.pairs import PairEncoder, PairStream, open_sets
from maxqwen.dpo.workload import DPOWorkload
from maxqwen.errors import UserError
from maxqwen.sft.train import marked
from maxqwen.train.identity import different_run
from maxqwen.train.loss import loss_metrics
from maxqwen.train.prefetch import one_ahead
from maxqwen.train.report import Report
from maxqwen.train.settings import Source
from maxqwen.train.timer import PhaseTimer
from maxqwen.train.trainer import Callback, DataFacts, Trainer
from maxqwen.train.wiring import run_images, run_origin, workload_fields


class DPOTrainer(Trainer):
    """Trains a model to prefer chosen replies to rejected ones. Use it in a `with` block, or call `close` after it.

    Its arguments are those of `RLTrainer`, and the rows of `train` and `eval` are pairs.
    """

    _command = "dpo"
    _shared_faults = (UserError,)  # Every host reads every pair.
    _workload: DPOWorkload

    def __init__(
        self,
        config: Source = None,
        overrides: Overrides | None = None,
        *,
        train: Any = None,
        eval: Any = None,
        optimizer: optax.GradientTransformation | None = None,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        super().__init__(
            config, overrides, train=train, eval=eval, optimizer=optimizer, callbacks=callbacks, more_settings={}
        )

    def _train(self, step: int) -> tuple[Report, Any]:
        timer = PhaseTimer()
        with timer("step"):
            with timer("wait"):
                batches, progress, data_metrics = next(self._steps)
            gradient = self._learner.accumulate(self._with_reference(batches))
            sums = gradient.sums
            metrics = loss_metrics(sums) | self._learner.update(gradient, float(sums["pairs"]))
        metrics |= {f"dpo/{name}": mean for name, mean in pair_means(sums).items() if name != "loss"}
        metrics |= data_metrics | timer.pop()
        metrics["trainer/tokens"] = sum(int(batch.layout.live.sum()) for batch in batches)
        metrics["trainer/trained_tokens"] = int(sums["trained"])
        metrics["trainer/tokens_per_second"] = metrics["trainer/tokens"] / metrics["time/step"]
        return Report(metrics, {}), progress

    def _draw_steps(self, stream: PairStream) -> Iterator[tuple[list[Batch], dict[str, Any], dict[str, float]]]:
        """Each step's batches, with the stream's progress and metrics after them."""
        while True:
            pairs = stream.take(self._config.dpo.pairs_per_step)
            yield self._workload.batches(pairs, self._shards), stream.progress, stream.metrics

    def _with_reference(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        """The batches on the mesh, with the reference's log-probs."""
        assert self._reference is not None
        for batch in batches:
            batch = put(batch, row_sharding(self._scorer.mesh))
            yield batch.with_signals(reference_logprobs=self._scorer(self._reference, batch))

    def _evaluate(self, *, is_final: bool = False) -> Report:
        metrics: dict[str, float] = {}
        timer = PhaseTimer()
        for name, corpus in self._eval_sets.items():
            with timer("eval"):
                metrics |= {f"eval/{name}/{key}": value for key, value in self._validate(corpus).items()}
        return Report(metrics | timer.pop(), {})

    def _validate(self, corpus: Corpus) -> dict[str, float]:
        model = self._learner.model
        sums: Counter[str] = Counter()
        long_rows = 0
        rows = (row for row in map(corpus.__getitem__, range(len(corpus))) if row.messages)
        for part in itertools.batched(rows, self._config.dpo.pairs_per_step):
            self._check_interrupted()
            pairs = list(filter(None, map(self._encoder, part)))
            long_rows += len(part) - len(pairs)
            for batch in self._with_reference(self._workload.batches(pairs, self._shards)):
                batch_sums = fetch(self._pair_sums(self._scorer(model, batch), batch))
                sums.update({name: float(value) for name, value in batch_sums.items()})
        return pair_means(sums) | {"long_rows": long_rows}

    def _make_workload(self) -> DPOWorkload:
        return new_workload(self._config)

    def _open_data(self, given: Mapping[str, Any]) -> DataFacts:
        config = self._config
        images = run_images(config, self._origin, self._renderer)
        self._encoder = PairEncoder(
            config.dpo, config.data.thinking, self._renderer, self._origin.architecture.vocab_size, images
        )
        self._train_set, self._eval_sets = open_sets(config.data, config.dpo, self._encoder, config.eval.limit, given)
        self._workload = replace(self._workload, vision=images.needed_shape)
        commits = {each.spec: each.commit for each in self._eval_sets.values()}
        identity = {"data.train": f"{len(self._train_set)} pairs", "data.prompt": config.data.prompt}
        return DataFacts(self._train_set.commit, commits, identity)

    def _begin(self, progress: Any) -> None:
        config = self._config
        self._shards = batch_shards(self._placement.trainer)
        self._pair_sums = jax.jit(partial(pair_sums, config.dpo))
        stream = PairStream(self._train_set, self._encoder, config.seed, progress)
        if progress and stream.progress != progress:
            raise different_run(self._recorder.folder, ["pairs that it has read from data.train have changed"])
        self._steps = self._draw_steps(stream)
        if self._workload.vision:
            self._steps = self._stack.enter_context(closing(one_ahead(self._steps)))


def new_workload(config: Config) -> DPOWorkload:
    """The workload, as far as the settings tell it. It refuses SFT's, which may come through `base_config`."""
    if config.model.quantization or config.sft.mtp_weight:
        raise UserError("model.quantization and sft.mtp_weight are for SFT; for DPO, set them to null and 0")
    return DPOWorkload(**workload_fields(config), dpo=config.dpo)


def preview(config: Config) -> tuple[str, DPOWorkload]:
    """For a dry run: checks the sets as a run does, and returns the first pair as trained, and the workload."""
    origin = run_origin(config)
    renderer = load_renderer(origin.tokenizer)
    images = run_images(config, origin, renderer)
    encoder = PairEncoder(config.dpo, config.data.thinking, renderer, origin.architecture.vocab_size, images)
    corpus, _ = open_sets(config.data, config.dpo, encoder, config.eval.limit, NONE_GIVEN)
    index = next(index for index in range(len(corpus)) if encoder(corpus[index]))
    lines = [f"# Pair {index + 1} of {len(corpus):,} ({corpus[index].origin}); the loss covers ⟦this⟧"]
    for side, sample in zip(SIDES, encoder(corpus[index]), strict=True):
        lines.append(f"## {side.capitalize()}: {len(sample.tokens)} tokens, {sample.loss_weights.sum()} trained")
        lines.append(printable(marked(sample, renderer)))
    return "\n".join(lines), replace(new_workload(config), vision=images.needed_shape)
