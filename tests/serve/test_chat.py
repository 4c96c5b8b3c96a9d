import io
import shutil
import signal
import sys

import jax
import numpy as np
import pytest

from maxqwen.chat import Renderer
from maxqwen.cli import chat
from maxqwen.cli.model_options import engine_from_options, model_parser
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.engine import Request, Sampling, generate
from maxqwen.errors import UserError
from maxqwen.layers.weight import named_weights
from maxqwen.train.checkpoints import Checkpoints
from maxqwen.train.run_folder import mark_export_current, mark_export_outdated, write_config
from maxqwen.weights.origin import Origin
from tests.hub_stand_in import hub  # noqa: F401
from tests.models import GOLDENS, load
from tests.runs import run
from tests.serve.servers import LIMITS, MESSAGES, MODEL, QUESTION, fresh_engine, local


def greedy(messages):
    engine, tokenizer = local()
    request = Request(0, tokenizer.encode(tokenizer.render(messages)), 1, Sampling(48, 0), (0,))
    return tokenizer.decode(generate(engine, [request])[0][0].tokens[:-1]).split("\n</think>\n\n")


@pytest.fixture
def talk(monkeypatch, capsys):
    """Runs the command on the shared engine, and keeps the prompts that it is given."""

    def talk(*arguments, lines=None, terminal=False):
        if lines is not None:
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\n".join(lines))))
            monkeypatch.setattr(sys.stdin, "isatty", lambda: terminal)
        chat.main([MODEL, *LIMITS, "--temperature=0", *arguments])
        return capsys.readouterr()

    talk.engine, talk.prompts, tokenizer = fresh_engine(), [], local()[1]
    submit = talk.engine.submit
    talk.engine.submit = lambda asked: talk.prompts.append(tokenizer.decode(asked[0].prompt)) or submit(asked)
    monkeypatch.setattr(chat, "engine_from_options", lambda *_: (talk.engine, tokenizer))
    monkeypatch.setattr(chat, "configure_jax", lambda: None)
    return talk


def test_a_reply_is_printed_while_it_is_sampled_with_its_reasoning_on_stderr(talk, capsys):
    step, printed = talk.engine.step, []
    talk.engine.step = lambda most: printed.append(capsys.readouterr()) or step(most)
    printed.append(talk("--prompt", QUESTION))
    reasoning, content = greedy(MESSAGES)
    assert "".join(part.out for part in printed) == content + "\n" and content.startswith("<answer>")
    assert "".join(part.err for part in printed) == reasoning + "\n"
    assert sum(bool(part.err) for part in printed) > 5


def test_a_conversation_is_kept_until_it_is_cleared_and_survives_bad_lines(talk):
    lines = [b"a", b"", b"\xff", b"too long " * 50, b"b", b"/clear", b"c"]
    out = talk("--system=s", "--no-thinking", "--max-new-tokens=2", lines=lines, terminal=True).out
    system, reply = (
        {"role": "system", "content": "s"},
        {"role": "assistant", "content": out[2 : out.index("\n> ")].strip()},
    )
    a, b, c = ({"role": "user", "content": text} for text in "abc")
    wanted = [[system, a], [system, a, reply, b], [system, c]]
    assert talk.prompts == [local()[1].render(messages, thinking=False) for messages in wanted]
    with pytest.raises(UserError, match="--max-prompt-tokens is 48"):
        talk(lines=lines[3:])


def test_ctrl_c_ends_the_reply_and_not_the_conversation(talk):
    step = talk.engine.step

    def interrupted_once(most):
        talk.engine.step = step
        signal.raise_signal(signal.SIGINT)
        return step(most)

    talk.engine.step = interrupted_once
    assert greedy(MESSAGES)[1] in talk(lines=[b"a", QUESTION.encode()], terminal=True).out
    assert talk.prompts[1] == local()[1].render(MESSAGES)


@pytest.mark.parametrize("thinking", ["--thinking", "--no-thinking"])
def test_control_codes_do_not_reach_the_terminal(talk, monkeypatch, thinking):
    monkeypatch.setattr(Renderer, "decode", lambda _, ids: "\x1b]0;x\x07\x9b2J\r\x08\x7f\u202eé\t" * len(ids))
    printed = talk("--prompt", QUESTION, "--max-new-tokens=1", thinking)
    assert printed.out + printed.err == r"\x1b]0;x\x07\x9b2J\r\x08\x7f\u202e" + "é\t\n"


def test_a_seed_repeats_a_reply_and_a_bad_option_is_named(talk):
    replies = [talk("--prompt=a", "--temperature=3", "--max-new-tokens=4", f"--seed={n}") for n in (1, 1, 2)]
    assert replies[0] == replies[1] != replies[2]
    for option in ("temperature=-1", "temperature=nan", "top-p=0", "top-k=-1"):
        with pytest.raises(UserError, match=option.partition("=")[0].replace("-", "_")):
            talk("--prompt=a", f"--{option}")


def loaded(name, *options, devices=1):
    arguments = model_parser("", "", 8).parse_args([str(name), f"--tokenizer={MODEL}", *options])
    return engine_from_options(arguments, 1, jax.devices()[:devices])[0].loaded


def assert_same(got, want):
    got, want = named_weights(got), named_weights(jax.tree.map(np.asarray, want).unrolled())
    assert got.keys() == want.keys()
    assert all(np.array_equal(got[name], want[name].astype(got[name].dtype)) for name in want)


def test_a_run_gives_its_export_or_else_its_newest_checkpoint(tmp_path):
    first, config = load("dense"), read_config(Config, "quickstart", [f"model.path={GOLDENS / 'dense'}"])
    write_config(tmp_path, config)
    with pytest.raises(UserError, match="no checkpoint yet"):
        loaded(tmp_path)
    checkpoints, record = Checkpoints(tmp_path), {"identity": Origin(config.model, 0).describe()}
    for step in (9, 10):
        trained = jax.tree.map(lambda x, step=step: jax.device_put(np.asarray(x) + step, x.sharding), first)
        checkpoints.save(step, {"weights": named_weights(trained)}, record, keep=2)
    weights, version = loaded(tmp_path, "--dtype=bfloat16", "--tensor=2", devices=2)
    assert_same(weights, trained)
    assert version == 10 and weights.head.dtype == "bfloat16" and len(weights.head.devices()) == 2
    shutil.copytree(GOLDENS / "dense", tmp_path / "export")
    mark_export_outdated(tmp_path)
    assert loaded(tmp_path)[1] == 10
    mark_export_current(tmp_path)
    assert_same(loaded(tmp_path)[0], first)


def test_a_hub_id_loads(hub):  # noqa: F811
    hub.publish("owner/tiny", {file.name: file.read_bytes() for file in (GOLDENS / "dense").glob("[cm]*")})
    assert_same(loaded("owner/tiny")[0], load("dense"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./no/such/folder"], "no such folder"),
        ([MODEL, "--tensor=3"], "--tensor=3 cannot be laid over 1 device"),
        ([MODEL, "--max-new-tokens=16000000", "--max-prompt-tokens=16000000"], "GiB for weights and 15.3 for caches"),
    ],
)
def test_what_cannot_be_loaded_is_named(monkeypatch, arguments, message):
    monkeypatch.setattr("maxqwen.distributed.devices.host_bytes", lambda: 2**30)
    with pytest.raises(UserError, match=message):
        loaded(*arguments)


@pytest.mark.slow
def test_the_command_answers():
    result = run("chat", MODEL, "--prompt", QUESTION, "--temperature=0", *LIMITS, module="maxqwen")
    assert result.stdout == greedy(MESSAGES)[1] + "\n"
