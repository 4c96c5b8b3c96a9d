"""Episodes are played by the real player, with an engine that says what a test tells it to."""

import asyncio
import enum
import functools
import json
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import psutil
import pydantic
import pytest
from transformers.utils import get_json_schema

import maxqwen
from maxqwen.data.columns import Problem
from maxqwen.engine import Sampling
from maxqwen.rl.rollouts import Rollouts
from tests.rl.scripted import ScriptedEngine, config_with, tasks_for, tokenizer_of

SERVER = [sys.executable, Path(__file__).with_name("mcp_server.py")]


def call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def played(environment, *replies, rows=({"question": "?"},), tokenizer=None):
    """The episodes, each of which gives these replies in turn, and the engine."""
    tokenizer = tokenizer or tokenizer_of()

    def reply(request, _):
        turn = tokenizer.decode(request.prompt).count("<|im_start|>assistant") - 1
        return f"Hm.\n</think>\n\n{replies[turn]}<|im_end|>"

    engine = ScriptedEngine(reply, tokenizer)
    tasks = tasks_for(config_with("data.thinking=true"), tokenizer, environment)
    groups = Rollouts(engine, tasks).play([Problem("", "", "test", row) for row in rows], 1, Sampling(999), (0,))
    return [episode for [episode] in groups], engine


def results(tools, *calls, **options):
    """What the model is told of one reply's calls."""
    seen = []
    environment = maxqwen.tool_environment(tools, lambda reply, task, messages: seen.extend(messages) or 1, **options)
    [episode], _ = played(environment, "\n".join(calls), "Done.")
    assert episode.failure is None and episode.rewards == {"reward": 1}
    told = [message for message in seen if message["role"] == "tool"]
    assert [message["is_error"] for message in told] == [message["content"].startswith("Error: ") for message in told]
    return [message["content"] for message in told]


def unused(reply, task):
    return 0


def repeat(text: str, times: int):
    """Repeats a text.

    Args:
        text: what to
            repeat.
        times: how often.
    """
    return text * times


def test_a_schema_is_the_one_that_transformers_makes():
    assert maxqwen.tool_environment([repeat], unused).tools == [get_json_schema(repeat)]


def test_arguments_reach_a_function_as_its_own_types_and_its_secrets_stay_hidden():
    class Point(pydantic.BaseModel):
        x: int

    class Unit(enum.Enum):
        ONE = "1"

    def draw(at: Point, unit: Unit, json: "tuple[int, int]", key, *, mode: Literal["a", "b"] = "a", task):
        return repr([at, unit.name, json, key, mode, task])

    def scale(by: Annotated[int, pydantic.Field(gt=0, description="Why")], of: int = pydantic.Field(3), task: str = ""):
        return {"é": np.array([by * of]), "task": task}

    tools = [functools.partial(draw, key="hunter2"), scale]
    drawing, scaling = (tool["function"]["parameters"] for tool in maxqwen.tool_environment(tools, unused).tools)
    assert list(drawing["properties"]) == ["at", "unit", "json", "mode"] and "hunter2" not in json.dumps(drawing)
    assert scaling["properties"]["by"] == {"type": "integer", "exclusiveMinimum": 0, "description": "Why"}
    good = {"at": '{"x": 1}', "unit": 1, "json": "[2, 3]"}
    drawn, scaled, forged = results(
        tools, call("draw", **good), call("scale", by=2, task=5), call("draw", **good, key=1, task=1)
    )
    assert drawn == "[Point(x=1), 'ONE', (2, 3), 'hunter2', 'a', {'question': '?'}]"
    assert scaled == '{"é":[6],"task":"5"}'
    assert "key: Extra inputs" in forged and "task: Extra inputs" in forged


