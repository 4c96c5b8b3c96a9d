"""Supervised fine-tuning. `SFTTrainer._train` is one step: take packed rows, and update.

`python -m maxqwen.sft.train CONFIG [key=value ...]` is the same as `maxqwen sft`.
"""

import itertools
import logging
import runpy
import sys
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import optax

from maxqwen.chat import Renderer, load_renderer
from maxqwen.config.architecture import read_balance_weight
from maxqwen.config.reader import Overrides
from maxqwen.config.redaction import printable
from maxqwen.config.schema import Config
from maxqwen.data.batch import Batch, Sample
from maxqwen.distributed.mesh import batch_shards, fetch, put, row_sharding
from maxqwen.errors import UserError
from maxqwen.sft.balance import with_step_totals
from maxqwen.sft.loss import cross_entropy
from maxqwen.sft.samples import nothing_fits
from maxqwen.sft.sets import SkippingEncoder, open_sets
from maxqwen.sft.stream import Position, Stream
from maxqwen.sft.workload import SFTWorkload
from maxqwen.train.identity import BALANCE, different_run, given_parts, newest_record
from maxqwen.train.loss import TokenLoss, loss_metrics
from maxqwen.train.prefetch import one_ahead
from maxqwen.train.report import Report
from maxqwen.train.run_folder import run_path
from maxqwen.train.settings import Source
from maxqwen.train.timer import PhaseTimer
from maxqwen.train.trainer import Callback, DataFacts, Trainer
from maxqwen.train.wiring import run_images, run_origin, workload_fields
from maxqwen.weights.origin import Origin

_log = logging.getLogger(__name__)


