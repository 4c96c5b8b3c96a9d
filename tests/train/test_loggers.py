import contextlib
import errno
import html
import json
import math
import os
import pty
import re
import subprocess
import sys
import textwrap
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tensorboard import plugin_util
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from maxqwen.errors import RunError
from maxqwen.train import timer
from maxqwen.train.loggers import journal
from maxqwen.train.timer import PhaseTimer
from tests.train.support import logging_to


def run(folder, steps, resume_step, loss):
    with logging_to(folder, total_steps=9, resume_step=resume_step) as log:
        for step in steps:
            log(step, {"loss": loss})
            log.episodes(step, "samples", [{"completion": "a"}])


def lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def board(folder, *, purge=False):
    """Without `purge`, the reader shows every event that is on the disk."""
    return EventAccumulator(str(folder / "tensorboard"), {"tensors": 0}, purge_orphaned_data=purge).Reload()


def assert_logged(folder, losses):
    expected = list(enumerate(losses))
    assert [(line["step"], line["loss"]) for line in lines(folder / "metrics.jsonl")] == expected
    assert [line["step"] for line in lines(folder / "samples.jsonl")] == list(range(len(losses)))
    events = board(folder)
    assert [(event.step, event.value) for event in events.Scalars("loss")] == expected
    assert [event.step for event in events.Tensors("samples/text_summary")] == list(range(len(losses)))


def test_a_step_is_on_disk_when_the_call_returns(tmp_path, capsys):
    values = {"loss": np.float32(0.5), "reward/mean": math.nan, "eval/a b/accuracy": 0.25, "n": 3, "big": -math.inf}
    with logging_to(tmp_path / "new/run", total_steps=9, resume_step=None) as log:
        log(np.int64(0), values)
        assert lines(tmp_path / "new/run/metrics.jsonl") == [{"step": 0, **values, "reward/mean": None, "big": None}]
        events = board(tmp_path / "new/run")
        np.testing.assert_equal({tag: events.Scalars(tag)[0].value for tag in events.Tags()["scalars"]}, values)
    assert capsys.readouterr().out == "step 0/9  reward/mean nan  loss 0.5  eval/a b/accuracy 0.250\n"


def test_resume_never_doubles_a_step(tmp_path):
    run(tmp_path, range(5), None, 1)
    run(tmp_path, range(3, 6), 2, 2)
    assert_logged(tmp_path, [1, 1, 1, 2, 2, 2])
    run(tmp_path, [1], 0, 3)
    assert_logged(tmp_path, [1, 3])
    run(tmp_path, [], 1, 4)
    assert_logged(tmp_path, [1, 3])
    run(tmp_path, [0], None, 5)
    assert_logged(tmp_path, [5])


@pytest.mark.parametrize("cut", [1, 5, 20])
def test_resume_after_a_torn_write(tmp_path, cut):
    run(tmp_path, range(3), None, 1)
    for path in [*tmp_path.glob("*.jsonl"), *tmp_path.glob("tensorboard/*")]:
        path.write_bytes(path.read_bytes()[:-cut])
    run(tmp_path, [2, 3], 1, 2)
    assert_logged(tmp_path, [1, 1, 2, 2])


def test_tensorboard_that_is_already_open_forgets_dropped_steps(tmp_path):
    run(tmp_path, range(5), None, 1)
    events = board(tmp_path, purge=True)
    run(tmp_path, [2], 1, 2)
    assert [(event.step, event.value) for event in events.Reload().Scalars("loss")] == [(0, 1), (1, 1), (2, 2)]


