"""Rows in the layouts that sets are published in. The files in inputs/ are model-written and model-labelled."""

import csv
import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from maxqwen.data.conversations import ChatColumns
from maxqwen.data.corpus import Corpus
from maxqwen.data.problems import load_problems
from maxqwen.data.tally import read_set
from maxqwen.errors import UserError
from tests.sft.support import write_rows

INPUTS = Path(__file__).parent / "inputs"
TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {"x": {"type": "number"}}}}
TOOLS = [{"type": "function", "function": TOOL}]
PRIME, LETTERED = ["4", "6", "7", "9"], "Prime?\n\nA. 4\nB. 6\nC. 7\nD. 9"
ASKED, SAID = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}


def problems_of(path, **options):
    return load_problems(str(path), split="train", **options)


def chats_of(path, template=None, **options):
    def read(tally):
        return Corpus(str(path), ChatColumns(None, None, template, tally=tally, **options), split="train")

    corpus = read_set(str(path), read)
    return [corpus[index] for index in range(len(corpus))]


def turns(messages):
    """A reply that is only context is in brackets."""
    texts = [f"{each['role']}: {each['content']}" for each in messages]
    return [f"[{text}]" if each.get("weight") == 0 else text for text, each in zip(texts, messages, strict=True)]


@pytest.fixture
def save(tmp_path):
    return lambda *rows: write_rows(tmp_path / "a.jsonl", rows)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("instruction.jsonl", [["Add these numbers.\n\n3, 4", "7"], ["Multiply these numbers.\n\n3, 4", "12"]]),
        ("body.jsonl", [["A ticket costs 14 euros. Members get 3 euros off.\n\nWhat does a member pay?", "11"]]),
        ("choices.jsonl", [["Which is prime?\n\nA. 4\nB. 6\nC. 7\nD. 9", "C"]]),
        ("system_column.jsonl", [["Answer in cents.", "What is $1 + $2?", "300"]]),
        (
            "system_message.jsonl",
            [["Work in whole pens.", "Femi has 22 pens, donates 2 and then finds 6. How many now?", "26"]],
        ),
        ("content_parts.jsonl", [["1+1?", "2"]]),
        ("messages_as_text.csv", [["1+1?", "2"]]),
        ("several_boxes.jsonl", [["Find every root of x^2 + 3x - 28.", "4, -7"]]),
        ("answer_as_list.jsonl", [["What is 1 + 1?", "2"]]),
        ("empty_answer.jsonl", [["What is 2 + 2?", "4"], ["What is 2 + 3?", "5"]]),
    ],
)
def test_problems_reach_the_model_whole(name, expected):
    read = problems_of(INPUTS / "rl" / name)
    assert [[*(message["content"] for message in each.messages()), each.answer] for each in read] == expected


def test_conversations_reach_the_model_whole():
    read = {path.stem: chats_of(path)[0] for path in (INPUTS / "sft").iterdir() if path.stem != "label_false"}
    assert (
        read["context"].messages[0]["content"]
        == "CREATE TABLE boat (length REAL)\n\nHow many boats are longer than 9 m?"
    )
    assert read["tabs"].messages[1]["content"] == "func f() {\n\times := 1\n\theta := 2\n}"
    assert turns(read["history"].messages) == [
        *("user: How many eggs are in a carton?", "[assistant: Twelve.]"),
        *("user: And how many in three of them?", "assistant: Thirty-six."),
    ]
    assert read["reasoning_column"].messages[1] == SAID | {
        "content": "5",
        "reasoning_content": "Add them.",
        "weight": 1,
    }
    assert read["functions"].tools == TOOLS
    assert turns(read["loss_flag"].messages)[1::2] == ["[assistant: Fifty-four.]", "assistant: Fifty-six."]
    calling = read["think_before_call"].messages[1]
    assert calling["reasoning_content"] == "The tide table has this."
    assert calling["tool_calls"][0]["function"] == {"name": "tide", "arguments": {"port": "Brest"}}
    assert read["call_with_args"].messages[1]["tool_calls"][0]["function"]["arguments"] == {"room": "hall"}
    with pytest.raises(UserError, match=r"label_false.jsonl:1: 'label' is false.*nothing to train on"):
        chats_of(INPUTS / "sft/label_false.jsonl")


