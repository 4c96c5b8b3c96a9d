import shutil

import numpy as np
import pytest

from maxqwen.batch import pack
from maxqwen.chat import load_tokenizer
from maxqwen.config.reader import recipes_dir
from maxqwen.config.schema import DataConfig, RewardConfig
from maxqwen.data import Problem
from maxqwen.engine import Completion, Sampling
from maxqwen.hub import resolve_model
from maxqwen.rl.collect import Collector, rollout_metrics, training_samples
from maxqwen.rl.environment import MathEnvironment
from maxqwen.rl.evaluate import evaluation_metrics
from maxqwen.rl.prompts import render_prompts

MODEL = recipes_dir() / "quickstart/model"


class ScriptedEngine:
    """Answers each request with the same replies; one that does not end its turn counts as cut off."""

    def __init__(self, replies, stop_ids):
        self.replies, self.stop_ids = replies, stop_ids

    def submit(self, requests):
        self.requests = requests

    def step(self):
        return [
            Completion(request.id, index, 3, tokens, [-1.0] * len(tokens), tokens[-1] not in self.stop_ids)
            for request in self.requests
            for index, tokens in enumerate(self.replies)
        ]


def collect(tokenizer, replies, golds=("18",), thinking=None, **reward):
    environment = MathEnvironment("Answer in <answer> tags.", RewardConfig(**reward))
    problems = [Problem("How many?", gold, "test:1") for gold in golds]
    prompts = render_prompts(problems, environment, tokenizer, DataConfig(thinking=thinking), 10**6)
    replies = [tokenizer.encode(reply) if isinstance(reply, str) else reply for reply in replies]
    collector = Collector(ScriptedEngine(replies, tokenizer.stop_ids), tokenizer, environment)
    return collector.collect(prompts, len(replies), Sampling(99), (0,))


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(resolve_model(MODEL))


@pytest.mark.parametrize("thinking", [True, False, None])
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6"])
def test_an_ideal_answer_earns_full_reward_under_each_template(test_data, tmp_path, template, thinking):
    shutil.copytree(MODEL, tmp_path, dirs_exist_ok=True)
    shutil.copyfile(test_data / f"chat_templates/{template}.jinja", tmp_path / "chat_template.jinja")
    thinks = template != "qwen3_5_nothink" if thinking is None else thinking
    reasoning = ("<think>\n" if template == "qwen3" else "") + "It may be <answer>7</answer>."
    ideal = (f"{reasoning}\n</think>\n\n" if thinks else "") + "<answer>18</answer><|im_end|>"
    unclosed = f"{reasoning} <answer>18</answer><|im_end|>"
    [group] = collect(load_tokenizer(resolve_model(tmp_path)), [ideal, unclosed], thinking=thinking)
    assert group[0].score.rewards == {"correct": 1.0, "format": 0.1}
    if thinks:
        assert group[1].reward == 0


REPLIES = [
    "</think><answer>18</answer><|im_end|>",
    "</think>The final answer is 18.<|endoftext|>",
    "</think><answer>5</answer><|im_end|>",
    "</think>#### 18",
]


def test_correctness_and_format_are_separate_and_a_cut_off_reply_earns_nothing(tokenizer):
    assert [episode.reward for episode in collect(tokenizer, REPLIES)[0]] == [1.1, 1.0, 0.1, 0]
    assert [episode.reward for episode in collect(tokenizer, REPLIES, require_tags=True)[0]] == [1.1, 0, 0.1, 0]


def test_sampled_tokens_reach_the_trainer_unchanged(tokenizer):
    split_word = [token for letter in " apples" for token in tokenizer.encode(letter)]
    sampled = [*split_word, tokenizer.encode("€")[0], tokenizer.stop_ids[1]]
    assert tokenizer.encode(tokenizer.decode(sampled)) != sampled
    [group] = training_samples(collect(tokenizer, [sampled, REPLIES[0]]), mask_truncated=False)
    [batch] = pack(group[:1], 1, 128)
    trained = batch.loss_weights > 0
    assert batch.targets[trained].tolist() == sampled
    assert batch.loss_weights.sum() == pytest.approx(1)
    assert set(batch.versions[trained]) == {3} and (batch.advantages[trained] < 0).all()


def test_truncated_samples_can_be_masked_and_a_step_of_them_warns(tokenizer, caplog):
    [samples] = training_samples(collect(tokenizer, REPLIES), mask_truncated=True)
    assert [sample.loss_weights.any() for sample in samples] == [True, True, True, False]
    assert rollout_metrics(collect(tokenizer, REPLIES))["rollout/truncated"] == 0.25 and not caplog.text
    assert rollout_metrics(collect(tokenizer, REPLIES[3:] * 2))["rollout/truncated"] == 1
    assert "rollout.max_new_tokens" in caplog.text


def test_evaluation_reports_the_standard_error_over_problems(tokenizer):
    metrics = evaluation_metrics("set", collect(tokenizer, REPLIES, golds=["18", "5", "0"]))
    assert metrics["eval/set/accuracy"] == 0.25
    assert metrics["eval/set/accuracy_stderr"] == pytest.approx(np.std([0.5, 0.25, 0], ddof=1) / np.sqrt(3))
    assert (metrics["eval/set/format"], metrics["eval/set/truncated"]) == (0.5, 0.25)
