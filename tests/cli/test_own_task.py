"""`maxqwen init` and `maxqwen eval`, as a user meets them."""

import json
import runpy

import pytest

from maxqwen.cli import evaluate, init
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.errors import UserError
from maxqwen.rl.train import preview
from tests.envs.test_tool_env import played
from tests.runs import read_metrics, run


@pytest.mark.parametrize("options", [[], ["--multi-turn"], ["--tools"]])
def test_init_writes_a_task_that_can_be_moved_and_never_overwrites(tmp_path, options):
    init.main([str(tmp_path / "first"), *options])
    folder = (tmp_path / "first").rename(tmp_path / "my task")
    config = read_config(Config, str(folder / "rl.yml"))
    assert preview(config)[0].startswith("# Prompt 1 of") and config.output_dir == f"{folder}/runs/rl"
    assert read_config(Config, str(folder / "sft.yml")).data.train == f"{folder}/solutions_train.jsonl"
    (folder / "environment.py").unlink()
    (folder / "rl.yml").write_text("mine")
    with pytest.raises(UserError, match=r"already has rl\.yml"):
        init.main([str(folder), *options])
    assert (folder / "rl.yml").read_text() == "mine" and not (folder / "environment.py").exists()


def test_eval_refuses_to_do_nothing_or_to_overwrite(tmp_path):
    with pytest.raises(UserError, match="nothing to evaluate on"):
        evaluate.main(["quickstart", "data.eval=null"])
    with pytest.raises(UserError, match="must be a new file"):
        evaluate.main(["quickstart", "--completions", __file__])


@pytest.mark.slow
def test_a_multi_turn_task_trains_adapters_that_resume_export_evaluate_and_chat(tmp_path):
    def maxqwen(*arguments):
        return run(*arguments, module="maxqwen").stdout

    maxqwen("init", tmp_path, "--multi-turn")
    config, folder = tmp_path / "rl.yml", tmp_path / "runs/rl"
    settings = ["eval.limit=16", "eval.samples=4", "rollout.slots=64"]
    training = [*settings, "lora.rank=4", "optimizer.learning_rate=3e-3", "rl.prompts_per_step=4", "checkpoint.every=1"]
    maxqwen("rl", config, *training, "steps=1")
    maxqwen("rl", config, *training, "steps=2")
    first, one, two = read_metrics(folder)
    assert 1 < two["rollout/turns"] < 2 and two["reward/retry"] < 0 and two["policy/logprob_gap"] < 1e-4
    assert one["policy/kl"] < 1e-9 < two["policy/kl"] and two["grad_norm"] > 0
    assert sum(file.stat().st_size for file in (folder / "checkpoints/2").rglob("*")) < 1.5e6
    maxqwen("export", folder, tmp_path / "again", "--adapter")
    weights = "adapter_model.safetensors"
    assert (tmp_path / "again" / weights).read_bytes() == (folder / "adapter" / weights).read_bytes()

    adapter = f"model.path={folder}/adapter"
    scores = json.loads(maxqwen("eval", config, *settings, adapter, "--json", "--completions", tmp_path / "all.jsonl"))
    assert scores == {name: two[name] for name in scores} != {name: first[name] for name in scores}
    assert scores["eval/test/pass@4"] > scores["eval/test/accuracy"] > 0
    assert len((tmp_path / "all.jsonl").read_text().splitlines()) == 64
    assert f"test  16        {scores['eval/test/accuracy']:.1%} ± " in maxqwen("eval", folder / "config.yml")
    assert "25" in maxqwen(
        "chat", folder / "adapter", "--prompt", "Ada has 20 pens, gets 2 and then finds 3. How many now?"
    )


@pytest.mark.slow
def test_the_starters_sft_config_runs_also_with_adapters(tmp_path):
    init.main([str(tmp_path)])
    run(tmp_path / "sft.yml", "steps=3", "lora.rank=4", "eval.limit=20", module="maxqwen.sft.train")
    rows = read_metrics(tmp_path / "runs/sft")
    [name] = [name for name in rows[0] if name.endswith("/loss")]
    assert rows[-1][name] < rows[0][name] and (tmp_path / "runs/sft/adapter/adapter_config.json").exists()


def test_the_tool_starters_solutions_earn_its_whole_reward(tmp_path):
    init.main([str(tmp_path), "--tools"])
    for line in (tmp_path / "solutions_test.jsonl").read_text().splitlines()[:10]:
        question, called, result, answered = json.loads(line)["messages"]
        row = {"question": question["content"], "answer": answered["content"].strip("</answer>")}
        task = runpy.run_path(str(tmp_path / "environment.py"))["Task"]
        [episode], engine = played(task, called["content"], answered["content"], rows=[row])
        assert episode.rewards == {"correct": 1, "used_tool": 0.1} and result["content"] == row["answer"]
        assert f"tool\n{row['answer']}<|im_end|>" in engine.tokenizer.decode(engine.requests[1].prompt)
