"""gs:// paths, with the real gcsfs, etils, Orbax and tensorstore against fake_gcs.py."""

import gzip
import json
import subprocess
import sys
import time

import fsspec
import jax
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file, save

from maxqwen.chat import load_renderer
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config, ModelConfig
from maxqwen.data.problems import load_problems
from maxqwen.errors import RunError, UserError
from maxqwen.layers.weight import named_weights
from maxqwen.plan.targets import parse_target
from maxqwen.storage import bucket, files, lease
from maxqwen.storage.hub import resolve_model
from maxqwen.train import run_folder
from maxqwen.train.checkpoints import Checkpoints
from maxqwen.train.loggers import journal
from maxqwen.train.wiring import run_origin
from maxqwen.weights import tensor_file
from maxqwen.weights.export import is_vacant
from maxqwen.weights.load import read_weights
from maxqwen.weights.origin import Origin
from maxqwen.weights.shards import Shards
from tests.fake_gcs import Refusal, the_store
from tests.faults.counting import count
from tests.models import GOLDENS, load, mesh_of, shapes_of
from tests.runs import QUICKSTART, command, read_metrics, run
from tests.train.support import logging_to
from tests.train.test_loggers import assert_logged, board
from tests.train.test_loggers import run as log_steps
from tests.weights.test_precision import release, stored_run
from tests.weights.test_weights import assert_equal_weights, like_a_release
from tests.workloads import plan_of

RUN = "gs://lab/run"


@pytest.fixture(scope="session")
def server():
    """One for the whole process, because tensorstore and Orbax keep the first address that they see."""
    return the_store()


@pytest.fixture(autouse=True)
def store(server, tmp_path, monkeypatch):
    for name, value in server.environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})  # fsspec read its variables when it was imported.
    assert type(bucket.client()).__module__ == "gcsfs.core" and bucket.client().credentials.method == "anon"
    server.reset()
    yield server
    assert server.strays == []


def refuse(status, when=lambda method, path: True):
    def hook(method, path):
        if when(method, path):
            raise Refusal(status)

    return hook


def test_a_config_its_bases_and_its_plan(store):
    model = store.put_folder(QUICKSTART / "model", "model")
    store.put("configs/base.yml", f"base_config: quickstart\nsteps: 7\nmodel:\n  path: {model}\n".encode())
    store.put("configs/team.yml", b"base_config: base.yml\nseed: 3\n")
    store.put("mine.yml", b"base_config: gs://lab/other/../configs/team.yml\nsteps: 9\n")
    config = read_config(Config, "gs://lab/mine.yml")
    assert config == read_config(Config, "quickstart", ["steps=9", "seed=3", f"model.path={model}"])
    target = parse_target("v5p-8")
    local = str(plan_of(read_config(Config, "quickstart", ["steps=9"]), target))
    assert str(plan_of(config, target)) == local.replace(str(QUICKSTART / "model"), model)
    assert {name for name, _ in store.downloads if name.startswith("model/")} == {"model/config.json"}


