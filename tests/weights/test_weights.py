import json
import pickle
import shutil
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import maxqwen
from maxqwen.config.schema import ModelConfig
from maxqwen.errors import UserError
from maxqwen.layers.weight import named_weights
from maxqwen.storage.hub import resolve_model
from maxqwen.weights.load import read_weights
from maxqwen.weights.origin import Origin
from maxqwen.weights.random import random_weights
from maxqwen.weights.shards import Shards
from tests.models import GOLDENS, MODELS, load, mesh_of, shapes_of

INDEX = "model.safetensors.index.json"


def tensors_in(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def like_a_release(name, folder):
    """bf16 with a few FP32 tensors, in three files that split layers and experts, and with an MTP layer."""
    tensors = load_file(GOLDENS / name / "model.safetensors")
    tensors = {key: value if "A_log" in key else value.astype(jnp.bfloat16) for key, value in tensors.items()}
    tensors["mtp.layers.0.mlp.experts.0.up_proj.weight"] = np.arange(6).reshape(2, 3).astype(jnp.bfloat16)
    files = {key: f"model.safetensors-{number % 3}.safetensors" for number, key in enumerate(sorted(tensors))}
    folder.mkdir()
    for file in set(files.values()):
        save_file({key: tensors[key] for key in tensors if files[key] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    shutil.copy(GOLDENS / name / "config.json", folder)
    (folder / "tokenizer_config.json").write_text('{"kept": true}')
    return tensors


def assert_equal_weights(got, want):
    jax.tree.map(np.testing.assert_array_equal, named_weights(got), named_weights(want))


@pytest.mark.parametrize("name", ["moe", "moe_vision"])
@pytest.mark.parametrize("axes", [{"fsdp": 2, "expert": 2, "tensor": 2}, {"data": 2, "tensor": 4}])
def test_sharded_loading_gives_the_same_weights(tmp_path, name, axes):
    like_a_release(name, tmp_path / name)
    model = load(name, mesh_of(**axes), root=tmp_path)
    assert_equal_weights(model, load(name))
    experts = model.layers[0].mlp.experts.gate_up_proj[...]
    assert experts.addressable_shards[0].data.size == experts.size * axes.get("data", 1) // 8


@pytest.mark.parametrize("name", MODELS)
def test_an_export_has_the_sources_names_shapes_and_files_and_in_bf16_its_dtypes(tmp_path, name):
    source = like_a_release(name, tmp_path / name)
    origin = Origin(ModelConfig(path=str(tmp_path / name)), seed=0)
    doubled = jax.tree.map(lambda weight: 2 * weight, origin.weights(shapes_of(name, mesh_of(fsdp=2))))
    origin.export(doubled, tmp_path / "export", "bfloat16")
    exported = tensors_in(tmp_path / "export")
    assert exported.keys() == source.keys()
    for key, value in source.items():
        carried = key.startswith(("mtp.", "model.visual."))
        np.testing.assert_array_equal(exported[key], value if carried else value + value, key, strict=True)
    assert {p.name for p in (tmp_path / "export").iterdir()} == {p.name for p in (tmp_path / name).iterdir()}
    assert (tmp_path / "export/tokenizer_config.json").read_text() == '{"kept": true}'
    assert_equal_weights(load("export", root=tmp_path), doubled)


def test_a_stored_copy_of_a_tied_head_follows_the_embedding(tmp_path):
    shutil.copytree(GOLDENS / "dense", tmp_path / "dense")
    tensors = load_file(GOLDENS / "dense/model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, tmp_path / "dense/model.safetensors")
    origin = Origin(ModelConfig(path=str(tmp_path / "dense")), seed=0)
    origin.export(jax.tree.map(jnp.negative, origin.weights(shapes_of("dense"))), tmp_path / "export")
    np.testing.assert_array_equal(
        tensors_in(tmp_path / "export")["lm_head.weight"], -tensors["model.embed_tokens.weight"]
    )


def test_a_tied_config_with_a_head_of_its_own_is_refused(tmp_path):
    tensors = load_file(GOLDENS / "dense/model.safetensors")
    save_file(tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]}, tmp_path / "model.safetensors")
    shutil.copy(GOLDENS / "dense/config.json", tmp_path)
    with pytest.raises(UserError, match="tie_word_embeddings"):
        maxqwen.load_model(tmp_path)


def test_a_second_export_keeps_what_the_user_added(tmp_path):
    origin, model = Origin(ModelConfig(path=str(GOLDENS / "qwen3")), seed=0), load("qwen3")
    origin.export(jax.tree.map(np.negative, model), tmp_path / "export")
    (tmp_path / "export/notes").mkdir()
    (tmp_path / "export/notes/config.json").write_text("mine")
    origin.export(model, tmp_path / "export")
    assert (tmp_path / "export/notes/config.json").read_text() == "mine"
    assert_equal_weights(load("export", root=tmp_path), model)


@pytest.mark.slow
def test_random_weights_ignore_the_mesh_remember_long_and_export(tmp_path):
    model = random_weights(shapes_of("moe"), seed=1)
    assert_equal_weights(random_weights(shapes_of("moe", mesh_of(fsdp=2, tensor=2)), seed=1), model)
    assert not np.array_equal(random_weights(shapes_of("moe"), seed=2).head, model.head)
    decay = np.exp(-np.exp(model.layers[0].linear_attn.A_log[...]) * np.log(2))
    assert decay.min() >= 0.9 and decay.max() <= 0.9999
    Origin(ModelConfig(path=str(GOLDENS / "moe"), init="random"), seed=1).export(model, tmp_path / "export")
    assert_equal_weights(load("export", root=tmp_path), model)


@pytest.mark.slow
def test_the_host_holds_one_shard_at_a_time(tmp_path, monkeypatch):
    config = json.loads((GOLDENS / "qwen3/config.json").read_text()) | {"hidden_size": 512, "intermediate_size": 2048}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shapes = shapes_of("", mesh_of(fsdp=8), root=tmp_path)
    model = random_weights(shapes, 0)
    Origin(ModelConfig(path=str(tmp_path), init="random"), 0).export(model, tmp_path / "big", "bfloat16")
    # A CPU device may adopt a host buffer, which an accelerator would copy.
    put = jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, device: jnp.copy(put(x, device)))
    shards = Shards(resolve_model(tmp_path / "big"))
    read_weights(shapes, shards)
    tracemalloc.start()
    read_weights(shapes, shards)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(weight.nbytes for weight in jax.tree.leaves(model)) / 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, "model.norm.weight is missing"),
        ({"model.layers.0.mlp.experts.3.up_proj.weight": None}, "experts.3.up_proj.weight is missing"),
        ({"model.layers.4.mlp.gate.weight": np.ones(2, np.float32)}, "layers.4.mlp.gate.weight has no place"),
        ({"model.norm.weight": np.ones(17, np.float32)}, r"model.norm.weight has shape \[17\], not \[16\]"),
        ({"model.norm.weight": np.ones(16, np.int8)}, "is I8"),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, change, message):
    tensors = load_file(GOLDENS / "moe/model.safetensors") | change
    save_file({key: value for key, value in tensors.items() if value is not None}, tmp_path / "model.safetensors")
    shutil.copy(GOLDENS / "moe/config.json", tmp_path)
    with pytest.raises(UserError, match=message):
        maxqwen.load_model(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-10]), "-1.safetensors is cut off"),
        (lambda shard: shard.write_bytes(b""), "-1.safetensors is cut off"),
        (lambda shard: shard.unlink(), "has no model.safetensors-1.safetensors"),
        (lambda shard: (shard.parent / INDEX).unlink(), "has neither model.safetensors"),
        (lambda shard: (shard.parent / INDEX).write_text("{}"), "no weight_map"),
        (lambda shard: (shard.parent / INDEX).write_text('{"weight_map": {"a": "../x"}}'), "outside the folder"),
    ],
)
def test_damaged_files_are_named(tmp_path, damage, message):
    like_a_release("moe", tmp_path / "model")
    damage(tmp_path / "model/model.safetensors-1.safetensors")
    with pytest.raises(UserError, match=message):
        maxqwen.load_model(tmp_path / "model")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors", "indexed.bin"])
def test_a_pickle_is_never_opened_as_one(tmp_path, name):
    shutil.copy(GOLDENS / "qwen3/config.json", tmp_path)
    makes_a_folder = f"cos\nmkdir\n(V{tmp_path}/unpickled\ntR.".encode()
    (tmp_path / name).write_bytes(makes_a_folder)
    if name == "indexed.bin":
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(UserError, match="safetensors"):
        maxqwen.load_model(tmp_path)
    pickle.loads(makes_a_folder)  # Raises if the folder is already there.
    assert (tmp_path / "unpickled").is_dir()