LAYOUTS = {
    "alpaca": ({"instruction": "Add 3.", "input": "3", "output": "6"}, ["user: Add 3.\n\n3"], "6"),
    "dolly": ({"instruction": "Who?", "context": "Al ran.", "response": "Al"}, ["user: Who?\n\nAl ran."], "Al"),
    "squad": (
        {"context": "P", "question": "Q", "answers": {"text": ["Al"], "answer_start": [0]}},
        ["user: P\n\nQ"],
        "Al",
    ),
    "boolq": ({"question": "Q", "passage": "P", "answer": False}, ["user: P\n\nQ"], "false"),
    "passages": ({"question": "Q", "contexts": ["P", "R"], "answer": "1"}, ["user: P\n\nR\n\nQ"], "1"),
    "a passage that the question quotes": (
        {"context": "Al has four red pens.", "question": "Al has four red pens. Q", "answer": "4"},
        ["user: Al has four red pens. Q"],
        "4",
    ),
    "instruction and question": ({"instruction": "I", "problem": "Q", "answer": "1"}, ["user: I\n\nQ"], "1"),
    "orca": ({"system_prompt": "S", "question": "Q", "response": "1"}, ["system: S", "user: Q"], "1"),
    "history": (
        {"system": "S", "history": [{"user": "H", "assistant": "R"}], "query": "Q", "response": "1"},
        ["system: S", "user: H", "assistant: R", "user: Q"],
        "1",
    ),
    "a patient's history": ({"history": "Fever.", "question": "Q", "answer": "Flu"}, ["user: Fever.\n\nQ"], "Flu"),
    "verl": (
        {"prompt": [{"role": "system", "content": "S"}, ASKED, SAID, ASKED], "reward_model": {"ground_truth": "1"}},
        ["system: S", "user: Q", "assistant: A", "user: Q"],
        "1",
    ),
    "sharegpt": ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "1"}]}, ["user: Q"], "1"),
    "json about roles": ({"question": '[{"role": "admin"}]', "answer": "1"}, ['user: [{"role": "admin"}]'], "1"),
    "operands": ({"question": "3 + 4?", "a": 3, "b": 4, "answer": 7}, ["user: 3 + 4?"], "7"),
}
CHOICES = {
    "mmlu": {"question": "Prime?", "choices": PRIME, "answer": 2},
    "mmlu-pro": {"question": "Prime?", "options": PRIME, "answer": "C", "answer_index": 2},
    "arc": {"question": "Prime?", "choices": {"text": PRIME, "label": list("ABCD")}, "answerKey": "C"},
    "arc with numbers": {"question": "Prime?", "choices": {"text": PRIME, "label": list("1234")}, "answerKey": "3"},
    "openbookqa": {
        "question": {
            "stem": "Prime?",
            "choices": [{"label": a, "text": b} for a, b in zip("ABCD", PRIME, strict=True)],
        },
        "answerKey": "C",
    },
    "hellaswag": {"ctx": "Prime?", "endings": PRIME, "label": "2"},
    "medqa": {"question": "Prime?", "options": dict(zip("ABCD", PRIME, strict=True)), "answer_idx": "C"},
    "medmcqa": {"question": "Prime?", "opa": "4", "opb": "6", "opc": "7", "opd": "9", "cop": 2},
    "aqua": {"question": "Prime?", "options": ["A)4", "B)6", "C)7", "D)9"], "correct": "C"},
    "ceval": {"question": "Prime?", "A": 4, "B": 6, "C": 7, "D": 9, "answer": "C"},
    "agieval": {"query": LETTERED, "choices": ["(A)4", "(B)6", "(C)7", "(D)9"], "gold": [2]},
    "winogrande": {"sentence": "Prime?", **{f"option{n}": text for n, text in enumerate(PRIME, 1)}, "answer": "3"},
}
LAYOUTS |= {name: (row, [f"user: {LETTERED}"], "C") for name, row in CHOICES.items()}


@pytest.mark.parametrize("name", LAYOUTS)
def test_rl_and_sft_read_a_layout_alike(tmp_path, save, name):
    row, prompt, answer = LAYOUTS[name]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    for path in (save(row), tmp_path / "a.parquet"):
        [problem], [chat] = problems_of(path), chats_of(path)
        assert (turns(problem.messages()), problem.answer) == (prompt, answer)
        assert [turn.strip("[]") for turn in turns(chat.messages)[:-1]] == [turn.strip("[]") for turn in prompt]
        assert [turn for turn in turns(chat.messages) if turn.startswith("assistant")] == [f"assistant: {answer}"]


