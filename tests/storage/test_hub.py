import math
from pathlib import Path

import huggingface_hub
import pytest

from maxqwen.errors import UserError
from maxqwen.storage.hub import resolve_model
from tests.hub_stand_in import hub  # noqa: F401

# ruff: noqa: F811
FILES = {"config.json": b'{"a": 1}', "model.safetensors": b"weights!", "onnx/model.onnx": b"other"}


def test_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "m/sub").mkdir(parents=True)
    (tmp_path / "m/config.json").write_text('\ufeff{"a": 1}', "utf-8")
    (tmp_path / "m/cut.json").write_text('{\n"a": ')
    source = resolve_model("~/m")
    assert (source.commit, source.files) == (None, ("config.json", "cut.json"))
    assert source.read_json("config.json") == {"a": 1}
    with pytest.raises(UserError, match=r"cut\.json:2: not valid JSON"):
        source.read_json("cut.json")
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        source.fetch("model.safetensors")
    with pytest.raises(UserError, match="is a file"):
        resolve_model("~/m/config.json")


@pytest.mark.parametrize("name", ["../beside", "sub/../../beside", "{tmp}/beside", "..\\beside", "", "a\0"])
def test_file_name_cannot_leave_the_folder(tmp_path, name):
    (tmp_path / "m/sub").mkdir(parents=True)
    (tmp_path / "beside").write_text("")
    with pytest.raises(UserError, match="outside the folder"):
        resolve_model(tmp_path / "m").fetch(name.format(tmp=tmp_path))


@pytest.mark.parametrize("name", ["./a/b", "../a", "/no/such", "a/b/c", "model", "runs/typo", "a/b/", "a b/c", ""])
def test_mistyped_path_is_not_sent_to_the_hub(hub, name):
    Path("runs").mkdir()
    with pytest.raises(UserError, match="no such folder"):
        resolve_model(name)
    assert hub.requests == []


def test_prefix_reaches_a_repository_that_a_folder_hides(hub):
    commit = hub.publish("org/m", FILES)
    Path("org").mkdir()
    with pytest.raises(UserError, match="write hf://org/m"):
        resolve_model("org/m")
    assert resolve_model("hf://org/m").commit == commit


def test_files_come_one_at_a_time_from_the_resolved_commit(hub):
    first = hub.publish("org/m", FILES)
    source = resolve_model("org/m")
    assert (source.name, source.commit, source.files) == ("org/m", first, ("config.json", "model.safetensors"))
    assert hub.downloads == []
    second = hub.publish("org/m", FILES | {"config.json": b'{"a": 2}'})
    assert source.read_json("config.json") == source.read_json("config.json") == {"a": 1}
    assert hub.downloads == ["config.json"]
    assert (resolve_model("org/m").commit, resolve_model("org/m", first).commit) == (second, first)
    with pytest.raises(UserError, match=r"has no vocab\.json"):
        source.fetch("vocab.json")


def test_missing_repository_and_revision(hub):
    hub.publish("org/m", FILES)
    with pytest.raises(UserError, match=r"org/typo: .*no such repository.*HF_TOKEN"):
        resolve_model("org/typo")
    with pytest.raises(UserError, match="no revision 'v9'"):
        resolve_model("org/m", "v9")


def test_gated(hub):
    hub.publish("org/m", FILES)
    hub.gated = True
    with pytest.raises(UserError, match=r"gated.*Accept its terms"):
        resolve_model("org/m").fetch("config.json")


@pytest.mark.parametrize(("status", "message"), [(429, "rate limit"), (503, "HTTP 503")])
def test_busy_hub(hub, status, message):
    hub.publish("org/m", FILES)
    source = resolve_model("org/m")
    hub.failure = status, ""
    with pytest.raises(UserError, match=message):
        resolve_model("org/m")
    with pytest.raises(UserError, match=message):
        source.fetch("config.json")


def test_download_that_is_cut_off_is_never_used(hub):
    hub.publish("org/m", FILES)
    source = resolve_model("org/m")
    hub.cuts_off = math.inf
    with pytest.raises(UserError, match="cut off"):
        source.fetch("model.safetensors")
    hub.cuts_off = 0
    assert source.fetch("model.safetensors").read_bytes() == b"weights!"


@pytest.mark.parametrize("outage", ["down", "offline", "rate limit"])
@pytest.mark.parametrize("pinned", [False, True])
def test_cache_serves_when_the_hub_does_not(hub, outage, pinned, monkeypatch, caplog):
    commit = hub.publish("org/m", FILES)
    online = resolve_model("org/m")
    online.fetch("config.json")
    if outage == "down":
        hub.go_down()
    hub.failure = 429, ""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", outage == "offline")
    source = resolve_model("org/m", commit if pinned else None)
    assert source == online
    assert "comes from the cache" in caplog.text
    assert source.read_json("config.json") == {"a": 1}
    with pytest.raises(UserError, match=r"model\.safetensors is not in the cache"):
        source.fetch("model.safetensors")
    with pytest.raises(UserError, match={"down": "cannot be reached", "offline": "HF_HUB_OFFLINE"}.get(outage, outage)):
        resolve_model("org/other")


def test_cache_that_another_program_filled(hub):
    commit = hub.publish("org/m", FILES)
    huggingface_hub.hf_hub_download("org/m", "config.json")
    hub.go_down()
    source = resolve_model("org/m")
    assert (source.commit, source.read_json("config.json")) == (commit, {"a": 1})


@pytest.mark.slow
def test_real_hub():
    source = resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert len(source.commit) == 40
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= set(source.files)
    assert resolve_model(source.name, source.commit).read_json("config.json")["hidden_size"] == 576
