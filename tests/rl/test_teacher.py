"""On-policy distillation. The teacher's log-probs are compared with its whole logits, on each sample by itself."""

import json
import shutil

import jax
import numpy as np
import pytest

import maxqwen
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.data.batch import Sample, pack
from maxqwen.distributed.mesh import put, row_sharding
from maxqwen.errors import UserError
from maxqwen.plan.targets import parse_target
from maxqwen.rl.teacher import Teacher
from maxqwen.rl.train import preview
from maxqwen.rl.update import PolicyLearner
from maxqwen.train.scorer import Scorer
from tests.faults.support import STORED, workspace
from tests.models import GOLDENS, error, golden, mesh_of, shapes_of
from tests.rl.scripted import config_with, first_steps, play, sets_of, tokenizer_of
from tests.runs import QUICKSTART
from tests.workloads import plan_of, rl_workload

TEACHER = f"teacher.path={QUICKSTART}/model"
NO_REWARD = ["reward.correct=0", "reward.format=0"]


def short_reply(request, index):
    return [7, tokenizer_of().stop_ids[0]]


def rows_in(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.train={folder}/rows.jsonl"


def test_prompts_need_no_answers(tmp_path, caplog):
    prompts = rows_in(tmp_path, {"prompt": "Why?"}, {"prompt": "How?"})
    with pytest.raises(UserError, match="has no answer"):
        sets_of(prompts).training_set()
    assert [each.question for each in sets_of(prompts, TEACHER).training_set()[0]] == ["Why?", "How?"]
    assert "its episodes earn no reward" in caplog.text
    [[episode]], _ = play(short_reply, TEACHER, golds=[""])
    assert episode.rewards == {} and "correct" not in episode.info and episode.samples


def test_answers_that_are_only_partly_missing_are_a_fault_unless_nothing_is_rewarded(tmp_path):
    mixed = rows_in(tmp_path, {"question": "Why?"}, {"question": "How many?", "answer": "2"})
    with pytest.raises(UserError, match="has no answer"):
        sets_of(mixed, TEACHER).training_set()
    assert len(sets_of(mixed, TEACHER, *NO_REWARD).training_set()[0]) == 2


def test_groups_of_equal_rewards_are_neither_replaced_nor_skipped_nor_warned_of(caplog):
    [rollout], _ = first_steps(short_reply, "rl.objective=dapo", TEACHER)
    assert rollout.metrics["reward/uniform_groups"] == 1 and rollout.next_prompt == 4
    assert "nothing to learn" not in caplog.text
    assert not rl_workload(config_with("rl.kl_beta=0", TEACHER)).learns_only_from_advantages


def test_another_vocabulary_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match=r"goldens/moe has another vocabulary: its vocab_size is 96, .* 512"):
        maxqwen.RLTrainer("quickstart", {"teacher.path": GOLDENS / "moe", "output_dir": tmp_path / "run"})
    swapped = shutil.copytree(STORED / "inputs/model", tmp_path / "swapped")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    message = rf"swapped has another vocabulary: id {ids['b']} is 'b' to it, and 'a' to"
    with pytest.raises(UserError, match=message):
        maxqwen.RLTrainer("quickstart", {"teacher.path": swapped, "output_dir": tmp_path / "run"})
    with pytest.raises(UserError, match=message):
        preview(config_with(f"teacher.path={swapped}"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("path", "message"),
    [("/no/such/folder", "concerns the teacher"), (STORED / "rl/checkpoints/2", "`maxqwen export`")],
)
def test_a_teacher_must_be_a_model_that_stays(path, message):
    with pytest.raises(UserError, match=message):
        rl_workload(config_with(f"teacher.path={path}"))


def test_a_plan_counts_the_teacher(test_data):
    def plan(*overrides):
        config = read_config(Config, "qwen35_0.8b_gsm8k", [f"model.path={models}/Qwen3.5-0.8B", *overrides])
        return plan_of(config, parse_target("h200-2"))

    models = test_data / "configs"
    alone = plan()
    taught = plan(f"teacher.path={models}/Qwen3.5-35B-A3B")
    # Its 34.66B parameters in bf16 over two chips. The few norms and routers are FP32.
    assert taught.memory["shared"].by_kind["teacher"] == pytest.approx(34_660_610_688 * 2 / 2, rel=2e-3)
    assert taught.peak_bytes_per_chip > alone.peak_bytes_per_chip + 30 * 2**30
    assert taught.phases["teacher"].flops > taught.phases["rollout"].flops
    assert "  teacher" in str(taught) and "  teacher" not in str(alone)


def test_a_dense_teacher_on_an_moe_s_mesh_equals_transformers():
    expected, mesh = golden("qwen3"), mesh_of(expert=2)
    tokens = expected["tokens"][0, :17]
    teacher = Teacher(str(GOLDENS / "qwen3"), None).load(shapes_of("moe"), mesh)
    [batch] = pack([Sample(tokens, np.ones(17))], 2, 16)
    wanted = np.asarray(jax.nn.log_softmax(expected["logits"][0]))[np.arange(16), tokens[1:]]
    assert error(np.asarray(Scorer(mesh)(teacher, put(batch, row_sharding(mesh))))[0], wanted) < 1e-4


def watch_learning(monkeypatch):
    """Collects each step's episodes, and the batches that they became."""
    steps = []
    learn, update_policy = PolicyLearner.learn, PolicyLearner.update_policy

    def watched_learn(self, rollout, version):
        steps.append([[episode for group in rollout.groups for episode in group]])
        return learn(self, rollout, version)

    def watched_update(self, batches, *arguments):
        steps[-1].append(jax.device_get(batches))
        return update_policy(self, batches, *arguments)

    monkeypatch.setattr(PolicyLearner, "learn", watched_learn)
    monkeypatch.setattr(PolicyLearner, "update_policy", watched_update)
    return steps


def check_step(episodes, batches, metrics, teacher, weight, temperature):
    """The metric and every advantage follow the formula."""
    samples = [episode.samples[0] for episode in episodes]
    tokens = np.array([np.pad(sample.tokens, (0, 64 - len(sample.tokens))) for sample in samples])
    logprobs = np.asarray(jax.nn.log_softmax(teacher.logits(tokens) / temperature))
    gaps, advantages = [], []
    for episode, sample, rows in zip(episodes, samples, logprobs, strict=True):
        for at in np.flatnonzero(sample.scored):
            gaps.append(sample.signals["sampler_logprobs"][at] - rows[at - 1, sample.tokens[at]])
            advantages.append(episode.advantage - weight * gaps[-1])
    assert np.mean(gaps) > 1 and metrics["policy/teacher_kl"] == pytest.approx(np.mean(gaps), rel=1e-5)
    trained = np.concatenate([batch.signals["advantages"][batch.scored] for batch in batches])
    np.testing.assert_allclose(np.sort(trained), np.sort(advantages), atol=1e-4)


@pytest.mark.slow
def test_a_larger_moe_teaches_beside_a_reward_and_a_resume_checks_it(tmp_path, monkeypatch):
    monkeypatch.chdir(workspace(tmp_path))
    shutil.copytree(QUICKSTART / "model", "teacher")
    steps = watch_learning(monkeypatch)
    settings = ["teacher.path=teacher", "teacher.weight=0.5", "rollout.temperature=0.8", "data.eval=null"]
    settings += ["trainer.share_prompts=true", "rl.max_staleness=1", "rollout.device_fraction=0.5", "rl.kl_beta=0"]
    settings += ["mesh.expert=2", "rl.group_size=4"]
    with maxqwen.RLTrainer("rl.yml", settings) as trainer:
        metrics = [trainer.step(), trainer.step()]
    assert any(episode.advantage for episode in steps[0][0]) and steps[0][1][0].layout.paths
    teacher = maxqwen.load_model(QUICKSTART / "model")
    for step, logged in zip(steps, metrics, strict=True):
        check_step(*step, logged, teacher, weight=0.5, temperature=0.8)
    changes = {
        "teacher.path=model": r"the teacher's weights was \w+",
        "teacher.path=null": "the teacher was at teacher.path and is none",
        "teacher.weight=2": "teacher.weight was 0.5 and is 2.0",
    }
    for change, message in changes.items():
        with pytest.raises(UserError, match=message):
            maxqwen.RLTrainer("rl.yml", [change])
    shutil.move("teacher", "moved")
    with maxqwen.RLTrainer("rl.yml", ["teacher.path=moved"]) as trainer:
        logged = trainer.step()
        assert trainer.steps_done == 3
    check_step(*steps[-1], logged, teacher, weight=0.5, temperature=0.8)