@pytest.mark.parametrize("choices", [json.dumps(PRIME), str(PRIME), "['4' '6'\n '7' '9']"])
def test_choices_as_csv_writers_spell_them(tmp_path, choices):
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([["question", "choices", "answer"], ["Prime?", choices, 2]])
    assert [(each.question, each.answer) for each in problems_of(tmp_path / "a.csv")] == [(LETTERED, "C")]


@pytest.mark.parametrize(
    ("choices", "answers", "letters"),
    [
        (["1", "2", "3"], [2, 0], "CA"),
        (["x", "y", "z"], [2, 3], "BC"),
        (["3", "1", "2"], ["2", "3"], "CA"),
        (["1", "2", "3"], ["2", "0"], "CA"),
        ([5, 1, 2], [1, 5], "BA"),
        (["B", "A", "O"], ["A", "O"], "BC"),
        (["x", "y", "z"], ["(b)", "C. z"], "BC"),
        (["x", "y", "z"], ["y", "It is odd, so the answer is C."], "BC"),
    ],
)
def test_the_whole_set_decides_which_choice_an_answer_means(save, choices, answers, letters):
    path = save(*({"question": "Q", "choices": choices, "answer": answer} for answer in answers))
    assert "".join(each.answer for each in problems_of(path)) == letters
    if str(answers[0]).isdigit():
        assert "".join(each.messages[-1]["content"] for each in chats_of(path)) == letters


@pytest.mark.parametrize(
    ("cells", "answers"),
    [
        ({"answer": [3, -7]}, ["3, -7"]),
        ({"answer": "['3', '-7']"}, ["3, -7"]),
        ({"answer": "[1, 2]"}, ["[1, 2]"]),
        ({"answers": ["Paris", "in Paris", "Paris"]}, ["Paris", "in Paris"]),
        ({"answer": None, "final_answer": "n/a", "solution": r"So \boxed{4}."}, ["4"]),
        ({"solution": r"$x = \boxed{\frac{1}{2}}$, $\boxed{2}$ or $x = \boxed{3}$."}, [r"\frac{1}{2}, 2, 3"]),
        ({"solution": r"One root is \boxed{4}. The other factor gives \boxed{-7}."}, ["4, -7"]),
        ({"solution": r"A side is \boxed{3}, and the final answer is \boxed{12}."}, ["12"]),
        ({"solution": r"It is \boxed{3}. Checking, we get \boxed{3}."}, ["3"]),
        ({"solution": r"<think>Maybe \boxed{2} or not.</think>\boxed{3}"}, ["3"]),
        ({"solution": "\\boxed{2} and \\boxed{3}\n#### 3"}, ["3"]),
        ({"choices": PRIME, "answer": [0, 3]}, ["A, D"]),
    ],
)
def test_references(save, cells, answers):
    [problem] = problems_of(save({"question": "Q"} | cells))
    assert [problem.answer, *problem.other_answers] == answers


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"answer": ["red", "blue"]}], "may need all or any one"),
        ([{"solution": r"We get \boxed{3}. We get \boxed{12}."}], "boxes both 3 and 12"),
        ([{"choices": PRIME, "answer": -1}], "none of the 4 choices"),
        (
            [{"choices": ["x", "y"], "answer": n} for n in (0, 2)],
            "some answers count the choices from 0 and others from 1",
        ),
        (
            [{"question": "[{'role': 'user', 'content': 'cut o...", "answer": 1}],
            "'question' is text, and not valid JSON",
        ),
        ([{"question": [{"role": "system", "content": "S"}], "answer": 1}], "none of its messages is the user's"),
        ([{"question": "Is $x \ne 0$ if $3\nmid x$?", "answer": 1}], r"single backslashes in \ne, \nmid"),
        ([{"answer": "\tan 1"}], r"single backslashes in \tan"),
        ([{"question": "3 \times 4?", "answer": 12}], r"single backslashes in \times"),
        ([{"question": "$\\left(1\right)$, $x \to 0$", "answer": 1}], r"single backslashes in \right, \to"),
    ],
)
def test_a_doubt_is_named(save, rows, message):
    with pytest.raises(UserError, match=re.escape(message)):
        problems_of(save(*({"question": "Q"} | row for row in rows)))


