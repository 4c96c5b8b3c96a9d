"""Plans of the shipped recipes, with no hub and no public files."""

import json
import re
import shutil

import pytest

from maxqwen.cli import plan as command
from maxqwen.config.architecture import read_architecture, read_balance_weight
from maxqwen.config.reader import recipes_dir
from maxqwen.config.vision import parse_vision
from maxqwen.errors import UserError
from maxqwen.plan.released import PIXELS, RELEASED

# The hardware that each recipe's first lines name, and its kind of training.
RECIPES = {
    "quickstart": ("v6e-1", "rl"),
    "quickstart_dpo": ("v6e-1", "dpo"),
    "quickstart_sft": ("v6e-1", "sft"),
    "qwen35_0.8b_gsm8k": ("h100", "rl"),
    "qwen35_35b_gsm8k": ("v5p-64", "rl"),
    "qwen35_35b_gsm8k_lora": ("h200", "rl"),
    "qwen35_35b_sft_128k": ("v5p-32", "sft"),
    "qwen35_35b_sft_128k_mxfp8": ("b200-16", "sft"),
    "qwen35_4b_geometry_lora": ("h100", "rl"),
    "qwen35_4b_math_m2po": ("h200-8", "rl"),
    "qwen35_4b_tools_lora": ("h100", "rl"),
    "qwen3_1.7b_math_m2po": ("h200-8", "rl"),
    "qwen3_8b_math_m2po": ("h200-8", "rl"),
}


@pytest.fixture
def plan(monkeypatch, capsys):
    def no_hub(name, *_):
        raise UserError(f"the hub was asked for {name}")

    def planned(recipe, target, *more):
        command.main([recipe, "--target", target, *more])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in more else printed

    monkeypatch.setattr("maxqwen.storage.hub.list_repo", no_hub)
    return planned


@pytest.mark.parametrize("recipe", sorted(path.stem for path in recipes_dir().glob("*.yml")))
def test_every_recipe_is_planned_for_its_hardware(plan, recipe):
    target, kind, *settings = RECIPES[recipe]
    result = plan(recipe, target, "--json", *settings)
    assert (result["fits"], result["training"]) == (True, kind)


@pytest.mark.parametrize(
    ("recipe", "target", "rows"),
    [("qwen35_35b_gsm8k_lora", "h200", 16), ("qwen35_0.8b_gsm8k", "h200", 4), ("qwen35_4b_tools_lora", "h100", 4)],
)
def test_a_plan_names_the_passes_that_a_run_on_the_card_chose(plan, recipe, target, rows):
    assert f"rows_per_device={rows} trainer.remat=elementwise trainer.unroll_layers=true" in plan(recipe, target)


@pytest.mark.parametrize("name", RELEASED)
def test_the_sizes_are_those_of_the_released_file(test_data, tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(RELEASED[name]))
    for read in (read_architecture, read_balance_weight):
        assert read(tmp_path / "config.json") == read(test_data / "configs" / name.partition("/")[2] / "config.json")
    released = json.loads((test_data / "configs" / name.partition("/")[2] / "config.json").read_text())
    if "vision_config" in released:
        assert parse_vision(RELEASED[name], PIXELS) == parse_vision(released, PIXELS)


def test_a_teacher_and_a_tokenizer_need_no_hub_and_a_revision_does(plan):
    arguments = "qwen35_0.8b_gsm8k", "h200", "teacher.path=hf://Qwen/Qwen3.5-4B", "model.tokenizer=some/words"
    held = plan(*arguments, "--json")["memory"]["shared"]["by_kind"]
    assert held["teacher"] == pytest.approx(2 * 4_205_751_296, rel=0.01)
    assert "Model    Qwen/Qwen3.5-0.8B: " in plan(*arguments)
    with pytest.raises(UserError, match=r"the hub was asked for Qwen/Qwen3\.5-0\.8B"):
        plan(*arguments, "model.revision=older")


def test_a_folder_with_a_released_models_name_is_read(plan, tmp_path, monkeypatch):
    shutil.copytree(recipes_dir() / "quickstart/model", tmp_path / "Qwen/Qwen3.5-0.8B")
    monkeypatch.chdir(tmp_path)
    assert plan("qwen35_0.8b_gsm8k", "h100", "--json")["parameters"] < 2e6


@pytest.mark.slow
def test_the_roofline_counts_every_turn(plan):
    """Prompts of 1,792 tokens leave room for three earlier replies of 512 within the limit of 3,584."""
    recipe = "qwen35_4b_tools_lora", "b200", "lora.rank=0", "trainer.share_prompts=false", "trainer.remat=full"
    one_long_turn = "environment.max_turns=1", "rollout.max_new_tokens=2048", "trainer.row_length=5632"
    many, long = (plan(*recipe, "--json", *settings)["roofline"] for settings in ((), one_long_turn))
    assert "an episode has 4 turn(s)" in " ".join(many["assumptions"])
    assert many["flops_per_step"] == long["flops_per_step"] and many["phases"]["rollout"] == long["phases"]["rollout"]
    mixed = "tasks={a: {train: a.csv, weight: 3}, b: {train: b.csv, environment: 'e.py:Task', max_turns: 3}}"
    assert "an episode has 1.5 turn(s)" in plan(*recipe, mixed)


def test_shared_chips_show_their_caches(plan):
    printed = plan("qwen35_4b_tools_lora", "h100")
    training, sampling = map(float, re.search(r"caches +(\S+) +(\S+)", printed).groups())
    # 128 slots of 1,024 tokens in 8 attention layers, and of a state in each of 24 GDN layers.
    least = 128 * (1024 * 8 * 2 * 4 * 256 * 2 + 24 * 32 * 128 * 128 * 4) / 2**30
    assert re.search(r"training +sampling", printed) and training == 0 and least < sampling < 1.2 * least
