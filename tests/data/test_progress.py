"""Loading a large set shows how far it has come, and a small one shows nothing."""

import contextlib
import logging
import os
import pty

import pytest

from maxqwen.data import progress
from maxqwen.errors import UserError
from tests.data.test_given import configured, rl, sft
from tests.sft.support import write_rows

ROWS = [{"question": f"How many is {n}?", "answer": n} for n in range(1100)]


@pytest.fixture(autouse=True)
def without_delay(monkeypatch, caplog):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    caplog.set_level(logging.INFO, "maxqwen")


def counts(caplog):
    return [message for message in caplog.messages if message.endswith(" rows")]


def test_a_log_gets_an_occasional_line(tmp_path, caplog):
    rl(*configured(ROWS[:999]))
    assert counts(caplog) == []
    rl(*configured(ROWS))
    sft(*configured(file := write_rows(tmp_path / "rows.jsonl", ROWS)))
    assert counts(caplog) == [
        "Reading python:train: 1,000 of 1,100 rows",
        "Measuring the prompts of python:train: 1,000 of 1,100 rows",
        f"Reading {file}: 1,000 rows",
    ]


def test_a_terminal_gets_a_bar_that_is_gone_before_an_error_is_shown(monkeypatch, caplog):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    controller, terminal = pty.openpty()
    with open(terminal, "w") as screen, contextlib.redirect_stderr(screen):
        with pytest.raises(UserError, match=r"train\[1050\]") as _held_error:
            rl(*configured([*ROWS[:1050], {"question": "", "answer": 1}]))
        shown = os.read(controller, 65536).decode()
    os.close(controller)
    assert "1,000 of 1,051 rows" in shown and shown.endswith("\x1b[2K") and counts(caplog) == []