def test_every_single_backslash_of_a_question_is_named():
    with pytest.raises(UserError, match=r"single_backslash.jsonl:1: single backslashes in") as error:
        problems_of(INPUTS / "rl/single_backslash.jsonl")
    assert set(re.findall(r"\\(\w+)", str(error.value))) == {"neq", "tan", "beta", "nu", "to", "frac", "rho"}


@pytest.mark.parametrize(
    "text",
    [
        "name\times\nAl\t3",
        "echo $a\to $b",
        "a = 1\neq = 2",
        "f\bf",
        "$x$ is real,\ne is not $1$",
        "$$\ne \\approx 3$$",
        "end\x0crace",
        "x {\n\text{",
    ],
)
def test_tabs_and_line_breaks_stay(save, text):
    path = save({"question": text, "answer": 1})
    assert problems_of(path)[0].question == chats_of(path)[0].messages[0]["content"] == text


@pytest.mark.parametrize("read", [problems_of, chats_of])
def test_one_row_in_a_hundred_may_lack_an_answer(save, caplog, read):
    good, bad = [{"question": f"Q{n}", "answer": n} for n in range(197)], [{"question": "Q", "answer": ""}] * 2
    kept = [each for each in read(save(*bad, *good, good[0])) if each.messages]
    assert len(kept) == 198 and re.search(r"no answer: 2 of the 200 in .* \(a.jsonl:1, a.jsonl:2\)", caplog.text)
    with pytest.raises(UserError, match=r"a.jsonl:1: the row has no answer.* 2 of the 199 .*over the 1%"):
        read(save(*bad, *good))


@pytest.mark.parametrize("read", [problems_of, chats_of])
@pytest.mark.parametrize(
    "flag", [{"label": False}, {"label": 0}, {"kto_tag": "False"}, {"train": False}, {"weight": 0}]
)
def test_a_row_that_says_so_is_not_trained_on(save, caplog, read, flag):
    path = save(
        {"prompt": "Q", "completion": "5"} | flag, {"prompt": "Q", "completion": "4"} | dict.fromkeys(flag, True)
    )
    assert [each.origin for each in read(path) if each.messages] == ["a.jsonl:2"]
    assert "Rows not to train on: 1 of the 2" in caplog.text


@pytest.mark.parametrize("column", ["story", "input", "label", "system", "weight"])
def test_the_column_that_is_named_as_the_answer_is_nothing_else(save, column):
    path = save({"prompt": "Q", "completion": "A", column: "0"})
    [problem] = problems_of(path, answer_column=column)
    assert (turns(problem.messages()), problem.answer) == (["user: Q"], "0")
    assert turns(Corpus(str(path), ChatColumns(None, column), split="train")[0].messages) == ["user: Q", "assistant: 0"]


def test_what_only_looks_like_a_flag(save):
    assert problems_of(save({"question": "Q", "label": False}))[0].answer == "false"
    assert chats_of(save({"input": "Q", "output": "bad", "label": 0, "loss": 0.0}))[0].messages
    assert len(load_problems(str(save({"question": "Q", "answer": 1, "train": False})), split="test")) == 1


@pytest.mark.parametrize("flag", [{"train": False}, {"loss": "false"}, {"weight": 0.0}, {"masked": True}])
def test_a_reply_that_says_so_is_context(save, flag):
    chats = chats_of(save({"messages": [ASKED, SAID | flag, ASKED, SAID]}, {"messages": [ASKED, SAID | flag]}))
    assert [turns(chat.messages) for chat in chats] == [["user: Q", "[assistant: A]", "user: Q", "assistant: A"], []]


def test_reasoning_in_a_column_or_a_part(save, caplog):
    def reasoning(row, **options):
        return chats_of(save(row), **options)[0].messages[-1].get("reasoning_content")

    pair = {"prompt": "Q", "response": "A"}
    assert reasoning(pair | {"Complex_CoT": "R"}) == reasoning(pair | {"thinking": "<think>R</think>"}) == "R"
    parts = [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]
    assert reasoning({"messages": [ASKED, SAID | {"content": parts}]}) == "R"
    assert reasoning(pair | {"reasoning": "off"}) is None
    assert reasoning(pair | {"rationale": "R"}, reasons=False) is None and "not used: 'rationale'" in caplog.text


