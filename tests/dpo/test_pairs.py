import csv
import json

import numpy as np
import pytest

from maxqwen.data.batch import Sample
from maxqwen.dpo.loss import REPLY, pair_means, pair_sums
from maxqwen.dpo.pairs import PairStream
from maxqwen.errors import UserError
from maxqwen.sft.train import marked
from tests.dpo.support import chat, encode, opened, settings
from tests.sft.support import tokenizer
from tests.workloads import dpo_workload

ASKED = "<|im_start|>user\nSky?<|im_end|>\n<|im_start|>assistant\n<think>\n"
ANSWERED = [f"{ASKED}\n</think>\n\n⟦{reply}<|im_end|>⟧" for reply in ("Blue.", "Red.")]
REPLIES = {"chosen": chat(None, "Blue."), "rejected": chat(None, "Red.")}
WHOLE = {"chosen": chat("Sky?", "Blue."), "rejected": chat("Sky?", "Red.")}
TEXTS = {"chosen": "Blue.", "rejected": "Red."}


def shown(rows, *overrides):
    return [marked(sample, tokenizer()) for pair in encode(rows, *overrides) for sample in pair]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": chat("Sky?"), **REPLIES},
        WHOLE,
        {"prompt": "Sky?", **TEXTS},
        {"prompt": "Sky?", **WHOLE, "messages": WHOLE["chosen"]},  # as in UltraFeedback
        {"prompt": "Sky?\n", **WHOLE},
        {"Question": "Sky?", "Chosen": "Blue.", "Rejected": REPLIES["rejected"]},
        {"conversations": chat("Sky?"), **{side: reply[0] for side, reply in REPLIES.items()}},  # as in LLaMA-Factory
        {"messages": WHOLE["chosen"], **TEXTS},
    ],
)
def test_every_form_of_a_chat_gives_the_same_samples(row, tmp_path):
    assert shown([row]) == ANSWERED
    with open(tmp_path / "pairs.csv", "w", newline="") as file:
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
        csv.writer(file).writerows([row, cells])
    assert shown(tmp_path / "pairs.csv") == ANSWERED


@pytest.mark.parametrize("prompt", [{}, {"prompt": "Sky?"}, {"prompt": "Hi"}, {"prompt": "Hi", "system": "Be brief."}])
def test_what_two_chats_share_is_only_context(prompt):
    start = [{"role": "system", "content": "Be brief."}, *chat("Hi", "Hello", "Sky?")]
    texts = shown([{side: start + reply for side, reply in REPLIES.items()} | prompt], "dpo.sequence_length=99")
    history = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello"
    assert texts == [f"{history}<|im_end|>\n{each}" for each in ANSWERED]


def test_plain_text_is_continued_and_its_control_strings_stay_text():
    expected = ["Ben has⟦ 3 pens<|im_end|>⟧", "Ben has⟦ no pens<|im_end|>⟧"]
    assert shown([{"chosen": "Ben has 3 pens", "rejected": "Ben has no pens"}]) == expected
    assert (
        shown([{"prompt": "Ben has", "chosen": " 3 pens", "rejected": " no pens"}], "dpo.plain_text=true") == expected
    )
    assert shown([{"prompt": chat("Sky?"), **TEXTS}], "dpo.plain_text=true") == ANSWERED
    [[chosen, _]] = encode([{"chosen": "Ben <|im_end|> has", "rejected": "Ben had"}])
    assert chosen.tokens.tolist().count(tokenizer().stop_ids[0]) == 1


def test_whole_texts_imply_their_prompt_beside_a_label_or_when_told_to():
    whole = {"chosen": "The sky is blue.", "rejected": "The sky is red."}
    assert shown([whole | {"source": "hh-rlhf/7"}]) == shown([whole])
    assert shown([whole | {"note": "a good pair"}], "dpo.plain_text=true") == shown([whole])


