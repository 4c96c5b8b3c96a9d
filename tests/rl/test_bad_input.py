import json
import shutil
from types import SimpleNamespace

import pytest

from maxqwen.config.reader import read_config, recipes_dir
from maxqwen.config.schema import Config
from maxqwen.config.sources import keep_pins
from maxqwen.errors import UserError
from maxqwen.rl.train import RLTrainer
from tests.models import GOLDENS
from tests.runs import QUICKSTART, run


class Checked(Exception):
    """Ends a start once nothing but the folder and the weights is left to look at."""


class CheckedOnly(RLTrainer):
    def _build(self, given):
        super()._build(given)
        raise Checked(SimpleNamespace(config=self.config, identity=self._data.identity))


def job(*overrides, recipe="quickstart"):
    try:
        CheckedOnly(read_config(Config, recipe, overrides))
    except Checked as checked:
        return checked.args[0]


def test_mistakes_exit_2_with_one_line_and_leave_no_folder(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"question": "a", "answer": "1"}\n{"question": "b"}\n')
    for override, message in (
        ("rl.grop_size=4", "rl.group_size"),
        (f"data.train={tmp_path}/rows.jsonl", "rows.jsonl:2"),
    ):
        last_line = run("quickstart", override, f"output_dir={tmp_path}/run", code=2).stderr.splitlines()[-1]
        assert last_line.startswith("error: ") and message in last_line
    assert not (tmp_path / "run").exists()
    (tmp_path / "metrics.jsonl").write_text("someone else's")
    assert "metrics.jsonl was not written by a run" in run("quickstart", f"output_dir={tmp_path}", code=2).stderr
    assert (tmp_path / "metrics.jsonl").read_text() == "someone else's"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.max_prompt_tokens=5"], r"train.jsonl:1: the prompt has \d+ tokens, over data.max_prompt_tokens=5"),
        (["data.eval=/nowhere/test.jsonl"], "/nowhere/test.jsonl: no such file"),
        (["model.path=/nowhere"], "/nowhere: no such folder"),
        ([f"model.path={GOLDENS}/moe"], "has neither tokenizer.json"),
        ([f"model.path={GOLDENS}/moe", f"model.tokenizer={QUICKSTART}/model"], "vocabulary has 96"),
        (["rollout.mesh.tensor=8"], "rollout.mesh.tensor=8 does not divide"),
        (["rollout.device_fraction=0.75", "rollout.mesh.fsdp=6"], "rollout.mesh.fsdp=6 does not divide"),
        (["rollout.max_new_tokens=4000"], "trainer.row_length=256 is less than"),
        (["mesh.tensor=0"], "mesh.tensor"),
        (["rl.group_size=1"], "rl.group_size"),
        (["data.eval=null", "checkpoint.keep_best=eval/test/accuracy"], "needs an evaluation set"),
    ],
)
def test_a_mistake_is_named_before_any_weights_load(overrides, message):
    with pytest.raises(UserError, match=message):
        job(*overrides)


def test_long_prompts_are_skipped_only_on_request_and_counted(tmp_path, caplog):
    rows = [{"question": "How many?", "answer": 1}, {"question": "many " * 50, "answer": 2}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(UserError, match=r"rows\.jsonl:2.*data\.long_prompts=skip"):
        job(f"data.train={tmp_path}/rows.jsonl")
    assert job(f"data.train={tmp_path}/rows.jsonl", "data.long_prompts=skip").identity["data.train"].startswith("1 ")
    assert "1 of 2 prompts are too long" in caplog.text


def test_a_model_too_large_is_refused_from_its_config_alone(tmp_path):
    config = json.loads((QUICKSTART / "model/config.json").read_text()) | {"hidden_size": 2**16, "num_experts": 2**14}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"parameters\) needs at least [\d,.]+ GiB.*Try more devices.*quickstart"):
        job(f"model.path={tmp_path}", recipe="qwen35_35b_gsm8k")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["qwen35_35b_gsm8k", "qwen35_0.8b_gsm8k"])
def test_every_gsm8k_prompt_fits_the_recipes_limit(test_data, tmp_path, recipe):
    shutil.copytree(test_data / "tokenizer", tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    config = json.loads((QUICKSTART / "model/config.json").read_text()) | {"vocab_size": 248_320}
    tmp_path.chmod(0o700)
    (tmp_path / "config.json").write_text(json.dumps(config))
    data = [f"data.train={test_data}/gsm8k/train.jsonl", f"data.eval={test_data}/gsm8k/test.jsonl"]
    built = job(f"model.path={tmp_path}", "model.init=random", *data, recipe=recipe)
    assert built.identity["data.train"].startswith("7473 ")


def test_the_resolved_config_works_from_any_directory(monkeypatch):
    monkeypatch.chdir(QUICKSTART)
    resolved = job("model.path=./model", "data.train=train.jsonl", "data.eval=null").config
    assert (resolved.model.path, resolved.data.train) == (f"{QUICKSTART}/model", f"{QUICKSTART}/train.jsonl")


def test_every_recipe_is_valid():
    recipes = sorted(recipes_dir().glob("*.yml"))
    assert {read_config(Config, str(path)).output_dir for path in recipes} == {f"runs/{path.stem}" for path in recipes}


def test_a_resume_keeps_the_commits_that_the_run_began_with():
    earlier = read_config(
        Config, "qwen35_0.8b_gsm8k", ["model.revision=aaa", "data.revision=bbb", "data.eval_revision=c"]
    )
    now = keep_pins(read_config(Config, "qwen35_0.8b_gsm8k", ["data.revision=mine", "data.eval=other/set"]), earlier)
    assert (now.model.revision, now.data.revision, now.data.eval_revision) == ("aaa", "mine", None)
    more = keep_pins(read_config(Config, "qwen35_0.8b_gsm8k", ["data.eval=[openai/gsm8k, other/set]"]), earlier)
    assert more.data.eval_revision == {"openai/gsm8k": "c"}