def test_dependent_calls_make_one_sample_under_the_real_template_and_the_reward_sees_them(test_data):
    def look_up(key: str, *, task) -> str:
        task["asked"] = [*task.get("asked", []), key]
        return task["records"][key]

    seen = []

    async def judge(reply, task, messages):
        seen.extend(messages)
        return {"correct": reply.content == task["records"][task["asked"][-1]]}

    environment = maxqwen.tool_environment([look_up], judge, system="Be brief.")
    tokenizer = tokenizer_of(test_data / "tokenizer")
    replies = [call("look_up", key="007"), call("look_up", key="true"), "<|x|>"]
    row = {"question": "?", "records": {"007": "true", "true": "<|x|>"}}
    [episode], _ = played(environment, *replies, rows=[row], tokenizer=tokenizer)
    assert episode.rewards == {"correct": 1}
    assert [message["role"] for message in seen] == ["system", "user", *["assistant", "tool"] * 2, "assistant"]
    assert seen[2]["tool_calls"] == [("look_up", {"key": "007"})] and seen[3]["content"] == "true"
    [sample] = episode.samples
    text = tokenizer.decode(sample.tokens)
    assert json.dumps(environment.tools[0]) in text and "<tool_response>\ntrue\n</tool_response>" in text
    assert tokenizer.decode(sample.tokens[sample.scored]) == "".join(f"Hm.\n</think>\n\n{r}<|im_end|>" for r in replies)


def test_the_calls_of_all_episodes_run_side_by_side():
    barrier = threading.Barrier(3 * 40, timeout=20)  # more than any default pool has threads

    def wait():
        barrier.wait()

    environment = maxqwen.tool_environment(
        [wait], lambda reply, task, messages: sum(m.get("is_error", 0) for m in messages)
    )
    episodes, _ = played(environment, call("wait") * 3, "Done.", rows=[{"question": "?"}] * 40)
    assert [episode.rewards for episode in episodes] == [{"reward": 0}] * 40 and not barrier.broken


def test_whatever_goes_wrong_with_a_call_is_told_to_the_model_in_order(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "sk-0123456789abcdef")
    errors = [KeyError("sk-0123456789abcdef"), SystemExit(3), StopIteration(), TimeoutError("its own")]
    release = threading.Event()

    def fail(number: int):
        raise errors[number]

    def hang():
        release.wait(60)

    async def sleep():
        await asyncio.sleep(60)

    expected = {
        call("hang"): "no result within 0.5 seconds",
        call("sleep"): "no result within 0.5 seconds",
        call("fail", number=0): "Error: KeyError: '***'",
        call("fail", number=1): "SystemExit: 3",
        call("fail", number=2): "StopIteration",
        call("fail", number=3): "TimeoutError: its own",
        call("repeat", times="x"): "text: Field required; times: Input should be a valid integer",
        call("other"): "no tool other. The tools are: repeat, fail, hang, sleep",
        "<tool_call>\nrepeat(1)\n</tool_call>": "cannot be read",
        '<tool_call>{"name": "repeat", "arguments": {"text": 7, "times": 2}}</tool_call>': "77",
        call("repeat", text="a", times=1): "at most 10 calls",
        "<tool_call>\n<function=repeat>\n<parameter=text>\na": "cut off",
    }
    told = results([repeat, fail, hang, sleep], *expected, timeout=0.5, max_calls=10)
    release.set()
    assert all(part in text for part, text in zip(expected.values(), told, strict=True)), told


def test_a_long_result_keeps_its_ends():
    def read():
        return "\udc80bc" + "-" * 5000 + "yz"

    calls = call("read"), call("repeat", text="a", times=5)
    assert results([read, repeat], *calls, max_result_chars=5) == ["?bc\n[5,000 characters are left out]\nyz", "aaaaa"]


def test_a_template_that_hides_the_tools_gets_one_warning(caplog, test_data):
    environment = maxqwen.tool_environment([repeat], unused)
    played(environment, "No.", tokenizer=tokenizer_of(test_data / "tokenizer"))
    played(environment, "No.", rows=[{"question": "A?"}, {"question": "B?"}])
    assert caplog.text.count("does not show the task's tools") == 1


def test_a_tool_that_is_unavailable_fails_the_episode():
    def search():
        raise maxqwen.ToolUnavailable("the index is down")

    [episode], _ = played(maxqwen.tool_environment([search], unused), call("search"))
    assert "the index is down" in episode.failure


