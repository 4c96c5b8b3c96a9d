"""The oracle is each real chat template: what it writes for some calls must read as those calls."""

import json
import random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import maxqwen
from maxqwen.chat.tool_calls import MalformedCall, split_calls
from maxqwen.data.columns import Problem
from maxqwen.engine import Sampling
from maxqwen.rl.rollouts import Rollouts
from tests.rl.scripted import ScriptedEngine, config_with, tasks_for

PIECES = ["007", "true", "None", "1.5", "[1]", "{}", "\n", "\n\n", "    ", "\t", "é漢🙂", '"', "\\n", "<", ">", "a b"]
TAGS = [
    "<tool_call>x",
    "</tool_call>x",
    "</parameter>x",
    "</function>x",
    "\n<parameter=other>",
    "\n<parameter=p0>",
    "</think>",
    "<think>",
]


def text(rng):
    return "".join(rng.choices(PIECES + TAGS, k=rng.randrange(5)))


KINDS = [
    ({"type": "string"}, text),
    ({"type": "integer"}, lambda rng: rng.choice([0, -7, 10**30])),
    ({"type": "number"}, lambda rng: rng.choice([2, 2.0, -0.25, 1e-9, 1e30])),
    ({"type": "boolean"}, lambda rng: rng.random() < 0.5),
    ({"type": "array"}, lambda rng: [text(rng), None, True, [1.5]][: rng.randrange(5)]),
    ({"type": "object"}, lambda rng: {text(rng): {"a": False, "b": text(rng)}}),
    ({"type": ["integer", "null"]}, lambda rng: rng.choice([None, 3])),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, lambda rng: rng.choice([None, "007", "5", "true", '"a"'])),
    ({"enum": ["1", "true"]}, lambda rng: rng.choice(["1", "true"])),
    ({"enum": [1, 2]}, lambda rng: rng.choice([1, 2])),
    ({"$ref": "#/$defs/Code"}, lambda rng: "12"),
    ({"description": "Anything"}, lambda rng: rng.choice([1, False, "a b", [1]])),
]


