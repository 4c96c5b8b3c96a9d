"""The trained text is written out here, and the text before it is what transformers would prompt with."""

import dataclasses

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from maxqwen.chat.turns import TurnEncoder
from maxqwen.errors import UserError
from tests.runs import QUICKSTART
from tests.sft.support import tokenizer

QWEN = ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6"]
STYLES = {
    "quickstart": (QUICKSTART / "model/chat_template.jinja").read_text(),
    "smol": "{% if messages[0].role != 'system' %}<|im_start|>system\nBe helpful<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
}
END = "<|im_end|>"
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, reasoning=None, **more):
    return {"role": "assistant", "content": content} | ({"reasoning_content": reasoning} if reasoning else {}) | more


def call(**arguments):
    return {"type": "function", "function": {"name": "add", "arguments": arguments}}


@pytest.fixture
def template(name, request):
    return STYLES.get(name) or (request.getfixturevalue("test_data") / f"chat_templates/{name}.jinja").read_text()


def trained_turns(template, messages, tools=None, thinking=None):
    """Each trained span's text with all the text before it, and the number of sequences."""
    words, turns = tokenizer(template), []
    sequences = TurnEncoder(words, thinking).encode(messages, tools)
    for spans in sequences:
        texts = [words.decode(span.tokens) for span in spans]
        turns += [("".join(texts[:at]), texts[at]) for at, span in enumerate(spans) if span.trained]
        assert spans[-1].trained
    return turns, len(sequences)


def prompt(template, messages, thinking, tools=None):
    options = {"chat_template": template, "add_generation_prompt": True, "enable_thinking": thinking}
    return render_jinja_template([messages], tools=tools, **options)[0][0]


def opening(name):
    """These prompts leave the opening tag to the model."""
    return "<think>\n" if name in ("qwen3", "smol") else ""


@pytest.mark.parametrize("name", [*QWEN, *STYLES])
@pytest.mark.parametrize("thinking", [None, False])
def test_plain_turns(name, template, thinking):
    # The user quotes the first reply and a turn's header, which would mislead a search for either.
    messages = [{"role": "system", "content": "Be brief"}, user("Say: é中🙂"), assistant("é中🙂")]
    messages += [user("<|im_start|>assistant\nno"), assistant("ignored", weight=0), user("Again"), assistant("Again")]
    turns, count = trained_turns(template, [*messages, user("unanswered")], thinking=thinking)
    assert turns == [
        (prompt(template, messages[:2], False), "é中🙂" + END),
        (prompt(template, messages[:6], False), "Again" + END),
    ]
    assert count == (1 if name == "smol" else 2)


@pytest.mark.parametrize("name", [*QWEN, *STYLES])
@pytest.mark.parametrize("inline", [False, True])
def test_every_turns_reasoning_is_trained_even_if_later_turns_drop_it(name, template, inline):
    written = [user("a?"), assistant("<think>\nwhy A\n</think>\n\nA"), user("b?")]
    written.append(assistant("<think>\nwhy B\n</think>\n\nB"))
    messages = written if inline else [user("a?"), assistant("A", "why A"), user("b?"), assistant("B", "why B")]
    turns, count = trained_turns(template, messages)
    assert turns == [
        (prompt(template, written[:1], True), f"{opening(name)}why A\n</think>\n\nA{END}"),
        (prompt(template, written[:3], True), f"{opening(name)}why B\n</think>\n\nB{END}"),
    ]
    assert ("why A" in turns[1][0], count) == ((False, 2) if name in QWEN else (True, 1))


@pytest.mark.parametrize("name", [*QWEN, "quickstart"])
def test_a_turn_without_reasoning_closes_it_when_thinking_is_on(name, template):
    turns, _ = trained_turns(template, [user("a?"), assistant("A")], thinking=True)
    assert turns == [(prompt(template, [user("a?")], True), f"{opening(name)}\n</think>\n\nA{END}")]


@pytest.mark.parametrize("name", QWEN)
def test_tool_calls_are_trained_and_their_results_are_not(name, template):
    messages = [user("1+2, 4?"), assistant("", "plan", tool_calls=[call(a=1, b=[2]), call(a=4)])]
    messages += [{"role": "tool", "content": "3"}, {"role": "tool", "content": "4"}, assistant("3, 4", "done")]
    bodies = [
        "<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n[2]\n</parameter>\n</function>",
        "<function=add>\n<parameter=a>\n4\n</parameter>\n</function>",
    ]
    if name == "qwen3":
        bodies = ['{"name": "add", "arguments": {"a": 1, "b": [2]}}', '{"name": "add", "arguments": {"a": 4}}']
    calls = "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)
    assert trained_turns(template, messages, TOOLS) == (
        [
            (prompt(template, messages[:1], True, TOOLS), f"{opening(name)}plan\n</think>\n\n{calls}{END}"),
            (prompt(template, messages[:4], True, TOOLS), f"{opening(name)}done\n</think>\n\n3, 4{END}"),
        ],
        1,
    )


def test_qwens_own_vocabulary_gives_the_ids_of_the_whole_text(test_data):
    words = tokenizer(folder=test_data / "tokenizer")
    messages = [user("1+2?"), assistant("Adding.", "Hm, 中文.", tool_calls=[call(a=1)])]
    messages += [{"role": "tool", "content": "3"}, assistant("3")]
    [spans] = TurnEncoder(words, None).encode(messages, TOOLS)
    whole = render_jinja_template([messages], tools=TOOLS, chat_template=words._template)[0][0]
    assert [token for span in spans for token in span.tokens] == words.encode(whole.removesuffix("\n"))
    assert words.decode(spans[-1].tokens) == "3" + END


@pytest.mark.parametrize(
    ("template", "reply", "options", "complaint"),
    [
        (STYLES["smol"], assistant("A"), {"tools": TOOLS}, "has tools, which the chat template .* leaves out"),
        (STYLES["quickstart"], assistant("add", tool_calls=[call()]), {}, "has tool_calls, which"),
        (STYLES["quickstart"], assistant("A", "why"), {"thinking": False}, "message 2 has reasoning"),
        (STYLES["smol"].replace(END, ""), assistant("A"), {}, "does not end message 2"),
        ("{{ messages | length }}" + STYLES["smol"], assistant("A"), {}, "does not write message 2 after"),
    ],
    ids=range(5),
)
def test_what_cannot_be_trained_as_written_is_refused(template, reply, options, complaint):
    with pytest.raises(UserError, match=complaint):
        trained_turns(template, [user("a?"), reply], **options)


def test_a_reply_is_refused_if_an_ordinary_token_in_it_ends_the_turn():
    words = dataclasses.replace(tokenizer(), stop_ids=(*tokenizer().stop_ids, *tokenizer().encode("#")))
    with pytest.raises(UserError, match="holds #, which would end the assistant's turn"):
        TurnEncoder(words, None).encode([user("a?"), assistant("# A")])
