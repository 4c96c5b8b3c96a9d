from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.data.given import given_sets
from maxqwen.dpo.pairs import PairEncoder, open_sets
from tests.sft.support import tokenizer


def chat(*texts):
    """The user and the assistant in turn. None leaves a turn out."""
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts) if text is not None]


def settings(*overrides):
    return read_config(Config, "quickstart_dpo", list(overrides))


def opened(rows, *overrides, words=None):
    """The corpus of these rows, or of this file, and its encoder."""
    words = words or tokenizer()
    names, given = given_sets(rows, None) if isinstance(rows, list) else ({"data.train": rows}, {})
    config = settings(f"data.train='{names['data.train']}'", "data.eval=null", *overrides)
    encoder = PairEncoder(config.dpo, config.data.thinking, words, words.vocab_size)
    return open_sets(config.data, config.dpo, encoder, config.eval.limit, given)[0], encoder


def encode(rows, *overrides, words=None):
    corpus, encoder = opened(rows, *overrides, words=words)
    return [encoder(corpus[index]) for index in range(len(corpus))]