def schema(name, **properties):
    parameters = {"type": "object", "properties": properties, "$defs": {"Code": {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def drawn(rng):
    tools, calls = [], []
    for number in range(rng.randrange(4)):
        kinds = {f"p{n}": rng.choice(KINDS) for n in range(rng.randrange(5))}
        tools.append(schema(f"ns.tool-{number}", **{key: kind for key, (kind, _) in kinds.items()}))
        calls.append({"name": f"ns.tool-{number}", "arguments": {key: draw(rng) for key, (_, draw) in kinds.items()}})
    return tools, calls


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6"])
def test_calls_come_back_from_each_real_template(test_data, name):
    template = (test_data / f"chat_templates/{name}.jinja").read_text()
    rng = random.Random(0)
    for _ in range(300):
        tools, calls = drawn(rng)
        reasoning = rng.choice(["", "Why", '<tool_call>\n{"name": "decoy"}\n</tool_call>'])
        said = {
            "role": "assistant",
            "reasoning_content": reasoning,
            "content": rng.choice(["", "I use `<tool_call>`."]),
        }
        messages = [{"role": "user", "content": "?"}, said | {"tool_calls": [{"function": call} for call in calls]}]
        options = {"chat_template": template, "tools": tools, "enable_thinking": bool(reasoning)}
        [prompt], _ = render_jinja_template([messages[:1]], add_generation_prompt=True, **options)
        [whole], _ = render_jinja_template([messages], **options)
        written = whole.removeprefix(prompt).removesuffix("<|im_end|>\n")
        reply = maxqwen.parse_reply(written, tools=tools, reasoning_prefilled=prompt.endswith("<think>\n"))
        # As JSON, since 1 == 1.0 == True.
        assert json.dumps([call._asdict() for call in reply.tool_calls]) == json.dumps(calls), written
        assert reply.reasoning == reasoning and reply.content.startswith(said["content"])
        # Cut off anywhere, it gives some of the first calls, and never one with less than its whole arguments.
        cut = maxqwen.parse_reply(written[: rng.randint(0, len(written))], tools, reply.reasoning_prefilled)
        assert cut.tool_calls == reply.tool_calls[: len(cut.tool_calls)], cut


TOOLS = [schema("f", n={"type": "integer"}, s={"type": "string"})]


def tagged(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        (tagged("<parameter=n>\n1\n<parameter=s>\n2\n"), {"n": 1, "s": "2"}),
        (tagged("<parameter=n> 1 </parameter><parameter=s> 2 </parameter>"), {"n": 1, "s": " 2 "}),
        (tagged("<parameter=s>\n\n  x\n\n</parameter>\n"), {"s": "\n  x\n"}),
        (tagged("<parameter=n>\n3.0\n</parameter>\n<parameter=other>\n3\n</parameter>\n"), {"n": 3, "other": "3"}),
        *[(tagged(f"<parameter=n>\n{value}\n</parameter>\n"), {"n": value}) for value in ("x", "1.5", "true", "NaN")],
        ("<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter></tool_call>", {"n": 1}),
        ("Now: <tool_call><function=f></function>", {}),
        ('<tool_call>{"name": "f"}', {}),
        ('<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}</tool_call>', {"n": 1}),
        ('<tool_call>{"name": "f", "arguments": {"n": "1", "s": "1\n"}}</tool_call>', {"n": 1, "s": "1\n"}),
    ],
)
def test_what_models_get_slightly_wrong_is_read(written, arguments):
    assert repr(maxqwen.parse_reply(written, TOOLS).tool_calls) == repr([maxqwen.ToolCall("f", arguments)])
    assert maxqwen.parse_reply(f"{written}\n{tagged('')}", TOOLS).tool_calls == [("f", arguments), ("f", {})]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("f(n=1)", "<function=NAME> or a JSON object was expected"),
        ("{'name': 'f'}", "not valid JSON"),
        ('{"arguments": {}}', 'needs a "name"'),
        ('{"name": "f", "arguments": [1]}', "an object"),
        ('{"name": "f", "arguments": {"n": 1e999}}', "Out of range"),
        ('{"name": "f", "arguments": {"s": "\\ud800"}}', "surrogates"),
        ('{"name": "f"} and more', "</tool_call> was expected"),
        ("<function=f>n=1</function>", "<parameter=NAME> or </function> was expected"),
        ("<function=f><parameter=n>1</parameter><parameter=n>2</parameter></function>", "n twice"),
        pytest.param('{"a": ' * 100_000, "recursion", id="deep"),
    ],
)
def test_a_malformed_call_has_a_reason_and_spares_the_next(body, reason):
    written = f"<tool_call>\n{body}\n</tool_call>"
    bad, _, good = split_calls(f"{written}\n{tagged('')}", TOOLS)
    assert isinstance(bad, MalformedCall) and bad.text == written and reason in bad.reason
    assert good == ("f", {})


@pytest.mark.parametrize(
    "parameters",
    [None, [], {"properties": 3}, {"properties": {"n": 3}}, {"properties": {"n": {"$ref": "#/properties/n"}}}],
)
def test_a_broken_schema_loses_no_call(parameters):
    [call] = maxqwen.parse_reply(
        tagged("<parameter=n>x</parameter>"), [{"name": "f", "parameters": parameters}]
    ).tool_calls
    assert call == ("f", {"n": "x"})


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="list of JSON schemas"):
        maxqwen.parse_reply("", tools=[len])
    with pytest.raises(ValueError, match="takes a reply's text"):
        maxqwen.parse_reply(None)


def test_an_environments_tools_give_its_replies_their_types():
    class Task:
        tools = TOOLS

        def reset(self, task):
            return [{"role": "user", "content": "?"}]

        def step(self, reply):
            return maxqwen.StepResult(info=reply.tool_calls[0].arguments)

    engine = ScriptedEngine(lambda *_: "</think>" + tagged("<parameter=n>\n7\n<parameter=s>\n7\n") + "<|im_end|>")
    [[episode]] = Rollouts(engine, tasks_for(config_with(), code=Task)).play(
        [Problem("", "", "", {})], 1, Sampling(99), (0,)
    )
    assert episode.info == {"n": 7, "s": "7"}