def test_data_files_and_a_tokenizer(store, tmp_path):
    rows = [{"question": f"What is {n} + {n}?", "answer": str(2 * n)} for n in range(3)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a b.parquet")
    (tmp_path / "a#1.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    folder = store.put_folder(tmp_path, "data")
    for name in ("a b.parquet", "a#1.jsonl.gz"):
        questions = [problem.question for problem in load_problems(f"{folder}/{name}", split="train")]
        assert questions == [row["question"] for row in rows]
    store.put("model/", b"")  # What the console's "Create folder" leaves.
    source = resolve_model(store.put_folder(QUICKSTART / "model", "model"))
    local = resolve_model(QUICKSTART / "model")
    assert source.files == local.files
    messages = [{"role": "user", "content": "Tom has 3"}]
    texts = [load_renderer(each).render(messages, thinking=False) for each in (source, local)]
    assert texts[0] == texts[1]


def test_a_folder_of_shards(store):
    names = ["set/test/0.jsonl", "set/train/0.jsonl", "set/train/1.jsonl", "set2/train/2.jsonl"]
    store.put("set/", b"")
    for name in names:
        store.put(name, json.dumps({"question": name, "answer": 1}).encode())
    sources = {"set": names[1:3], "set/:test": names[:1], "set/train/*1.jsonl": names[2:3], "set/tr*": names[1:3]}
    for source, chosen in sources.items():
        assert [problem.question for problem in load_problems(f"gs://lab/{source}", split="train")] == chosen


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("gs://lab/absent", None, "no such f|neither a file"),
        ("gs://absent/a", None, "there is no bucket called absent"),
        ("gs://lab/a", 401, "access was refused"),
        ("gs://lab/a", 403, "access was refused"),
        ("gs://lab/a[1]", None, "wildcards|no file matches"),
        ("s3://lab/a", None, "neither a local path nor gs://"),
    ],
)
def test_what_cannot_be_reached_is_named_in_a_line(store, caplog, name, status, message):
    store.before = refuse(status, lambda *_: status)
    readers = [resolve_model, lambda name: read_config(Config, name), lambda name: load_problems(name, split="train")]
    for read in readers + [run_folder.run_path] * (name != "gs://lab/absent"):
        with pytest.raises(UserError, match=message) as error:
            read(name)
        assert name in str(error.value) and "\n" not in str(error.value)
    assert not caplog.text