def test_the_prompt_is_one_column_or_what_a_function_makes():
    def close_enough(reply, task, tolerance=0.5):
        return tolerance

    rows = [{"prompt": [{"role": "user", "content": "A?"}], "context": "secret"}, {"city": "B"}]
    first, second = played(maxqwen.tool_environment([repeat], close_enough), "No.", rows=rows)[0]
    assert first.prompt.startswith("<|im_start|>user\nA?<|im_end|>") and first.rewards == {"close_enough": 0.5}
    assert "give tool_environment a prompt=" in second.failure
    environment = maxqwen.tool_environment([repeat], unused, prompt=lambda task: f"In {task['city']}?")
    assert "user\nIn B?<" in played(environment, "No.", rows=rows[1:])[0][0].prompt


def spread(*terms): ...
def locked(lock: threading.Thread): ...
def undefined(x: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("tools", "options", "complaint"),
    [
        (repeat, {}, "a list of tools"),
        ([], {}, "a list of tools"),
        ([lambda: 1], {}, "a function with a name"),
        ([repeat, repeat], {}, "two tools are called repeat"),
        ([spread], {}, r"spread has no JSON schema: its parameter \*terms"),
        ([locked], {}, "locked has no JSON schema: .*Thread"),
        ([undefined], {}, "undefined has no JSON schema: .*Missing"),
        ([repeat], {"reward": lambda reply: 1}, r"takes \(reply, task\)"),
        ([repeat], {"prompt": "Hi"}, "prompt is a function"),
        ([repeat], {"max_result_chars": 0}, "max_result_chars"),
    ],
)
def test_bad_input_is_named(tools, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        maxqwen.tool_environment(tools, **{"reward": unused} | options)


def check_server(server):
    """Returns the server's process."""
    calls = call("repeat", text="007", times=2), call("repeat", text="a", times=-1), call("repeat")
    twice, backwards, empty, first, second = results(server, *calls, call("meet"), call("meet"))
    assert twice == "007007" and first == second
    assert backwards.startswith("Error: ") and "not backwards" in backwards and "Field required" in empty
    return psutil.Process(int(first))


def check_gone(server):
    [episode], _ = played(maxqwen.tool_environment(server, unused), call("repeat", text="a"))
    assert "MCP server" in episode.failure


@pytest.mark.slow
def test_an_mcp_server_over_stdio_gives_tools_and_ends_with_its_connection():
    with maxqwen.MCPTools(SERVER) as server:
        assert {tool.name: tool.description for tool in server}["repeat"] == "Repeats a text."
        process = check_server(server)
        assert results(server, call("meet"), timeout=0.2) == ["Error: no result within 0.2 seconds"]
        assert results(server, call("repeat", text="a")) == ["a"]
    assert not process.is_running()
    check_gone(server)


@pytest.mark.slow
def test_an_mcp_server_over_http_gives_tools_and_its_death_fails_episodes():
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    with listener:
        process = subprocess.Popen([*SERVER, str(listener.fileno())], pass_fds=[listener.fileno()])
    try:
        with maxqwen.MCPTools(url, ["meet"]) as server:
            assert [tool.name for tool in server] == ["meet"]
        with pytest.raises(ValueError, match="no tool 'other', only repeat, meet"):
            maxqwen.MCPTools(url, ["other"])
        with maxqwen.MCPTools(url) as server:
            assert check_server(server).pid == process.pid
            process.kill()
            process.wait()
            check_gone(server)
    finally:
        process.kill()
        process.wait()


def test_a_stdio_server_that_dies_fails_episodes():
    with maxqwen.MCPTools(SERVER) as server:
        check_server(server).kill()
        check_gone(server)


@pytest.mark.slow
def test_a_server_that_cannot_be_used_is_named_and_leaves_no_process():
    before = set(psutil.Process().children())
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for server, complaint in [
            ("python server.py", "a URL, a command such as"),
            (["./no-such-server"], "No such file"),
            ([sys.executable, "-c", "pass"], "cannot be used: Connection closed"),
            ([sys.executable, "-c", "import time; time.sleep(60)"], "did not answer within 2 seconds"),
            (f"http://127.0.0.1:{unheard.getsockname()[1]}/mcp", "cannot be used"),
        ]:
            with pytest.raises(ValueError, match=complaint):
                maxqwen.MCPTools(server, timeout=2)
    assert set(psutil.Process().children()) == before
