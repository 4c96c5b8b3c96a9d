"""Weights read from the hub by range, as one host of several reads them."""

import math

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save

from maxqwen.distributed import hosts
from maxqwen.errors import UserError
from maxqwen.storage.hub import resolve_model
from maxqwen.weights import tensor_file
from maxqwen.weights.shards import INDEX_FILE, Shards
from tests.hub_stand_in import hub  # noqa: F401

# ruff: noqa: F811
FILE = "model.safetensors"
TENSORS = {"a": np.arange(2400.0).reshape(100, 4, 6), "one": np.array(7, np.int16), "none": np.ones((0, 2), bool)}


@pytest.fixture(autouse=True)
def one_of_two(hub, monkeypatch):
    monkeypatch.setattr(hosts, "count", lambda: 2)
    hub.publish("org/m", {FILE: save(TENSORS)})


def shards():
    return Shards(resolve_model("org/m"))


def test_only_the_rows_that_are_asked_for_are_sent(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "_REQUEST_BYTES", 500)
    remote = shards()
    assert hub.sent[FILE] == len(save(TENSORS)) - sum(value.nbytes for value in TENSORS.values())
    hub.sent.clear()
    np.testing.assert_array_equal(remote.read("a", np.s_[30:40, :, 2:]), TENSORS["a"][30:40, :, 2:])
    assert hub.sent[FILE] == TENSORS["a"][30:40].nbytes
    for name, value in TENSORS.items():
        np.testing.assert_array_equal(remote.read(name), value, strict=True)
    (tmp_path / FILE).write_bytes(save(TENSORS))
    assert remote.fingerprint() == Shards(resolve_model(tmp_path)).fingerprint()
    assert list(tmp_path.glob("cache/**/*.safetensors")) == []


def test_a_response_that_is_cut_off_is_asked_for_again_and_never_used(hub):
    remote = shards()
    hub.cuts_off = 2
    np.testing.assert_array_equal(remote.read("a"), TENSORS["a"])
    hub.cuts_off = math.inf
    with pytest.raises(UserError, match=r"^org/m: model\.safetensors was not read: the transfer was cut off"):
        remote.read("a")


def test_a_server_that_ignores_ranges_is_named_and_the_advice_works(hub):
    hub.ignores_ranges = True
    with pytest.raises(UserError, match=r"does not send parts of a file.*hf download org/m --revision \w{40}"):
        shards()
    huggingface_hub.hf_hub_download("org/m", FILE)
    hub.sent.clear()
    np.testing.assert_array_equal(shards().read("a"), TENSORS["a"])
    assert not hub.sent


def test_the_store_gets_no_token_and_an_expired_address_is_renewed(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    hub.signature = "first"
    remote = shards()
    hub.requests.clear()
    remote.read("a")
    assert [path.endswith("?first") for path in hub.requests] == [True]
    hub.signature = "second"
    np.testing.assert_array_equal(remote.read("a"), TENSORS["a"])
    assert hub.tokens == {("127.0.0.1", "Bearer hf_test"), ("localhost", None)}


@pytest.mark.parametrize(
    ("failure", "message"), [((429, ""), "rate limit"), ((503, ""), "HTTP 503"), ((403, "GatedRepo"), "is gated")]
)
def test_a_hub_that_fails_during_the_read(hub, failure, message):
    remote = shards()
    hub.failure = failure
    with pytest.raises(UserError, match=message):
        remote.read("a")


def test_a_hub_that_goes_down(hub):
    remote = shards()
    hub.go_down()
    with pytest.raises(UserError, match="cannot be reached"):
        remote.read("a")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({FILE: save(TENSORS)[:-1]}, "org/m/model.safetensors is cut off"),
        ({FILE: b""}, "org/m/model.safetensors is cut off"),
        ({INDEX_FILE: b'{"weight_map": {"a": "gone.safetensors"}}'}, "org/m has no gone.safetensors"),
        ({INDEX_FILE: b'{"weight_map": {"a": "../../../other/resolve/main/x"}}'}, "outside the folder"),
        ({"pytorch_model.bin": b"a pickle"}, "Only safetensors weights are read"),
    ],
)
def test_a_repository_with_bad_weights(hub, files, message):
    hub.publish("org/m", files)
    with pytest.raises(UserError, match=message):
        shards()
    assert "pytorch_model.bin" not in hub.downloads