def test_tools_and_calls(save):
    call = {"name": "f", "arguments": {"x": 1}}
    [chat] = chats_of(save({"query": "Q", "answers": json.dumps([call]), "tools": json.dumps(TOOLS)}))
    assert (chat.tools, chat.messages[1]["tool_calls"]) == (TOOLS, [{"type": "function", "function": call}])
    assert problems_of(save({"question": "Q", "answer": 1, "functions": [TOOL]}))[0].tools == TOOLS
    assert problems_of(save({"question": "Q", "answer": 1, "tools": ["saw"]}))[0].tools is None
    with pytest.raises(UserError, match="the call of f has 'kwargs' and no arguments"):
        chats_of(save({"messages": [ASKED, SAID | {"tool_calls": [{"name": "f", "kwargs": {"x": 1}}]}]}))


def test_a_tool_in_parquet_has_only_its_own_arguments(tmp_path):
    tools = [{"name": "f", "parameters": {name: {"type": "number"}}} for name in "xy"]
    rows = [{"question": "Q", "answer": 1, "tools": [tool]} for tool in tools]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [problem.tools for problem in problems_of(tmp_path / "a.parquet")] == [[tool] for tool in tools]


def test_a_chosen_conversation_does_not_repeat_its_prompt(save):
    [chat] = chats_of(save({"prompt": "Q", "chosen": [ASKED, SAID], "rejected": [ASKED, SAID]}))
    assert turns(chat.messages) == ["user: Q", "assistant: A"]


@pytest.mark.parametrize("read", [problems_of, chats_of])
def test_unused_columns_are_named(save, caplog, read):
    read(save({"question": "Q", "context": "P", "answer": 1, "notes": None}))
    assert "not used" not in caplog.text
    read(
        save(
            {"question": "Q", "answer": 1}, {"question": "Q", "hint": "H", "reward_model": {"ground_truth": 1, "n": 2}}
        )
    )
    assert "columns not used: 'hint', 'reward_model.n'." in caplog.text


@pytest.mark.parametrize(
    ("template", "question"),
    [
        ("{title}: {{ meta.n }} {{First Name}}", "T: 3 Al"),
        (r"{title} \boxed{} \boxed{answer} \boxed{{answer}} \frac{a}{b} x^{n} \{y\} {1, 2} { z }", None),
        (r'{title} {"key": 1} $x \neq 0$', None),
        (r"{title}\n\n{title}\nGo", "T\n\nT\nGo"),
        (r"\sqrt{ {meta.n} } \sqrt{{{meta.n}}}", r"\sqrt{ 3 } \sqrt{3}"),
        ("{tricky}", r"{title} \n \1 {{ answer }}"),
    ],
)
def test_a_template_builds_the_question(save, template, question):
    row = {"title": "T", "meta": {"n": 3.0}, "first_name": "Al", "tricky": r"{title} \n \1 {{ answer }}"}
    path = save(row | {"context": "P", "system": "S", "answer": 1})
    expected = ["system: S", f"user: {question or template.replace('{title}', 'T')}"]
    assert turns(problems_of(path, prompt=template)[0].messages()) == expected
    assert turns(chats_of(path, template)[0].messages)[:2] == expected


def test_a_template_and_choices(save):
    path = save(CHOICES["mmlu"])
    for template, question, answer in [("{question}\n\n{choices}", LETTERED, "C"), ("{question}", "Prime?", "7")]:
        assert [(each.question, each.answer) for each in problems_of(path, prompt=template)] == [(question, answer)]
        assert [each["content"] for each in chats_of(path, template)[0].messages] == [question, answer]
    assert problems_of(save(CHOICES["winogrande"]), prompt="1. {option1} 2. {option2} 3. {option3}")[0].answer == "3"


def test_a_template_must_name_columns_that_exist(save):
    path = save({"title": "T", "answer": 1})
    with pytest.raises(UserError, match=r"a.jsonl:1: no column 'titel', which data.prompt names. There are 'title'"):
        problems_of(path, prompt="{titel}")
    with pytest.raises(UserError, match=r"data\.prompt names no column"):
        problems_of(path, prompt="$title")
