import dataclasses
import functools
import json

from maxqwen.chat import load_renderer
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.data.conversations import ChatColumns
from maxqwen.data.corpus import Corpus
from maxqwen.sft.samples import Encoder
from maxqwen.sft.stream import Stream
from maxqwen.storage.hub import resolve_model
from tests.runs import QUICKSTART
from tests.workloads import sft_workload

_load = functools.cache(lambda folder: load_renderer(resolve_model(str(folder))))


def tokenizer(template=None, folder=QUICKSTART / "model"):
    return dataclasses.replace(_load(folder), _template=template) if template else _load(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def corpus(path, *columns):
    return Corpus(str(path), ChatColumns(*columns), split="train")


def settings(*overrides):
    return read_config(Config, "quickstart_sft", list(overrides))


def encoder(*overrides, words=None):
    words = words or tokenizer()
    config = settings(*overrides)
    return Encoder(config.sft, config.data.thinking, words, words.vocab_size)


def stream(path, *overrides, words=None):
    config = settings(*overrides)
    return Stream(
        corpus(path), encoder(*overrides, words=words), config.sft, config.seed, sft_workload(config).rows_per_pass(1)
    )
