"""SFT and DPO runs on rows with images."""

import json
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import maxqwen
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.errors import UserError
from maxqwen.plan.kinds import KINDS
from maxqwen.plan.targets import parse_target
from maxqwen.train.checkpoints import Checkpoints
from maxqwen.train.export import export_run
from tests.pictures import SHAPE, noise, seeing_model
from tests.runs import read_metrics, run
from tests.sft.support import tokenizer, write_rows
from tests.sft.test_train import without_times
from tests.workloads import plan_of

SIZES = [(16, 24), (40, 33), (9, 60), (16, 24), (70, 70)]
SFT = ["quickstart_sft", "sft.sequence_length=64", "sft.rows_per_step=2", "optimizer.schedule=constant"]
DPO = ["quickstart_dpo", "dpo.sequence_length=64", "dpo.pairs_per_step=3", "optimizer.schedule=constant"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    seeing_model(folder / "model")
    rows = []
    for number, size in enumerate(SIZES):
        noise(number, *size).save(folder / f"{number}.png")
        rows.append({"prompt": "Which?", "image": f"{number}.png", "chosen": f"No {number}", "rejected": "None"})
    write_rows(folder / "rows.jsonl", [*rows, {"prompt": "Which?", "chosen": "No 5", "rejected": "None"}])
    return folder


def settings(folder, recipe, *more):
    rows = folder / "rows.jsonl"
    return [*recipe, f"model.path={folder}/model", f"data.train={rows}", f"data.eval={rows}", *more]


def config_of(*arguments):
    return read_config(Config, arguments[0], list(arguments[1:]))


def loss_of_each_alone(model_folder, folder):
    """The mean loss of the rows, from `logits` and with no packer."""
    model = maxqwen.load_model(model_folder)
    words = tokenizer(folder=folder / "model")
    losses = []
    for number in range(6):
        images = [folder / f"{number}.png"][: number < 5]
        pads = "".join(f"<|vision_start|>{'<|image_pad|>' * model.image_tokens(x)}<|vision_end|>" for x in images)
        ids = words.encode(f"<|im_start|>u{pads}Which?<|im_end|><|im_start|>aNo {number}<|im_end|>")
        logprobs = np.asarray(jax.nn.log_softmax(model.logits([ids + [0] * (64 - len(ids))], images=images)[0]))
        losses += [-logprobs[at - 1, ids[at]] for at in range(len(ids) - 5, len(ids))]
    return np.mean(losses)


def changed_tensors(export, folder):
    before, after = (load_file(each / "model.safetensors") for each in (folder / "model", export))
    assert before.keys() == after.keys()
    return {"visual" in name for name in before if not np.array_equal(before[name], after[name])}


def test_a_dry_run_shows_the_image_and_a_plan_counts_the_tower(folder):
    shown, workload = KINDS["sft"].preview(config_of(*settings(folder, SFT, "images.max_tokens=4")))
    assert "<|vision_start|><|image_pad|><|vision_end|>Which?" in shown and workload.vision.most_tokens == 4
    tensors = load_file(folder / "model/model.safetensors")
    tower = sum(value.nbytes for name, value in tensors.items() if "visual" in name)

    def memory(recipe, *more):
        config = config_of(*settings(folder, recipe, "model.compute_dtype=float32", *more))
        workload = KINDS[recipe[0].removeprefix("quickstart_")].workload(config)
        return plan_of(config, parse_target("v5e-1"), workload).memory["shared"].by_kind

    for recipe in (SFT, DPO):
        text, frozen = memory(recipe), memory(recipe, "images.enabled=true")
        trained = memory(recipe, "images.enabled=true", "images.train_tower=true")
        assert (frozen["frozen"], frozen["optimiser"]) == (tower, text["optimiser"])
        assert (trained["frozen"], trained["optimiser"]) == (0, text["optimiser"] + 2 * tower)
        assert text["activations"] < frozen["activations"] < trained["activations"]


@pytest.mark.parametrize("recipe", [SFT, DPO], ids=["sft", "dpo"])
def test_a_run_that_was_trained_without_its_images_resumes_without_them(folder, tmp_path, caplog, recipe):
    def preview(*more):
        config = config_of(*settings(folder, recipe, f"output_dir={tmp_path}", *more))
        shown, workload = KINDS[recipe[0].removeprefix("quickstart_")].preview(config)
        return shown, workload.vision

    with_images, without = preview(), preview("images.enabled=false")
    assert with_images[1] and not without[1] and "left unread" not in caplog.text
    for step, identity, expected in [(1, {"lora": "off"}, without), (2, {"images.max_tokens": 1024}, with_images)]:
        Checkpoints(tmp_path).save(step, {"weights": np.zeros(1)}, {"identity": identity, "progress": {}}, keep=1)
        assert preview() == expected and preview("images.enabled=true") == with_images
    assert caplog.text.count(f"'image' is left unread: the run in {tmp_path} was trained without images") == 1


def test_truncation_ends_before_an_image_and_each_sequence_has_its_own(folder, tmp_path):
    turns = [["<image>A", "a"], ["<image>B", "b"]]
    path = write_rows(tmp_path / "chat.jsonl", [{"messages": turns, "images": [str(folder / "0.png")] * 2}])

    def shown(length, *more):
        more = f"data.train={path}", "data.eval=null", f"sft.sequence_length={length}", "sft.long_rows=truncate", *more
        return KINDS["sft"].preview(config_of(*settings(folder, SFT, *more)))[0]

    assert "## 32 tokens" in shown(64) and shown(64).count("<|image_pad|>") == 2
    for length in (19, 22, 24):
        assert "## 19 tokens" in shown(length) and shown(length).count("<|image_pad|>") == 1


def test_qwens_template_gives_each_sequence_the_pictures_before_its_reply(folder, tmp_path, test_data):
    model = seeing_model(tmp_path / "model", (test_data / "chat_templates/qwen3_5_think.jinja").read_text())
    turns = [["<image>A", "<think>x</think>a"], ["<image>B", "<think>y</think>b"]]
    path = write_rows(tmp_path / "chat.jsonl", [{"messages": turns, "images": [str(folder / "0.png")] * 2}])
    more = f"model.path={model}", f"data.train={path}", "data.eval=null", "sft.sequence_length=256"
    shown, _ = KINDS["sft"].preview(config_of(*settings(folder, SFT, *more)))
    assert [part.count("<|image_pad|>") for part in shown.split("## ")[1:]] == [1, 2]


def test_what_cannot_take_images_refuses_them_by_name(folder, tmp_path):
    blind = seeing_model(tmp_path / "blind", "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    rows = f"data.train={folder}/rows.jsonl", "data.eval=null"
    for kind, arguments, complaint in [
        ("sft", [*SFT, *rows], "has no vision tower"),
        ("dpo", settings(folder, DPO, f"model.path={blind}"), "does not write one image pad"),
        ("dpo", settings(folder, DPO, "dpo.plain_text=true"), "images need a chat"),
        ("rl", ["quickstart", *rows, "data.answer_column=chosen"], "has no vision tower"),
    ]:
        with pytest.raises(UserError, match=f"rows.jsonl:1: .*{complaint}"):
            KINDS[kind].preview(config_of(*arguments))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["images.train_tower=true", "lora.rank=0", "lora.rank=2"])
def test_sft_validates_resumes_and_exports(folder, tmp_path, way):
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    more = way, "optimizer.learning_rate=1e-2", "optimizer.warmup_fraction=0", "eval.every=2"
    arguments = settings(folder, SFT, *more)
    run("sft", *arguments, "steps=4", f"output_dir={whole}", module="maxqwen")
    lines = read_metrics(whole)
    assert [line["compilations"] for line in lines[2:]] == [0] * 3
    assert lines[0]["eval/rows/loss"] == pytest.approx(loss_of_each_alone(folder / "model", folder), rel=1e-4)
    assert lines[-1]["eval/rows/loss"] == pytest.approx(loss_of_each_alone(whole / "export", folder), rel=1e-4)
    assert lines[-1]["eval/rows/loss"] < lines[0]["eval/rows/loss"]
    trains = "tower" in way
    assert changed_tensors(whole / "export", folder) == {False, trains}
    saved = (Checkpoints(whole).folder / "4/state/_METADATA").read_text()
    assert ("visual." in saved) == trains
    for steps in (2, 4):
        run("sft", *arguments, f"steps={steps}", f"output_dir={stopped}", module="maxqwen")
    assert without_times(stopped) == without_times(whole)
    export_run(stopped, tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (whole / "export/model.safetensors").read_bytes()
    if trains:
        again = [*arguments, "steps=5", f"output_dir={stopped}", "images.train_tower=false", "images.max_tokens=9"]
        errors = run("sft", *again, module="maxqwen", code=2).stderr
        assert "the vision tower was trained and is not trained; images.max_tokens was 1024 and is 9" in errors


@pytest.mark.slow
@pytest.mark.parametrize("way", ["lora.rank=0", "lora.rank=2"])
def test_dpo_starts_level_with_its_reference_and_resumes(folder, tmp_path, way):
    arguments = settings(
        folder, DPO, way, "optimizer.learning_rate=1e-3", "optimizer.warmup_fraction=0", "eval.every=2"
    )
    for name, steps in (("whole", 4), ("stopped", 2), ("stopped", 4)):
        run("dpo", *arguments, f"steps={steps}", f"output_dir={tmp_path / name}", module="maxqwen")
    lines = without_times(tmp_path / "whole")
    assert lines == without_times(tmp_path / "stopped")
    assert lines[1]["loss"] == pytest.approx(np.log(2), abs=1e-5) and lines[-1]["eval/rows/loss"] < np.log(2)
    for line, model in ((lines[0], folder / "model"), (lines[-1], tmp_path / "whole/export")):
        assert -line["eval/rows/chosen_logprob"] / 5 == pytest.approx(loss_of_each_alone(model, folder), rel=1e-4)
    assert changed_tensors(tmp_path / "whole/export", folder) == {False}


IN_TRANSFORMERS = """
import json, sys, torch, transformers
from safetensors.torch import load_file
model = transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[1]).eval()
inputs = load_file(sys.argv[2])
print(json.dumps(model(**inputs, use_cache=False).logits.tolist()))
"""


@pytest.mark.slow
@pytest.mark.peers
def test_transformers_runs_the_trained_tower(folder, tmp_path):
    import transformers
    from safetensors.numpy import save_file

    more = "images.train_tower=true", "optimizer.learning_rate=1e-2", "steps=2", "data.eval=null"
    run("sft", *settings(folder, SFT, *more), f"output_dir={tmp_path}/run", module="maxqwen")
    export = tmp_path / "run/export"
    image = noise(7)
    tokens = np.array([[1, 93, *[SHAPE.pad_token] * 6, 95, 2, 3]])
    inputs = dict(transformers.Qwen2VLImageProcessorPil.from_pretrained(export)(image, return_tensors="np"))
    inputs |= {"input_ids": tokens, "mm_token_type_ids": (tokens == SHAPE.pad_token).astype(np.int32)}
    save_file({name: np.ascontiguousarray(value) for name, value in inputs.items()}, tmp_path / "inputs")
    peers = os.environ.get("MAXQWEN_PEERS_PYTHON", Path(__file__).parents[2] / ".venv-peers/bin/python")
    theirs = json.loads(subprocess.check_output([peers, "-c", IN_TRANSFORMERS, export, tmp_path / "inputs"]))
    np.testing.assert_allclose(maxqwen.load_model(export).logits(tokens, images=[image]), theirs, atol=1e-4)
    assert True in changed_tensors(export, folder)
