import random

import numpy as np
import pytest

from maxqwen.chat import load_renderer
from maxqwen.chat.reasoning import split_reasoning
from maxqwen.chat.stream import ReplyStream
from maxqwen.storage.hub import resolve_model

END = 256


def from_bytes(tokens):
    """Drops the space that starts a text, as SentencePiece does."""
    return bytes(tokens).decode(errors="replace").removeprefix(" ")


def streamed(tokens, burst, prefilled=False, stop=(), decode=from_bytes, stop_ids=(END,)):
    reply = ReplyStream(decode, stop_ids, prefilled, stop)
    ends = [*range(burst, len(tokens), burst), len(tokens)]
    parts = [part for end in ends for part in reply.advance(tokens[:end], end == len(tokens))]
    return tuple("".join(text for field, text in parts if field == name) for name in ("reasoning_content", "content"))


@pytest.mark.parametrize(
    ("text", "prefilled", "stop", "reasoning", "content"),
    [
        ("é 漢\n\n🙂\n</think>\n\n🙂 a b\n", True, (), "é 漢\n\n🙂", "🙂 a b\n"),
        ("<think>\nwhy\n</think>\n\nso", False, (), "why", "so"),
        ("\nno <thin tags </think> <", False, (), "", "\nno <thin tags </think> <"),
        ("Drop <think> to </think>.", False, (), "", "Drop <think> to </think>."),
        ("a <think></think>b <think>c</think> d", True, (), "a <think>", "b <think>c</think> d"),
        (" \n<think>\nwhy</think>so", True, (), "why", "so"),
        ("\n<thin", False, (), "", "\n<thin"),
        ("a <think> END", False, ("END",), "", "a <think> "),
        ("never closed </thi", True, (), "never closed </thi", ""),
        ("END. </think>a EN b END. c", True, ("END.",), "END. ", "a EN b "),
        ("a 漢字 b", False, ("字", "unseen"), "", "a 漢"),
        ("ends in EN", False, ("END",), "", "ends in EN"),
        ("a true \ufffd stays \ufffd", False, (), "", "a true \ufffd stays \ufffd"),
    ],
)
def test_the_text_is_the_same_however_the_tokens_arrive(text, prefilled, stop, reasoning, content):
    for burst in (1, 2, 3, 5, 999):
        for tokens in (list(text.encode()), [*text.encode(), END]):
            assert streamed(tokens, burst, prefilled, stop) == (reasoning, content)


def test_streaming_parts_a_reply_where_rewards_do():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["<think>", "</think>", "<", "</thi", "\n", "a", "b c"], k=rng.randrange(1, 7)))
        prefilled = rng.random() < 0.5
        reasoning, after = split_reasoning(text, prefilled)
        parts = streamed(list(text.encode()), rng.randrange(1, 9), prefilled)
        assert [part.strip() for part in parts] == [reasoning, (after or "").strip()], text


def test_a_reply_that_is_cut_off_inside_a_character_ends_with_one_mark():
    assert streamed(list("a🙂".encode()[:-1]), 1) == ("", "a\ufffd")


def test_qwens_tokenizer_streams_what_it_decodes_at_once(test_data):
    tokenizer, text = load_renderer(resolve_model(test_data / "tokenizer")), "𝔘𝔫𝔦 🧑‍🚀 ꙮ 𓂀 naïve"
    options, tokens = {"decode": tokenizer.decode, "stop_ids": tokenizer.stop_ids}, tokenizer.encode(text)
    assert any("\ufffd" in tokenizer.decode([token]) for token in tokens)
    assert streamed(tokens, 1, **options) == ("", text)
    noise = np.random.default_rng(0).integers(400, size=2000).tolist()  # mostly single bytes, so mostly invalid
    assert streamed(noise, 1, **options) == ("", tokenizer.decode(noise))