def test_a_missing_gcsfs_is_named():
    script = (
        "import sys; sys.modules['gcsfs'] = None; from maxqwen.cli import command; from maxqwen.storage import files; "
        "command.run_command(lambda: files.user_path('gs://lab/a.yml'))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (2, "error: gs:// paths need gcsfs: pip install 'maxqwen[gcs]'\n")


@pytest.mark.parametrize(
    ("name", "axes"), [("moe", {"fsdp": 2, "tensor": 2}), ("moe_vision", {"fsdp": 2, "expert": 2})]
)
def test_devices_fetch_only_their_share_of_the_weights(store, tmp_path, name, axes):
    """Experts one by one, and fused. Each tensor's bytes cross once, although the mesh cuts it into columns."""
    like_a_release(name, tmp_path / name)
    shards = Shards(resolve_model(store.put_folder(tmp_path / name, "model")))
    local = Shards(resolve_model(tmp_path / name))
    assert shards.tensors == local.tensors
    store.downloads.clear()
    shapes = shapes_of(name, mesh_of(**axes))
    model = read_weights(shapes, shards)
    assert_equal_weights(model, load(name, root=tmp_path))
    assert all(w.sharding == named_weights(shapes)[key].sharding for key, w in named_weights(model).items())
    needed = sum(local.read(key).nbytes for key in local.tensors if not key.startswith(("mtp.", "model.visual.")))
    assert needed <= sum(size for _, size in store.downloads) < 1.1 * needed
    assert len(store.downloads) < 4 * len(local.tensors)


def test_a_safetensors_file_reads_as_the_library_reads_it(store, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "_REQUEST_BYTES", 100)
    tensors = {"a": np.arange(120.0).reshape(5, 4, 6), "one": np.array(7, np.int16), "none": np.ones((0, 2), bool)}
    (tmp_path / "model.safetensors").write_bytes(whole := save(tensors, {"format": "pt"}))
    shards = Shards(resolve_model(store.put_folder(tmp_path, "model")))
    for name, value in tensors.items():
        np.testing.assert_array_equal(shards.read(name), value, strict=True)
    np.testing.assert_array_equal(shards.read("a", np.s_[1:4, :, 2:]), tensors["a"][1:4, :, 2:])
    assert shards.fingerprint() == Shards(resolve_model(tmp_path)).fingerprint()
    for damaged in (b"", whole[:20], whole[:-1], whole + b" ", whole.replace(b"5,4,6", b"5,4,7"), b"<html>" * 9):
        store.put("model/model.safetensors", damaged)
        with pytest.raises(UserError, match="is cut off or is not a safetensors file"):
            Shards(resolve_model("gs://lab/model"))


def test_an_export_is_a_model_only_when_it_is_whole(store, tmp_path):
    like_a_release("qwen3", tmp_path / "source")
    origin = Origin(ModelConfig(path=store.put_folder(tmp_path / "source", "source")), seed=0)
    model = load("source", root=tmp_path)
    folder = run_folder.run_path("gs://lab/export")
    origin.export(jax.tree.map(np.negative, model), folder)
    store.put("export/notes.txt", b"mine")
    first = dict(store.objects)
    store.history = []
    assert not is_vacant(folder)

    store.before = refuse(403, lambda *_: len(store.history) > 4)
    with pytest.raises(RunError, match="gs://lab/export is unfinished: access was refused"):
        origin.export(model, folder)
    store.before = lambda *_: None
    assert is_vacant(folder)
    origin.export(model, folder)

    weights = [name for name in first if name.startswith("export/model")]
    for objects in [*store.history, store.objects]:
        assert "export/config.json" not in objects or len({objects[name] == first[name] for name in weights}) == 1
    Origin(ModelConfig(path=str(tmp_path / "source")), seed=0).export(model, tmp_path / "local")
    expected = {path.name: path.read_bytes() for path in (tmp_path / "local").iterdir()} | {"notes.txt": b"mine"}
    assert {name: store.objects[f"export/{name}"].data for name in store.names("export/")} == expected


def test_logs_resume_and_each_byte_is_uploaded_once(store, tmp_path, monkeypatch):
    log_steps(RUN, range(5), None, 1)
    log_steps(RUN, range(3, 6), 2, 2)
    assert_logged(store.get_folder("run", tmp_path / "resumed"), [1, 1, 1, 2, 2, 2])
    store.writes.clear()
    with logging_to(RUN, total_steps=200, resume_step=None) as log:
        for step in range(200):
            monkeypatch.setattr(journal, "FLUSH_SECONDS", 0 if step % 50 == 49 else 1000)
            log.episodes(step, "samples", [{"completion": "a"}])
            log(step, {"loss": 3})
        assert_logged(store.get_folder("run", tmp_path / "again"), [3] * 200)
    assert sum(size for _, size in store.writes) == sum(len(found.data) for found in store.objects.values())
    assert [name for name, _ in store.writes].count("run/metrics.jsonl") == 1 + 4


def test_an_append_whose_answer_is_lost_is_not_doubled(store):
    def lose_the_first_answer(method, path):
        if "/compose" in path:
            store.after = lambda *_: None
            raise Refusal(503)

    store.put("log", b"a")
    store.after = lose_the_first_answer
    bucket.append(files.user_path("gs://lab/log"), b"b")
    assert store.after is not lose_the_first_answer and store.names("") == ["log"]
    assert store.objects["log"].data == b"ab"


def test_a_kill_at_any_write_of_a_save_leaves_a_whole_checkpoint(store):
    folder = run_folder.run_path(RUN)
    shapes = {"w": jax.ShapeDtypeStruct((16,), np.float32, sharding=NamedSharding(mesh_of(fsdp=4), P("fsdp")))}
    assert not run_folder.has_checkpoints(folder)
    checkpoints = Checkpoints(folder)
    checkpoints.save(1, {"w": jax.numpy.arange(16.0)}, {"seed": 1}, keep=1)
    store.history.clear()
    checkpoints.save(2, {"w": 2 * jax.numpy.arange(16.0)}, {"seed": 2}, keep=1)
    history = list(store.history)
    saved = dict(store.objects)
    assert {name[0] for name in store.names("run/checkpoints/")} == {"2"}

    # Until the marker, step 1 is untouched; from then on, step 2 is as it ends.
    commit = next(n for n, objects in enumerate(history) if "run/checkpoints/2/commit_success.txt" in objects)
    first = {name: found for name, found in history[0].items() if "/1/" in name}
    assert all((first if n < commit else saved).items() <= objects.items() for n, objects in enumerate(history))
    for moment, step in ((commit, 2), (commit - 1, 1)):
        store.objects = dict(history[moment])
        assert Checkpoints(folder).steps[-1] == step and store.objects == history[moment]
        checkpoints = Checkpoints(folder)
        checkpoints.remove_unfinished()
        assert checkpoints.record(step)["seed"] == step
        np.testing.assert_array_equal(checkpoints.restore(step, shapes)["w"], step * np.arange(16))
    assert store.objects == first

    store.before = refuse(403, lambda method, path: "/d/" in path)
    with pytest.raises(RunError, match="checkpoints/1 cannot be read"):
        checkpoints.restore(1, shapes)
    store.before = refuse(403, lambda method, path: method != "GET")
    with pytest.raises(RunError, match=r"earlier ones are whole\. access was refused"):
        checkpoints.save(2, {"w": jax.numpy.arange(16.0)}, {}, keep=1)


def test_a_runs_own_files_are_told_from_a_users(store):
    folder = run_folder.run_path(RUN)
    config = read_config(Config, "quickstart")
    store.put("run/config.yml", b"steps: 3\n")
    with pytest.raises(UserError, match="was not written by a run"):
        run_folder.check_unused(folder)
    run_folder.write_config(folder, config)
    run_folder.check_unused(folder)
    assert run_folder.read_run_config(folder) == config


def test_a_kill_at_any_write_of_an_extension_keeps_the_earlier_export(store):
    def extend(*overrides):
        return count("quickstart", f"output_dir={RUN}", *overrides)

    def held(objects, folder):
        inside = [name for name in objects if name.startswith(folder) and name != folder]
        return {name.removeprefix(folder): objects[name].data for name in inside}

    extend("steps=1", "optimizer.learning_rate=0.5")
    first = {"config.json": b"1", "weights": b"1"}
    folder = run_folder.run_path(RUN)
    store.put("run/export/", b"")  # What a console or a mounted bucket makes for a folder.
    store.history.clear()
    assert extend("steps=2").optimizer.learning_rate == 0.5
    history = list(store.history)
    places = ("run/export/", "run/exports/step_1/export/")
    assert all(first in [held(objects, place) for place in places] for objects in history)
    moving = [objects for objects in history if held(objects, places[1]) and "run/.export-outdated" in objects]
    assert len(moving) >= 4
    for objects in moving:
        store.objects = dict(objects)
        assert not run_folder.has_current_export(folder)
        run_folder.keep_outdated_export(folder)
        assert [held(store.objects, place) for place in places] == [{}, first]
    assert held(history[-1], places[0]) == {"config.json": b"2", "weights": b"2"}


def test_a_start_that_saved_nothing_keeps_its_logs(store):
    with pytest.raises(RunError, match="a fault"):
        count("quickstart", f"output_dir={RUN}", failing_step=1)
    earlier = {name: store.objects[f"run/{name}"].data for name in store.names("run/") if "history" not in name}
    count("quickstart", f"output_dir={RUN}", "steps=1")
    assert {name: store.objects[f"run/attempts/1/{name}"].data for name in store.names("run/attempts/1/")} == earlier


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    return run_folder.run_path(RUN)


def test_a_live_run_keeps_its_folder_and_a_killed_one_does_not(store, short_lease, monkeypatch):
    with run_folder.exclusive(short_lease):
        left_by_a_kill = dict(store.objects)
        with pytest.raises(UserError, match="another run is writing"), run_folder.exclusive(short_lease):
            pass
        with run_folder.exclusive(run_folder.run_path(f"{RUN}2")):
            pass
    assert store.objects == {}
    store.objects = dict(left_by_a_kill)
    start = time.monotonic()
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.3)
    with run_folder.exclusive(short_lease):
        assert time.monotonic() - start >= 0.3
        assert store.objects["run/.lock"].metadata != left_by_a_kill["run/.lock"].metadata
    store.before = refuse(403, lambda method, path: method != "GET")
    with pytest.raises(UserError, match="cannot be written: access was refused"), run_folder.exclusive(short_lease):
        pass


