"""Secrets from environment variables stay out of everything that a run writes. All of these are made up."""

import json
import os
from urllib.parse import urlencode

import pytest

from maxqwen import StepResult
from maxqwen.config.redaction import masked, printable
from maxqwen.rl.metrics import rollout_metrics
from tests.rl.scripted import play
from tests.train.support import logging_to

KEY = "sk-test-4f9Qz81LmW0pXc7Rv2Ta"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("OPENAI_API_KEY", KEY, KEY),
        ("judge_apikey", f" {KEY}\n", KEY),
        ("HF_TOKEN", "hf_abcDEF", "hf_abcDEF"),
        ("API_KEY_2", "12345678901234567890", "12345678901234567890"),
        ("AWS_SECRET_ACCESS_KEY", "/Jalr+Utn/K7MDENG=", "/Jalr+Utn/K7MDENG="),
        ("PGPASSWORD", "swordfish", "swordfish"),
        ("DB_PASS", 'a\\b"é c9', 'a\\b"é c9'),
        ("API_KEYS", f"first-0123456789,{KEY}", KEY),
        ("AUTHORIZATION", f"Bearer {KEY}", KEY),
        ("DATABASE_URL", "postgres://app:p%40ss-w0rd@db.example/x", "p@ss-w0rd"),
        ("CACHE", "redis://:hunter2@cache.example", "hunter2"),
        ("BROKER", "amqp://app:pw1@queue.example", "app:pw1@"),
        ("REPO", f"https://{KEY}@git.example/x", KEY),
        ("JUDGE_URL", f"https://judge.example/v1?api_key={KEY}&n=1", KEY),
        ("STORAGE", f"AccountName=me;AccountKey={KEY};Port=1", KEY),
        ("SLACK_WEBHOOK_URL", f"https://hooks.example/services/{KEY}", KEY),
    ],
)
def test_a_secret_is_masked_however_it_is_quoted(monkeypatch, name, value, secret):
    monkeypatch.setenv(name, value)
    assert printable(f"bad {secret}.") == "bad ***."
    assert masked(repr(secret)) == "'***'"
    assert masked(json.dumps(secret)) == '"***"'
    assert masked(urlencode({"k": secret})) == "k=***"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZERS_PARALLELISM", "false"),
        ("TOKENIZER", "Qwen/Qwen3.5-0.8B"),
        ("MAX_TOKENS", "512"),
        ("MAX_TOKENS", "131072"),
        ("API_KEY", ""),
        ("API_KEY", "EMPTY"),
        ("SORT_KEY", "question"),
        ("EOS_TOKEN", "<|im_end|>"),
        ("POSTGRES_PASSWORD", "postgres"),
        ("HF_TOKEN_PATH", "/nowhere/token"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__),
        ("GIT_AUTHOR_NAME", "Ada Lovelace"),
        ("OLDPWD", "/nowhere/runs"),
        ("TOKEN_URL", "https://login.example/oauth/token"),
        ("REMOTE", "ssh://git@git.example:22/x"),
    ],
)
def test_a_harmless_value_stays(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert masked(f"It is {value}.") == f"It is {value}."


class Leaky:
    def reset(self, task):
        return [{"role": "user", "content": "Hello."}]

    def step(self, reply):
        key = os.environ["JUDGE_API_KEY"]
        if reply == "raise":
            raise PermissionError(f"401 for {key}")
        if reply == "long":
            raise PermissionError("." * 280 + key)
        return StepResult([{"role": "tool", "content": f"KEY={key}"}], done=False, info={"sent": [{"auth": key}]})


def test_no_part_of_a_key_reaches_the_log_the_samples_or_tensorboard(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    replies = ["raise", "long", "a", "b"]
    settings = f"environment.name={__name__}:Leaky", "environment.max_turns=1"
    [group], _ = play(lambda _, index: f"{replies[index]}<|im_end|>", *settings, size=4)
    rollout_metrics([group])
    with logging_to(tmp_path, total_steps=1, resume_step=None) as log:
        log.episodes(1, "samples", [episode.record() for episode in group])
    [events] = tmp_path.glob("tensorboard/*")
    for text in (caplog.text.encode(), (tmp_path / "samples.jsonl").read_bytes(), events.read_bytes()):
        assert b"401 for ***" in text and KEY[:7].encode() not in text
    assert group[2].record()["sent"] == [{"auth": "***"}]