class SFTTrainer(Trainer):
    """Fine-tunes a model on conversations. Use it in a `with` block, or call `close` when you are done.

    Its arguments are those of `RLTrainer`, and the rows of `train` and `eval` are conversations. A `loss` replaces the
    cross-entropy in training, while an evaluation always reports the cross-entropy.
    """

    _command = "sft"
    _shared_faults = (UserError,)  # Every host reads every conversation.
    _workload: SFTWorkload

    def __init__(
        self,
        config: Source = None,
        overrides: Overrides | None = None,
        *,
        train: Any = None,
        eval: Any = None,
        loss: TokenLoss | None = None,
        optimizer: optax.GradientTransformation | None = None,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        self._loss = loss or cross_entropy
        self._given_parts = given_parts(loss=loss)
        super().__init__(
            config, overrides, train=train, eval=eval, optimizer=optimizer, callbacks=callbacks, more_settings={}
        )

    def _train(self, step: int) -> tuple[Report, Any]:
        timer = PhaseTimer()
        with timer("step"):
            try:
                with timer("wait"):
                    batches, position, metrics = next(self._steps)
            except UserError as error:
                if step > 1:
                    error.add_note("A resume allows a row mended in place, or a new sft.long_rows.")
                raise
            batches = self._with_step_totals(batches)
            gradient = self._learner.accumulate(put(batch, row_sharding(self._learner.mesh)) for batch in batches)
            sums = gradient.sums
            metrics |= loss_metrics(sums) | self._learner.update(gradient, float(sums["trained"]))
        metrics |= timer.pop()
        metrics["trainer/trained_tokens"] = int(sums["trained"])
        metrics["trainer/tokens_per_second"] = metrics["trainer/tokens"] / metrics["time/step"]
        if count := int(sums.get("mtp_trained", 0)):
            metrics |= {"mtp/loss": float(sums["mtp_loss"] / count), "mtp/trained_tokens": count}
        if "balance" in sums:
            metrics["moe/balance_loss"] = float(sums["balance"])
        return Report(metrics, {}), {"position": position._asdict(), "digest": self._train_set.digest(position)}

    def _with_step_totals(self, batches: list[Batch]) -> list[Batch]:
        moe = self._origin.architecture.moe
        if not (moe and self._workload.balance_weight):
            return batches
        if len(batches) == 1:  # A pass counts its own load, so this step needs no forward pass for that.
            return with_step_totals(batches, np.zeros((1, moe.experts)))
        model = self._learner.model
        loads = [self._scorer.expert_load(model, put(batch, row_sharding(self._scorer.mesh))) for batch in batches]
        return with_step_totals(batches, fetch(loads))

    def _evaluate(self, *, is_final: bool = False) -> Report:
        metrics: dict[str, float] = {}
        timer = PhaseTimer()
        for name, stream in self._eval_sets.items():
            with timer("eval"):
                loss, long_rows = self._validate(stream)
            if long_rows:
                _log.info("%d conversations of %s are too long", long_rows, name)
            metrics |= {f"eval/{name}/loss": loss, f"eval/{name}/long_rows": long_rows}
        return Report(metrics | timer.pop(), {})

    def _validate(self, stream: Stream) -> tuple[float, int]:
        """The mean cross-entropy of the set's trained tokens, and how many of its conversations are too long."""
        model = self._learner.model
        total = 0.0
        tokens = 0
        long_rows = 0
        for window in stream.once():
            long_rows += len(window.too_long)
            logprobs = []
            for batch in stream.batches(window.rows):
                self._check_interrupted()
                logprobs.append(self._scorer(model, put(batch, row_sharding(self._scorer.mesh))))
                tokens += int(batch.scored.sum())
            total -= float(np.sum(fetch(logprobs), dtype=np.float64))
        if not tokens:
            raise nothing_fits(stream.corpus, self._config.sft.sequence_length)
        return total / tokens, long_rows

    def _make_workload(self) -> SFTWorkload:
        saved = newest_record(run_path(self._config.output_dir))
        return replace(_workload(self._config, self._origin, saved), loss=self._loss)

    def _open_data(self, given: Mapping[str, Any]) -> DataFacts:
        config = self._config
        if config.sft.mtp_weight and config.lora.rank:
            _log.info("The MTP layer gets no adapters: it stays as it is, and its loss trains the others'")
        if weight := self._workload.balance_weight:
            _log.info("The experts' balance loss has a weight of %g", weight)
        encoder = _encoder(config, self._origin, self._renderer)
        self._train_set, self._eval_sets = open_sets(
            config.data, config.sft, encoder, 1, seed=config.seed, eval_limit=config.eval.limit, given=given
        )
        workload = replace(self._workload, vision=encoder.images.needed_shape)
        self._workload = workload.with_sets(self._train_set, validates=bool(self._eval_sets))
        corpus = self._train_set.corpus
        identity: dict[str, Any] = {"data.train": f"{len(corpus)} conversations", "data.prompt": config.data.prompt}
        identity[BALANCE] = self._workload.balance_weight
        commits = {each.corpus.spec: each.corpus.commit for each in self._eval_sets.values()}
        return DataFacts(corpus.commit, commits, identity | self._given_parts)

    def _begin(self, progress: Any) -> None:
        config = self._config
        rows = config.sft.rows_per_step
        rows_per_pass = self._workload.rows_per_pass(batch_shards(self._placement.trainer))
        _log.info("A step takes %d row(s) of %d tokens, %d in a pass", rows, config.sft.sequence_length, rows_per_pass)
        if empty := -rows % rows_per_pass:
            _log.warning("%d empty row(s) pad each step. sft.rows_per_step=%d would use them", empty, rows + empty)
        if sharing := self._workload.sharing(batch_shards(self._placement.trainer)):
            _log.info("A row holds the history that a conversation's sequences share once")
        for stream in (self._train_set, *self._eval_sets.values()):
            stream.rows_per_pass = rows_per_pass
            stream.sharing = sharing
            stream.images = self._workload.image_packing(batch_shards(self._placement.trainer))
        self._train_set.in_trees = self._workload.in_trees
        position = Position(**progress["position"]) if progress else self._train_set.start
        if progress and self._train_set.digest(position) != progress["digest"]:
            raise different_run(self._recorder.folder, ["conversations that it has read from data.train have changed"])
        self._steps = self._stack.enter_context(closing(self._train_set.steps(position)))
        if self._workload.vision:
            self._steps = self._stack.enter_context(closing(one_ahead(self._steps)))


def new_workload(config: Config) -> SFTWorkload:
    """For a plan: the workload of a new run, as far as the settings and the model's `config.json` tell it."""
    return _workload(config, run_origin(config), {})


def _workload(config: Config, origin: Origin, saved: Mapping[str, Any]) -> SFTWorkload:
    """`saved` is the record of the checkpoint that the run resumes from. It is empty for a new run."""
    weight = config.sft.balance_weight
    if not origin.architecture.moe:
        if weight:
            raise UserError("sft.balance_weight is for a mixture of experts, and this model has no experts")
        weight = 0.0
    elif weight is None:
        weight = saved["identity"].get(BALANCE, 0.0) if saved else read_balance_weight(origin.config_file)
    # Another kind of run has no position. It is refused when its identity is compared.
    position = saved["progress"].get("position") if saved else None
    in_trees = Position(**position).in_trees if position else None
    return SFTWorkload(**workload_fields(config), sft=config.sft, balance_weight=weight, saved_in_trees=in_trees)


def _encoder(config: Config, origin: Origin, renderer: Renderer) -> SkippingEncoder:
    images = run_images(config, origin, renderer)
    return SkippingEncoder(config.sft, config.data.thinking, renderer, origin.architecture.vocab_size, images)


def preview(config: Config) -> tuple[str, SFTWorkload]:
    """For a dry run: checks the sets as a run does, and returns the first conversation as trained, and the workload."""
    origin = run_origin(config)
    saved = {}
    with suppress(OSError, UserError):  # A dry run may not reach the folder.
        saved = newest_record(run_path(config.output_dir))
    workload = _workload(config, origin, saved)
    renderer = load_renderer(origin.tokenizer)
    encoder = _encoder(config, origin, renderer)
    train_set, eval_sets = open_sets(config.data, config.sft, encoder, 1, eval_limit=config.eval.limit)
    workload = replace(workload, vision=encoder.images.needed_shape)
    corpus = train_set.corpus
    for index in range(len(corpus)):
        if samples := encoder(corpus[index]).samples:
            lines = [f"# Conversation {index + 1} of {len(corpus):,} ({corpus[index].origin}); the loss covers ⟦this⟧"]
            for sample in samples:
                lines.append(f"## {len(sample.tokens)} tokens, {sample.loss_weights.sum()} trained")
                lines.append(printable(marked(sample, renderer)))
            workload = workload.with_sets(train_set, validates=bool(eval_sets))
            return "\n".join(lines), workload
    raise nothing_fits(corpus, config.sft.sequence_length)


def marked(sample: Sample, renderer: Renderer) -> str:
    """The sample's text, with what is trained on in ⟦brackets⟧. It shows one pad for each image."""
    shown = np.ones(len(sample.tokens), bool)
    for each in sample.images:
        shown[each.start + 1 : each.end] = False
    runs = itertools.groupby(zip(sample.tokens[shown], sample.loss_weights[shown], strict=True), lambda pair: pair[1])
    texts = ((trained, renderer.decode(token for token, _ in run)) for trained, run in runs)
    return "".join(f"⟦{text}⟧" if trained else text for trained, text in texts)


if __name__ == "__main__":
    sys.argv.insert(1, "sft")
    runpy.run_module("maxqwen", run_name="__main__")
