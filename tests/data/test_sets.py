"""What a run trains and evaluates on, and how it knows that data again when it resumes."""

import hashlib
import logging
from pathlib import Path

import pytest

from maxqwen.chat.reply import Reply
from maxqwen.config.reader import dump_config, read_config
from maxqwen.config.schema import Config
from maxqwen.config.sources import resolved
from maxqwen.config.tasks import task_settings
from maxqwen.envs.questions import Maths
from maxqwen.errors import UserError
from maxqwen.rl.sets import SetLoader, first_prompt
from maxqwen.rl.tasks import open_tasks
from maxqwen.sft.sets import SkippingEncoder, open_sets
from maxqwen.sft.stream import Position
from tests.hub_stand_in import hub  # noqa: F401
from tests.sft.support import tokenizer, write_rows

INPUTS = Path(__file__).parent / "inputs"
ROWS = [{"question": f"How many is {n}?", "answer": n} for n in range(6)]
# It shows tools, and leaves every other field to the encoder.
TEMPLATE = """{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def settings(train, *overrides):
    return read_config(Config, "qwen35_0.8b_gsm8k", [f"data.train={train}", "data.thinking=null", *overrides])


def loader(*arguments):
    config = settings(*arguments)
    return SetLoader(
        open_tasks(task_settings(config), tokenizer(TEMPLATE), 10**6)[""],
        config.eval.limit,
    )


def rl_identity(*arguments):
    sets = loader(*arguments)
    sets.training_set()
    return sets.identity


def rl_evaluation(*arguments):
    sets = loader(*arguments)
    evaluated = sets.evaluation_sets(sets.training_set()[0].commit)
    return {each.name: [problem.origin for problem in each] for each in evaluated.values()}


def sft_sets(*arguments):
    config = settings(*arguments)
    return open_sets(
        config.data,
        config.sft,
        SkippingEncoder(config.sft, config.data.thinking, tokenizer(TEMPLATE), 10**6),
        1,
        seed=config.seed,
        eval_limit=config.eval.limit,
    )


def sft_evaluation(*arguments):
    corpora = {name: stream.corpus for name, stream in sft_sets(*arguments)[1].items()}
    return {name: [corpus[at].origin for at in range(len(corpus))] for name, corpus in corpora.items()}


both = pytest.mark.parametrize("evaluation", [rl_evaluation, sft_evaluation])


@both
def test_a_run_evaluates_on_its_own_test_split_or_on_nothing(tmp_path, hub, caplog, evaluation):  # noqa: F811
    caplog.set_level(logging.INFO, "maxqwen")
    (folder := tmp_path / "sums").mkdir()
    train = write_rows(folder / "train.jsonl", ROWS[:5])
    assert evaluation(folder) == {} and f"No evaluation: {folder} has no test split" in caplog.text
    test = write_rows(folder / "test.jsonl", ROWS[5:])
    assert evaluation(folder) == evaluation(f"{folder}:train") == {"sums": ["test.jsonl:1"]}
    assert evaluation(train) == evaluation(f"{folder}:test") == evaluation(folder, "data.eval=null") == {}
    assert evaluation(train, f"data.eval={test}") == {"test": ["test.jsonl:1"]}
    assert hub.requests == [] and "also in the training set" not in caplog.text
    hub.publish("org/sums", {"train.jsonl": train.read_bytes(), "test.jsonl": test.read_bytes()})
    assert evaluation("org/sums") == {"sums": ["test.jsonl:1"]}


def test_an_evaluation_alone_needs_a_set(tmp_path):
    with pytest.raises(UserError, match=r"nothing to evaluate on: .*a\.jsonl has no test split"):
        loader(write_rows(tmp_path / "a.jsonl", ROWS)).evaluation_sets(None)


def test_a_saved_config_keeps_auto_and_the_template(tmp_path):
    config = settings("a.jsonl", r"data.prompt={title}: \boxed{} # {{ body }}")
    (tmp_path / "config.yml").write_text(dump_config(resolved(config, None, None, None, {})))
    data = read_config(Config, str(tmp_path / "config.yml")).data
    assert (data.eval, data.prompt) == ("auto", r"{title}: \boxed{} # {{ body }}")


@pytest.mark.parametrize(
    "evaluation", [rl_evaluation, sft_evaluation, lambda *given: loader(*given).evaluation_sets(None)]
)
def test_evaluation_rows_that_are_trained_on_are_counted(tmp_path, caplog, evaluation):
    test = write_rows(tmp_path / "b.jsonl", [ROWS[5], ROWS[0], {"problem": "how  many is 1? ", "answer": "one"}])
    evaluation(write_rows(tmp_path / "a.jsonl", ROWS[:5]), f"data.eval={test}")
    assert f"2 of the 3 evaluation rows in {test} are also in the training set" in caplog.text
    assert "b.jsonl:2, b.jsonl:3" in caplog.text


def test_an_episode_opens_with_the_rows_messages_and_tools_and_takes_any_of_its_answers(tmp_path):
    messages = [{"role": role, "content": role.upper()} for role in ("system", "user", "assistant", "tool")]
    row = {"prompt": messages, "tools": [{"name": "look"}], "answers": ["3", "5"]}
    config = settings(path := write_rows(tmp_path / "a.jsonl", [row]), "data.instruction=Box it.")
    [problem], _ = loader(path).training_set()
    text = first_prompt(open_tasks(task_settings(config), tokenizer(TEMPLATE), 10**6)[""], problem).text
    turns = "system\nSYSTEM", "user\nUSER\n\nBox it.", "assistant\nASSISTANT", "tool\nTOOL", "assistant\n"
    assert text == '[{"name": "look"}]<|im_start|>' + "<|im_end|><|im_start|>".join(turns)
    environment = Maths(problem, config.reward)
    verdicts = [environment.step(Reply(f"<answer>{n}</answer>")).info["correct"] for n in (3, 4, 5)]
    assert verdicts == [True, False, True]


def test_a_row_that_is_left_out_gives_no_tokens(tmp_path):
    rows = [{"prompt": "Q", "completion": text, "label": text == "good"} for text in ("bad", "good", "bad")]
    [window] = sft_sets(write_rows(tmp_path / "a.jsonl", rows))[0].once()
    [[sample]] = window.rows
    assert tokenizer().decode(sample.tokens[sample.loss_weights]) == "good<|im_end|>"


# The digests are those that runs of format 1 hold for these files.
@pytest.mark.parametrize(
    ("name", "summary"),
    [
        ("answer_as_list.jsonl", "1 problems (2a60fffc402c)"),
        ("body.jsonl", "1 problems (5e168800eb57)"),
        ("choices.jsonl", "1 problems (b98470406fe7)"),
        ("instruction.jsonl", "2 problems (c1316379705d)"),
        ("messages_as_text.csv", "1 problems (a75e3bef3bee)"),
        ("several_boxes.jsonl", "1 problems (81fd27a91414)"),
        ("system_column.jsonl", "1 problems (81df9a3a8d8a)"),
    ],
)
def test_an_rl_run_of_format_1_knows_its_data(name, summary):
    assert rl_identity(INPUTS / "rl" / name)["data.train"] == summary


def test_a_run_of_format_1_read_every_line_end_of_a_table_alike(tmp_path):
    def known(end):
        (path := tmp_path / "a.csv").write_bytes(f'question,answer{end}"One{end}more",1{end}'.encode())
        return rl_identity(path)["data.train"], sft_sets(path)[0].digest(Position(windows=1))

    assert known("\n") == known("\r\n") == known("\r")


def test_an_rl_run_of_format_1_skipped_only_the_prompts_that_were_long_without_their_passage(tmp_path):
    rows = [ROWS[0], ROWS[1] | {"context": "many " * 300}, {"question": "many " * 300, "answer": 1}]
    digest = hashlib.sha256(b'["How many is 0?", "0"]["How many is 1?", "1"]').hexdigest()[:12]
    identity = rl_identity(write_rows(tmp_path / "a.jsonl", rows), "data.long_prompts=skip")
    assert identity["data.train"] == f"2 problems ({digest})"


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("call_with_args.jsonl", "d748df1852ef"),
        ("context.jsonl", "2bda50d21fd2"),
        ("functions.jsonl", "0b211327b57c"),
        ("history.json", "a14799851ac9"),
        ("loss_flag.jsonl", "f3115e3eafb8"),
        ("reasoning_column.jsonl", "ff7db6acf1c4"),
        ("tabs.jsonl", "169d7b550ee6"),
    ],
)
def test_an_sft_run_of_format_1_knows_its_data(name, start):
    stream = sft_sets(INPUTS / "sft" / name)[0]
    assert stream.digest(Position(windows=1, window=0, used=1, long_rows=0)).startswith(start)


def test_a_change_to_any_column_that_the_model_sees_is_a_change_of_data(tmp_path):
    def known(row, *overrides):
        path = write_rows(tmp_path / "a.jsonl", [ROWS[0] | row])
        stream = sft_sets(path, *overrides)[0]
        return str(rl_identity(path, *overrides)), stream.digest(next(stream.steps(stream.start)).position)

    changes = [{}, {"system": "S"}, {"context": "P"}, {"history": [["Q", "A"]]}, {"tools": [{"name": "f"}]}]
    seen = [*map(known, changes), known({}, "data.prompt=So: {question}")]
    assert [len(set(kind)) for kind in zip(*seen, strict=True)] == [6, 6] and known({"id": 7}) == seen[0]
