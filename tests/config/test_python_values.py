"""Settings that are given from Python."""

import re
from pathlib import Path

import numpy as np
import pytest

from maxqwen.config.history import History
from maxqwen.config.reader import read_config, read_request, recipes_dir, settings_of
from maxqwen.config.resume import resume_settings, start_settings
from maxqwen.config.schema import Config
from maxqwen.errors import UserError


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("steps", 20, 20),
        ("steps", 1e3, 1000),
        ("steps", "1e3", 1000),
        ("steps", np.int64(7), 7),
        ("optimizer.learning_rate", "1e-5", 1e-5),
        ("optimizer.learning_rate", 0.1 + 0.2, 0.1 + 0.2),
        ("optimizer.learning_rate", np.float32(1e-5), 1e-5),
        ("optimizer.learning_rate", 1, 1.0),
        ("data.thinking", np.True_, True),
        ("data.thinking", "false", False),
        ("eval.limit", "null", None),
        ("data.eval", None, None),
        ("data.eval", [Path("a.jsonl"), "none"], ["a.jsonl", "none"]),
        ("data.eval", {"a.b": Path("a.jsonl")}, {"a.b": "a.jsonl"}),
        ("data.eval", "{a: x}", {"a": "x"}),
        ("data.eval", Path("[a]"), "[a]"),
        ("lora.targets", "[mlp, gdn]", ["mlp", "gdn"]),
        ("lora.targets", np.array(["mlp"]), ["mlp"]),
        ("rollout.stop", ("[END]", "\n", "'"), ["[END]", "\n", "'"]),
        ("rollout.stop", "None", ["None"]),
        ("rollout.stop", [], []),
        ("output_dir", Path("runs/a"), "runs/a"),
        ("model.path", "${recipes}/m", f"{recipes_dir()}/m"),
    ],
)
def test_a_value_gets_the_settings_type(key, value, expected):
    found = settings_of(read_config(Config, "quickstart", {key: value}))[key]
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize(
    "text", ["null", "None", "~", "a: b", "#x", "'a'", '"a" or "b"', "{a}: {b}", "[x]", " a\n", ""]
)
@pytest.mark.parametrize("key", ["instruction", "prompt"])
def test_text_stays_text(key, text):
    assert getattr(read_config(Config, "quickstart", {f"data.{key}": text}).data, key) == text
    assert getattr(read_config(Config, {"base_config": "quickstart", "data": {key: text}}).data, key) == text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"steps": True}, "overrides: steps must be a whole number, not True"),
        ({"steps": 1.5}, "overrides: steps must be a whole number, not 1.5"),
        ({"steps": -1}, "overrides: steps must be greater than or equal to 0, not -1"),
        ({"rl.clip": float("nan")}, "rl.clip must be a number or null, not nan"),
        ({"data.instruction": False}, "data.instruction must be text, not False"),
        ({"data.instruction": None}, "data.instruction must be text, not null"),
        ({"environment.name": len}, "environment.name must be text or null, not <built-in function len>"),
        ({"data.train": [{"question": "?"}]}, "data.train must be text, not a list of 1"),
        ({"lr": 1e-5}, "overrides: unknown key lr. Did you mean optimizer.learning_rate?"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_config(Config, "quickstart", overrides)


def test_every_kind_of_source_gives_the_same_config():
    expected = read_config(Config, "quickstart", ["steps=3"])
    assert read_config(Config, recipes_dir() / "quickstart.yml", {"steps": 3}) == expected
    assert read_config(Config, {"base_config": "quickstart", "steps": 3}, None) == expected
    assert read_config(Config, expected.model_dump()) == expected
    assert read_config(Config, None, settings_of(expected)) == expected
    with pytest.raises(UserError, match=r"model\.path is required"):
        read_config(Config, None, {"output_dir": "a"})


def test_a_section_in_the_overrides_changes_only_its_own_keys():
    request = read_request(Config, "quickstart", {"rl": {"clip": 0.1}})
    assert request.given.overridden == ["rl.clip"]
    assert request.settings["rl.kl_beta"] == 0.01


def test_a_dictionary_resumes_like_a_file(tmp_path):
    first = {"base_config": "quickstart", "steps": 2, "checkpoint": {"keep": 5}}
    saved, provenance = start_settings(read_request(Config, first, {"optimizer.learning_rate": 1e-3}))
    history = History.of(saved).model_copy(update={"files": provenance.files, "followed": provenance.followed})

    def resumed(source, overrides=None):
        config, _ = resume_settings(read_request(Config, source, overrides), tmp_path, saved, history, done=2)
        return config.steps, config.optimizer.learning_rate, config.checkpoint.keep

    assert resumed({"base_config": "quickstart", "steps": 4}) == (4, 1e-3, 2)
    assert resumed(None, {"output_dir": saved.output_dir, "steps": 4}) == (4, 1e-3, 5)
