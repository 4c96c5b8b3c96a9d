import itertools
import json
import re
import shutil
from collections import Counter

import jax
import numpy as np
import pytest

from maxqwen import SFTTrainer
from maxqwen.data.sharing import USUAL_ROOM, SharedPacking
from maxqwen.errors import UserError
from maxqwen.sft.stream import Position, Stream
from tests.faults.support import STORED
from tests.sft.support import corpus, encoder, settings, stream, tokenizer, write_rows
from tests.workloads import sft_workload

SMALL = ("sft.sequence_length=96", "sft.rows_per_step=3", "trainer.rows_per_device=2")
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def numbered(path, count=150, long=()):
    replies = [f"n{n} " + "x" * (200 if n in long else n % 30) for n in range(count)]
    return write_rows(path / "a.jsonl", [{"prompt": "Q", "completion": reply} for reply in replies])


def take(source, count, start=None):
    return list(itertools.islice(source.steps(start or source.start), count))


def replies(steps):
    """What the loss covers, read from the arrays that the model gets."""
    for batch in (batch for step in steps for batch in step.batches):
        for row, segments in enumerate(batch.layout.segment_ids):
            for segment in range(1, segments.max() + 1):
                own = segments == segment
                assert (batch.tokens[row, own][1:] == batch.targets[row, own][:-1]).all()
                yield tokenizer().decode(batch.targets[row, own & (batch.loss_weights[row] > 0)])


def test_each_epoch_trains_on_every_reply_once_in_a_new_order(tmp_path):
    texts = list(replies(take(stream(numbered(tmp_path), *SMALL), 50, Position(windows=3))))
    first, second = texts[:150], texts[150:300]
    assert Counter(first) == Counter(second) == Counter(f"n{n} {'x' * (n % 30)}<|im_end|>" for n in range(150))
    assert first != second
    assert first[:20] != list(replies(take(stream(tmp_path / "a.jsonl", *SMALL, "seed=1"), 9, Position(3))))[:20]


def test_a_stream_continues_from_any_step(tmp_path):
    source = stream(numbered(tmp_path, 24, long=(3, 17)), *SMALL, "sft.long_rows=skip")
    steps = take(source, 10, Position(windows=3))
    assert steps[-1].metrics["data/epochs"] > 2 and steps[-1].metrics["data/long_rows"] == 2
    for before, after in itertools.pairwise(steps):
        [again] = take(source, 1, Position(**json.loads(json.dumps(before.position._asdict()))))
        np.testing.assert_equal(jax.tree.leaves(again), jax.tree.leaves(after))


def chatty(path, shares):
    """A stream of chats of four turns, under a template that drops earlier reasoning."""

    def turn(name):
        reply = {"role": "assistant", "reasoning_content": "Hm.", "content": name}
        return [{"role": "user", "content": "Go on, and say more."}, reply]

    rows = [{"messages": [message for t in range(4) for message in turn(f"n{n}t{t}")]} for n in range(12)]
    source = stream(write_rows(path / "a.jsonl", rows), *SMALL, "sft.sequence_length=256", words=tokenizer(FORGETFUL))
    source.sharing = SharedPacking(1, 2, 256, 15) if shares else None
    source.in_trees = shares
    return source


@pytest.mark.parametrize(("before", "after"), [(True, True), (False, True), (True, False)])
def test_an_epoch_trains_on_each_turn_once_even_if_sharing_changes_on_resuming(tmp_path, before, after):
    [first] = take(chatty(tmp_path, before), 1, Position(windows=2))
    saved = {key: value for key, value in first.position._asdict().items() if before or key != "in_trees"}
    later = take(chatty(tmp_path, after), 8, Position(**saved))
    steps = [first, *later]
    names = [re.search(r"n\d+t\d", text)[0] for text in replies(steps)]
    whole = next(number for number, step in enumerate(steps, 1) if step.metrics["data/epochs"] >= 1)
    epoch = Counter(names[: len(list(replies(steps[:whole])))])
    assert len(epoch) == 48 and sum(epoch.values()) - 48 <= 12 and max(epoch.values()) <= 2
    assert max(Counter(names[: len(list(replies(steps[: whole - 1])))]).values()) == 1
    assert later[-1].position.in_trees == after


def test_steps_take_the_same_turns_when_their_passes_can_no_longer_share(tmp_path):
    def turns(steps):
        return [(sorted(re.findall(r"n\d+t\d", "".join(replies([step])))), step.position) for step in steps]

    first, *unbroken = take(chatty(tmp_path, True), 4, Position(windows=3))
    resumed = chatty(tmp_path, True)
    resumed.sharing = None
    assert unbroken[-1].position.window > first.position.window
    assert turns(take(resumed, 3, first.position)) == turns(unbroken)


@pytest.mark.parametrize(
    ("saved", "overrides", "in_trees", "shares"),
    [
        (False, [], False, False),
        (True, [], True, True),
        (True, ["mesh.context=2"], True, False),
        (True, ["trainer.share_prompts=false"], False, False),
        (False, ["trainer.share_prompts=true"], True, True),
    ],
)
def test_a_resumed_run_packs_as_before_unless_it_is_told_otherwise(saved, overrides, in_trees, shares):
    for fraction in (0.1, 1):
        workload = sft_workload(settings(*overrides), unshared_fraction=fraction, saved_in_trees=saved)
        assert (workload.in_trees, workload.sharing(1) is not None) == (in_trees, shares)