def test_a_run_that_lost_its_folder_writes_no_more(store, short_lease):
    origin = Origin(ModelConfig(path=str(GOLDENS / "qwen3")), seed=0)
    model = load("qwen3")
    with run_folder.exclusive(short_lease):
        with store.lock:  # Our own mark under a new generation is a renewal whose answer was lost.
            store.put("run/.lock", b"", store.objects["run/.lock"].metadata)
        time.sleep(0.15)
        loggers = logging_to(RUN, total_steps=1, resume_step=None)
        log = loggers.__enter__()
        checkpoints = Checkpoints(short_lease)
        log.flush()
        with store.lock:
            store.put("run/.lock", b"", {"holder": "its successor"})
            objects = dict(store.objects)
        time.sleep(0.15)
        log(1, {"loss": 1})
        for write in (
            lambda: loggers.__exit__(None, None, None),
            lambda: checkpoints.save(1, {"w": np.ones(2)}, {}, keep=1),
            lambda: origin.export(model, short_lease / "export"),
            lambda: run_folder.write_config(short_lease, read_config(Config, "quickstart")),
        ):
            with pytest.raises(RunError, match="lost its lock"):
                write()
    assert store.objects == objects


def test_a_run_in_a_bucket_starts_from_a_checkpoint_in_one(store, tmp_path):
    _, model = stored_run(tmp_path / "a", release("qwen3", tmp_path / "base"), size=0.05)
    source = store.put_folder(tmp_path / "a", "a")
    config = read_config(Config, "quickstart", [f"output_dir={RUN}", f"model.path={source}/checkpoints/1"])
    for _ in ("the first start", "one that replaces its copy"):
        origin = run_origin(config)
        origin.keep_in(run_folder.run_path(RUN))
        assert_equal_weights(origin.weights(shapes_of("qwen3")), model)