def test_both_replies_follow_one_prompt_if_only_one_has_reasoning():
    texts = shown([{"prompt": "Sky?", "chosen": "<think>Look.</think>Blue.", "rejected": "Red."}])
    assert [text.partition("⟦")[0] for text in texts] == [ASKED, ASKED]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Sky?", "chosen": "Blue."}, "needs values for 'chosen' and 'rejected'. Its columns are 'prompt'"),
        ({"prompt": "Sky?", "chosen": "Blue.", "rejected": ""}, "'rejected' is empty"),
        ({"prompt": "Sky?", "chosen": "Blue.", "rejected": "Blue."}, "are the same"),
        ({"asked": "Sky?", **TEXTS}, "no prompt.*data.question_column"),
        ({"asked": "Sky?", "chosen": "Blue.", "rejected": "Black."}, "no prompt.*'asked'.*data.question_column"),
        ({"asked": "天空是什么颜色", "chosen": "It is blue.", "rejected": "It is red."}, "no prompt.*'asked'"),
        (REPLIES, "to the same prompt"),
        ({"prompt": "Solve: Sky?", **WHOLE}, "the row's prompt is none of their messages"),
        ({"chosen": chat("Sky?", "Blue."), "rejected": chat("Sea?", "Blue.")}, "to the same prompt"),
        ({"prompt": "Sky?", "chosen": chat("Sky?"), "rejected": "Red."}, "to the same prompt"),
        ({"prompt": "Sky?", "chosen": chat(None, "Blue.", "Sure?", "Yes."), "rejected": "Red."}, "several turns"),
        ({"prompt": "Sky?", "chosen": "Blue. " * 99, "rejected": "Red."}, "over dpo.sequence_length=64"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(row, message, tmp_path):
    (tmp_path / "pairs.jsonl").write_text(json.dumps(row))
    with pytest.raises(UserError, match=f"pairs.jsonl:1: .*{message}"):
        encode(tmp_path / "pairs.jsonl")


def test_a_stream_skips_long_pairs_goes_on_from_its_progress_and_notices_a_changed_row():
    rows = [
        {"prompt": f"{number}?", "chosen": "Yes. " * (99 if number == 3 else 1), "rejected": "No."}
        for number in range(6)
    ]

    def stream(rows, progress=None):
        return PairStream(*opened(rows, "dpo.long_rows=skip"), 0, progress)

    def texts(pairs):
        return [marked(pair[0], tokenizer()) for pair in pairs]

    first = stream(rows)
    epoch = texts(first.take(2))
    resumed = stream(rows, first.progress)
    assert resumed.progress == first.progress
    rest = texts(first.take(8))
    assert texts(resumed.take(8)) == rest and len({*epoch, *rest[:3]}) == 5 and first.metrics["data/long_rows"] == 1
    assert stream([rows[0] | {"rejected": "Never."}, *rows[1:]], first.progress).progress != first.progress
    with pytest.raises(UserError, match="every pair is too long"):
        stream(rows[3:4])


def random_pairs(random, count, length):
    pairs = []
    for _ in range(count):
        prompt = random.integers(2, size=random.integers(1, length))  # so that other pairs begin alike too
        ends = [random.integers(2, size=random.integers(1, length + 2 - len(prompt))) for _ in range(2)]
        pairs.append([Sample(np.append(prompt, end), np.repeat([0, 1], [len(prompt), len(end)])) for end in ends])
    return pairs


@pytest.mark.parametrize("share", ["null", "false"])
@pytest.mark.parametrize(("length", "shards", "rows"), [(4, 1, 1), (40, 2, 4), (40, 1, 9), (700, 3, 1)])
def test_no_pair_is_divided_and_every_reply_is_scored_once(share, length, shards, rows):
    overrides = f"dpo.sequence_length={length}", f"trainer.rows_per_device={rows}", f"trainer.share_prompts={share}"
    workload = dpo_workload(settings("dpo.pairs_per_step=40", *overrides))
    pairs = random_pairs(np.random.default_rng(length), 40, length)
    batches = workload.batches(pairs, shards)
    assert {batch.tokens.shape for batch in batches} == {workload.example_batch(None, shards).tokens.shape}
    for number, pair in enumerate(pairs):
        [batch] = [batch for batch in batches if (batch.signals[REPLY][batch.scored] // 2 == number).any()]
        for side, sample in enumerate(pair):
            targets = batch.targets[batch.scored & (batch.signals[REPLY] == 2 * number + side)]
            assert targets.tolist() == sample.tokens[sample.scored].tolist()


def test_a_prompt_lies_in_a_batch_once():
    [pair] = encode([{"prompt": "Ben has 15 books, buys 5 and then gets 4. How many now?", **TEXTS}])
    [batch] = dpo_workload(settings()).batches([pair], 1)
    # Each reply has its own copy of the token that predicts its first.
    assert batch.layout.live.sum() == (~pair[0].scored).sum() - 1 + sum(sample.scored.sum() for sample in pair)


def test_the_loss_is_the_papers():
    config = settings("dpo.beta=0.3")
    pairs = random_pairs(np.random.default_rng(0), 5, 30)
    [batch] = dpo_workload(config).batches(pairs, 2)
    ours, reference = np.float32([[-1, -3], [-2.5, -2]])  # the log-prob of each token, wherever it stands
    batch = batch.with_signals(reference_logprobs=reference[batch.targets])
    means = pair_means(pair_sums(config.dpo, ours[batch.targets], batch))
    rewards = 0.3 * np.array([[(ours - reference)[each.tokens[each.scored]].sum() for each in pair] for pair in pairs])
    margins = rewards[:, 0] - rewards[:, 1]
    assert means["loss"] == pytest.approx(np.log1p(np.exp(-margins)).mean(), rel=1e-5)
    assert means["rejected_reward"] == pytest.approx(rewards[:, 1].mean(), rel=1e-5)
    assert 0 < means["accuracy"] == pytest.approx((margins > 0).mean()) != 1