def test_full_disk_is_named_and_loses_nothing(tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run(tmp_path, range(3), None, 1)
    for owner, name, resume_step in ((os, "fsync", 0), (journal.Journal, "append", 2)):
        with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
            patch.setattr(owner, name, no_space)
            run(tmp_path, [3], resume_step, 2)
        assert_logged(tmp_path, [1, 1, 1])


def test_completions_stay_plain_text(tmp_path):
    completion = "</think>\n<answer>**4**</answer>\n\n```\n# a\n</code></pre><img src=x>\n\n[a]: b\n![a](b) &lt; |x|"
    sample = {"completion": completion + "\r# b\x1b[2J\u2028", "reward": np.float32("nan"), "ids": np.arange(2)}
    with logging_to(tmp_path, total_steps=1, resume_step=None) as log:
        log.episodes(1, "eval", [sample] * 9)
    assert lines(tmp_path / "samples.jsonl") == [{"step": 1, **sample, "reward": None, "ids": [0, 1]}] * 9
    (event,) = board(tmp_path).Tensors("eval/text_summary")
    page = plugin_util.markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert set(re.findall(r"<(\w+)", page)) == {"p", "strong", "pre", "code"}
    assert html.unescape(page).count(completion + r"\r# b\x1b[2J\u2028") == 8


def test_a_completion_in_a_warning_or_an_error_cannot_drive_the_terminal():
    script = textwrap.dedent(r"""
        from maxqwen.cli.command import run_command
        from maxqwen.rl.episodes import Episode
        from maxqwen.rl.outages import check_failures
        failed, fine = Episode("a:1", failure="ValueError: \x1b]0;title\x07\r\x9b2J\u202e五"), Episode("a:2")
        run_command(lambda: [check_failures([group]) for group in ([failed, fine], [failed])])
    """)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    warning, error = result.stderr.splitlines()
    assert warning.startswith("warning: ") and error.startswith("error: ")
    assert all(r"ValueError: \x1b]0;title\x07\r\x9b2J\u202e五" in line for line in (warning, error))


def test_log_lines_do_not_tear_the_terminal_display(tmp_path):
    script = textwrap.dedent("""
        import logging, sys
        from maxqwen.config.console import show_log
        from tests.train.support import logging_to
        show_log()
        logging.basicConfig(format="%(message)s")
        with logging_to(sys.argv[1], total_steps=2, resume_step=None) as log:
            log(1, {"loss": 0.5, "eval/[red]/accuracy": 0.25, "eval/b/loss": 0.01234})
            logging.warning("first [/note]")
            logging.getLogger("maxqwen.train").info("second")
            log(2, {"loss": 0.125})
        logging.warning("third")
    """)
    controller, terminal = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "120", "PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=terminal, stderr=terminal, env=environment):
        os.close(terminal)
        output = b""
        with contextlib.suppress(OSError):  # Linux reports the closed terminal as an error.
            while chunk := os.read(controller, 4096):
                output += chunk
    os.close(controller)
    screen = [""]
    for piece in re.split(r"(\x1b\[[\d;?]*[a-zA-Z]|\r?\n|\r)", output.decode()):
        if piece.endswith("\n"):
            screen.append("")
        elif piece == "\x1b[2K":
            screen[-1] = ""
        elif piece == "\x1b[1A":
            screen.pop()
        elif not piece.startswith(("\x1b", "\r")):
            screen[-1] += piece
    shown = "\n".join(line.rstrip() for line in screen if "Logging before flag parsing" not in line)
    expected = (
        r"step 1/2  eval/\[red\]/accuracy 0.250  eval/b/loss 0.01234\n"
        r"first \[/note\]\nsecond\nstep 2/2 .*\nloss 0.125\nthird\n"
    )
    assert re.fullmatch(expected, shown), shown


def test_timer_adds_up_phases(monkeypatch):
    monkeypatch.setattr(timer, "time", types.SimpleNamespace(perf_counter=iter([0, 1, 3, 4, 8, 10]).__next__))
    phases = PhaseTimer()
    with phases("step"):
        for _ in range(2):
            with phases("rollout"):
                pass
    assert phases.pop() == {"time/rollout": 6, "time/step": 10}
    assert phases.pop() == {}


def test_an_empty_list_leaves_only_the_jsonl_files(tmp_path):
    with logging_to(tmp_path, []) as log:
        log(1, {"loss": 1})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["metrics.jsonl", "samples.jsonl"]


def test_loggers_that_fail_warn_once_each_and_the_record_goes_on(tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("a file where its folder should be")
    with open(os.devnull, "w") as closed:
        pass
    with contextlib.redirect_stdout(closed), logging_to(tmp_path) as log:
        for step in range(3):
            log(step, {"loss": 1})
            log.flush()
    assert [line["step"] for line in lines(tmp_path / "metrics.jsonl")] == [0, 1, 2]
    assert re.findall("Logging to (.*?) failed", caplog.text) == ["TensorBoard", "the terminal"]


@pytest.mark.parametrize("place", ["prompt", "thread"])
def test_a_prompt_or_another_thread_keeps_its_output(tmp_path, monkeypatch, place):
    def steps():
        with logging_to(tmp_path) as log:
            log(1, {"loss": 0.5})
            return sys.stdout

    monkeypatch.setenv("TERM", "xterm")
    controller, terminal = pty.openpty()
    with open(terminal, "w") as screen, contextlib.redirect_stdout(screen), ThreadPoolExecutor() as threads:
        if place == "prompt":
            monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
        assert (steps() if place == "prompt" else threads.submit(steps).result()) is screen
        assert os.read(controller, 4096) == b"step 1/9  loss 0.5\r\n"
    os.close(controller)
