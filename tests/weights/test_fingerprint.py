import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from maxqwen.storage.hub import resolve_model
from maxqwen.weights import fingerprint
from maxqwen.weights.shards import INDEX_FILE, Shards

SIZES = {"big": 2**20, "norm": 4, "none": 0, "other": 2**19, "twin": 4}
TENSORS = {name: np.random.default_rng(len(name) + ord(name[0])).random(n, np.float32) for name, n in SIZES.items()}


def stored(folder, tensors, files=1, metadata=None):
    folder.mkdir(exist_ok=True)
    weight_map = {name: f"{-number % files}.safetensors" for number, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file, metadata)
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    return Shards(resolve_model(folder))


def test_one_bit_anywhere_changes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_PIECE_BYTES", piece := 1_000_003)
    first, rng = stored(tmp_path, TENSORS), np.random.default_rng(0)
    seen, samples = [first.fingerprint()], [first.sample()]
    places = [("big", at) for at in (0, piece - 1, piece, -1, *rng.integers(2**22, size=8))]
    for name, at in (*places, ("norm", 5), ("other", 0), ("twin", -1)):
        changed = TENSORS[name].copy()
        changed.view(np.uint8)[at] ^= 1 << rng.integers(8, dtype=np.uint8)
        shards = stored(tmp_path, TENSORS | {name: changed})
        seen.append(shards.fingerprint())
        samples.append(shards.sample())
    assert len(set(seen)) == len(seen) > len(set(samples))


@pytest.mark.parametrize(
    "change",
    [
        {"norm": TENSORS["twin"], "twin": TENSORS["norm"]},
        {"norm": TENSORS["norm"].reshape(2, 2)},
        {"norm": TENSORS["norm"].view(np.int32)},
        {"big": np.roll(TENSORS["big"], 2**19)},
        {"more": TENSORS["none"]},
    ],
    ids=["names", "shape", "dtype", "order", "count"],
)
def test_the_same_bytes_in_another_arrangement_change_it(tmp_path, monkeypatch, change):
    monkeypatch.setattr(fingerprint, "_PIECE_BYTES", 2**21)
    assert stored(tmp_path / "a", TENSORS).fingerprint() != stored(tmp_path / "b", TENSORS | change).fingerprint()


def test_sharding_and_metadata_do_not_change_it(tmp_path):
    layouts = [stored(tmp_path / str(files), TENSORS, files, {"note": "x" * files}) for files in (1, 2, 5)]
    assert len({shards.fingerprint() for shards in layouts}) == 1


def test_it_is_a_stored_format(tmp_path):
    tensors = {"a": (np.arange(9 * 2**20) % 251).astype(np.uint8), "b": np.ones((2, 3), np.float32)}
    assert stored(tmp_path, tensors).fingerprint() == "b53d69dd2c2f03c0e772028d"
