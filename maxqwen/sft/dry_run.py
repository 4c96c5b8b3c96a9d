"""`--dry-run`: the resolved config, one conversation as it is trained, and the memory. No weights, no run folder."""

import itertools

from maxqwen.chat import Renderer
from maxqwen.config.reader import dump_config
from maxqwen.config.redaction import printable
from maxqwen.config.schema import Config
from maxqwen.data.batch import Sample
from maxqwen.sft import footprint
from maxqwen.sft.job import Job
from maxqwen.sft.samples import nothing_fits


def dry_run(config: Config) -> None:
    print(f"# Config\n{dump_config(config)}", flush=True)
    job = Job(config)
    _show_conversation(job)
    needs = footprint.resident_bytes(job.model, config, job.mesh)
    print(f"# Memory\n{footprint.summary(needs, job.mesh)}. Activations come on top.")


def _show_conversation(job: Job) -> None:
    corpus = job.train_set.corpus
    for index in range(len(corpus)):
        if samples := job.encoder(corpus[index]).samples:
            print(f"# Conversation {index + 1} of {len(corpus):,} ({corpus[index].origin}); the loss covers ⟦this⟧")
            for sample in samples:
                print(f"## {len(sample.tokens)} tokens, {sample.loss_weights.sum()} trained")
                print(printable(marked(sample, job.tokenizer)), end="\n\n")
            return
    raise nothing_fits(corpus, job.config.sft.sequence_length)


def marked(sample: Sample, tokenizer: Renderer) -> str:
    runs = itertools.groupby(zip(sample.tokens, sample.loss_weights, strict=True), lambda pair: pair[1])
    texts = ((trained, tokenizer.decode(token for token, _ in run)) for trained, run in runs)
    return "".join(f"⟦{text}⟧" if trained else text for trained, text in texts)