@pytest.mark.slow
def test_a_whole_run_is_killed_in_a_save_resumes_and_exports(store, tmp_path):
    inputs = store.put_folder(QUICKSTART, "inputs")
    settings = {
        "base_config": "quickstart",
        "output_dir": RUN,
        "steps": 3,
        "model": {"path": f"{inputs}/model", "tokenizer": f"{inputs}/model"},
        "data": {"train": f"{inputs}/train.jsonl", "eval": None},
        "checkpoint": {"every": 1, "keep": 2},
    }
    store.put("run.yml", json.dumps(settings).encode())

    def kill_in_the_second_save(method, path):
        if method == "POST" and "checkpoints/2/state" in path:
            process.kill()

    store.after = kill_in_the_second_save
    with subprocess.Popen(**command("gs://lab/run.yml")) as process:
        assert process.wait() == -9
    store.after = lambda *_: None
    killed = read_metrics(store.get_folder("run", tmp_path / "killed"))
    assert [line["step"] for line in killed] == [0, 1, 2]

    messages = run("gs://lab/run.yml").stderr
    assert "is locked by" in messages and f"Resuming {RUN} after step 1" in messages
    folder = store.get_folder("run", tmp_path / "run")
    metrics = read_metrics(folder)
    assert [line["step"] for line in metrics] == [0, 1, 2, 3]
    assert metrics[2]["grad_norm"] == killed[2]["grad_norm"] > 0
    assert [event.step for event in board(folder).Scalars("loss")] == [1, 2, 3]
    assert {path.name for path in folder.iterdir()} == {
        *(
            "config.yml",
            "settings_history.json",
            "metrics.jsonl",
            "maxqwen.log",
            "samples.jsonl",
            "tensorboard",
            "checkpoints",
            "export",
        )
    }
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["2", "3"]
    before, after = (load_file(path / "model.safetensors") for path in (QUICKSTART / "model", folder / "export"))
    assert before.keys() == after.keys() and any((before[name] != after[name]).any() for name in before)

    run("export", RUN, "gs://lab/copy", module="maxqwen")
    assert store.objects["copy/model.safetensors"].data == store.objects["run/export/model.safetensors"].data
    assert store.names("copy/") == store.names("run/export/")