def test_a_stored_run_does_not_begin_to_share(tmp_path, monkeypatch):
    shutil.copytree(STORED / "inputs", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED / "sft", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Stream, "unshared_fraction", lambda _: 0.1)
    monkeypatch.setattr("maxqwen.train.programs.Programs.lower", lambda _: ())
    monkeypatch.setattr(SFTTrainer, "_start_learner", lambda _: None)

    def sharing(*overrides):
        """Whether the rows and the passes share, in a later window than the saved one."""
        with SFTTrainer("sft.yml", ["lora.rank=2", *overrides]) as run:
            step = next(step for step in run._steps if step.position.window)
        return step.position.in_trees, step.batches[0].layout.paths is not None

    assert sharing() == (False, False)
    assert sharing("output_dir=new") == (True, True)


def test_only_sets_that_repeat_their_histories_are_shared(tmp_path):
    def shares(source, *overrides):
        return sft_workload(settings(*overrides), unshared_fraction=source.unshared_fraction()).sharing(1) is not None

    pairs = stream(numbered(tmp_path, 5), *SMALL)
    assert not shares(pairs) and shares(pairs, "trainer.share_prompts=true")
    chats = chatty(tmp_path, False)
    assert shares(chats)
    assert not any(
        shares(chats, each) for each in ("trainer.share_prompts=false", "sft.mtp_weight=1", "mesh.context=2")
    )


@pytest.mark.slow
def test_chats_of_short_turns_get_room_for_their_forks_and_so_a_step_keeps_its_one_pass(tmp_path):
    def turn(number):
        reply = {"role": "assistant", "reasoning_content": "Hm. " * 8, "content": f"{number} " * 4}
        return [{"role": "user", "content": "Go on. " * 4}, reply]

    def passes(room):
        source.sharing = sft_workload(settings(*sizes), unshared_fraction=0.1, span_room=room).sharing(1)
        return len(take(source, 1)[0].batches)

    rows = [{"messages": [message for t in range(4) for message in turn(10 * n + t)]} for n in range(24)]
    sizes = "sft.sequence_length=1024", "sft.rows_per_step=4"
    source = stream(write_rows(tmp_path / "a.jsonl", rows), *sizes, words=tokenizer(FORGETFUL))
    source.in_trees = True
    assert passes(source.span_room()) == 1 < passes(USUAL_ROOM)


def test_only_rows_that_were_not_met_may_change(tmp_path):
    source, position = stream(numbered(tmp_path, 9), *SMALL), Position(windows=3, window=1)
    same = [stream(numbered(tmp_path, 9, [n]), *SMALL).digest(position) == source.digest(position) for n in range(9)]
    met = {int(re.match(r"n(\d+)", text)[1]) for text in list(replies(take(source, 3, Position(3))))[:6]}
    assert same == [n not in met for n in range(9)]


def test_long_rows(tmp_path):
    read = corpus(numbered(tmp_path, 5, long=[3]))
    [whole] = encoder()(read[3]).samples
    needed = len(whole.tokens) - 1
    assert not encoder(f"sft.sequence_length={needed}")(read[3]).too_long
    with pytest.raises(UserError, match=f"^a.jsonl:4: .* {needed} tokens"):
        encoder(f"sft.sequence_length={needed - 1}").check(read)
    assert encoder(*SMALL, "sft.long_rows=skip")(read[3]) == ([], True)
    [start], too_long = encoder(*SMALL, "sft.long_rows=truncate")(read[3])
    assert too_long and start.tokens.tolist() == whole.tokens[:97].tolist()
    hopeless = ("sft.sequence_length=4", "sft.long_rows=truncate")
    with pytest.raises(UserError, match="every conversation is too long"):
        encoder(*hopeless).check(read)
    with pytest.raises(UserError, match="every conversation is too long"):
        take(stream(tmp_path / "a.jsonl", *hopeless), 1)


def test_a_row_that_fails_in_the_background_is_named(tmp_path):
    with pytest.raises(UserError, match=r"^a\.jsonl:4: "):
        take(stream(numbered(tmp_path, 5, long=[3]), *SMALL), 1)


def test_a_row_of_131072_tokens_takes_one_document_or_many(tmp_path):
    rows = [{"prompt": "Q", "completion": "x " * (size // 2)} for size in (131_000, *[1_000] * 40)]
    source = stream(write_rows(tmp_path / "a.jsonl", rows), "sft.sequence_length=131072")
    [window] = source.once()
    [batch] = source.batches(window.rows)
    assert batch.layout.segment_ids.max(1).tolist() == [1, 40, 0, 0] and batch.layout.positions.max() > 131_000


@pytest.mark.parametrize(("rows", "shards", "expected"), [(8, 1, 4), (6, 1, 3), (1, 8, 8), (16, 8, 16), (10, 2, 6)])
def test_passes_are_even(rows, shards, expected):
    assert sft_workload(settings(f"sft.rows_per_step={rows}")).rows_per_pass(shards) == expected


def test_packing_fills_the_rows_on_gsm8k(test_data):
    words = tokenizer(folder=test_data / "tokenizer")
    source = stream(test_data / "gsm8k/test.jsonl", "sft.sequence_length=1024", words=words)
    assert np.mean([step.metrics["trainer/row_fill"] for step in take(source, 20)]) > 0.95
