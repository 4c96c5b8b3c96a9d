import itertools
import shutil

import numpy as np
import pytest

from maxqwen import StepResult
from maxqwen.data.batch import pack
from maxqwen.errors import UserError
from maxqwen.rl.evaluation import evaluation_metrics, pass_at
from maxqwen.rl.metrics import rollout_metrics
from tests.rl.scripted import (
    first_steps,
    play,
    samples_of,
    sets_of,
    tokenizer_of,
)
from tests.runs import QUICKSTART

MODEL = QUICKSTART / "model"
STOP = tokenizer_of().stop_ids[0]


def collect(tokenizer, replies, *overrides, golds=("18",)):
    return play(lambda _, index: replies[index], *overrides, size=len(replies), golds=golds, tokenizer=tokenizer)[0]


@pytest.fixture
def tokenizer():
    return tokenizer_of()


@pytest.mark.parametrize("thinking", [True, False, None])
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6"])
def test_an_ideal_answer_earns_full_reward_under_each_template(test_data, tmp_path, template, thinking):
    shutil.copytree(MODEL, tmp_path, dirs_exist_ok=True)
    shutil.copyfile(test_data / f"chat_templates/{template}.jinja", tmp_path / "chat_template.jinja")
    thinks = template != "qwen3_5_nothink" if thinking is None else thinking
    reasoning = ("<think>\n" if template == "qwen3" else "") + "It may be <answer>7</answer>."
    ideal = (f"{reasoning}\n</think>\n\n" if thinks else "") + "<answer>18</answer><|im_end|>"
    unclosed = f"{reasoning} <answer>18</answer><|im_end|>"
    [group] = collect(tokenizer_of(tmp_path), [ideal, unclosed], f"data.thinking={thinking}")
    assert group[0].rewards == {"correct": 1.0, "format": 0.1}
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
    assert [episode.reward for episode in collect(tokenizer, REPLIES, "reward.require_tags=true")[0]] == [
        1.1,
        0,
        0.1,
        0,
    ]


def test_sampled_tokens_reach_the_trainer_unchanged(tokenizer):
    split_word = [token for letter in " apples" for token in tokenizer.encode(letter)]
    sampled = [*split_word, tokenizer.encode("€")[0], tokenizer.stop_ids[1]]
    assert tokenizer.encode(tokenizer.decode(sampled)) != sampled
    [group], _ = samples_of(collect(tokenizer, [sampled, REPLIES[0]]))
    [batch] = pack(group[:1], 1, 128)
    trained = batch.loss_weights > 0
    assert batch.targets[trained].tolist() == sampled
    assert batch.loss_weights.sum() == pytest.approx(1)
    assert set(batch.signals["versions"][trained]) == {3} and (batch.signals["advantages"][trained] < 0).all()


def test_truncated_samples_can_be_masked_and_a_step_of_them_warns(tokenizer, caplog):
    [samples], count = samples_of(collect(tokenizer, REPLIES), "rl.mask_truncated=true")
    assert [sample.loss_weights.any() for sample in samples] == [True, True, True, False] and count == 3
    assert rollout_metrics(collect(tokenizer, REPLIES))["rollout/truncated"] == 0.25 and not caplog.text
    assert rollout_metrics(collect(tokenizer, REPLIES[3:] * 2))["rollout/truncated"] == 1
    assert "rollout.max_new_tokens" in caplog.text


def test_evaluation_reports_the_standard_error_over_problems(tokenizer):
    metrics = evaluation_metrics("set", collect(tokenizer, REPLIES, golds=["18", "5", "0"]))
    assert metrics["eval/set/accuracy"] == 0.25
    assert metrics["eval/set/accuracy_stderr"] == pytest.approx(np.std([0.5, 0.25, 0], ddof=1) / np.sqrt(3))
    assert (metrics["eval/set/format"], metrics["eval/set/truncated"]) == (0.5, 0.25)
    assert [metrics[f"eval/set/pass@{k}"] for k in (1, 2, 4)] == pytest.approx([1 / 4, (5 / 6 + 1 / 2) / 3, 2 / 3])


@pytest.mark.parametrize("right", range(7))
@pytest.mark.parametrize("k", [1, 2, 4, 6])
def test_pass_at_k_is_the_mean_over_every_subset(k, right):
    assert pass_at(k, 6, right) == pytest.approx(np.mean([min(s) < right for s in itertools.combinations(range(6), k)]))


def test_sets_are_named_by_their_files_or_by_the_config(test_data, tokenizer):
    def names(setting):
        sets = sets_of(setting, "eval.limit=2", tokenizer=tokenizer).evaluation_sets(None)
        return [each.name for each in sets.values()]

    files = sorted((test_data / "math").glob("*.jsonl"))
    assert names(f"data.eval=[{', '.join(map(str, files))}]") == [file.stem for file in files] and len(files) == 5
    same_stem = f"{QUICKSTART}/test.jsonl", f"{test_data}/gsm8k/test.jsonl"
    assert names("data.eval={{toy: {}, real: {}}}".format(*same_stem)) == ["toy", "real"]
    with pytest.raises(UserError, match=r"repeats a source or the name 'test'\. Name the sets"):
        names("data.eval=[{}, {}]".format(*same_stem))


def test_each_step_and_group_draws_its_own_problems_and_samples():
    rollouts, engine = first_steps(lambda _, index: REPLIES[index], steps=2)
    origins = [group[0].origin for rollout in rollouts for group in rollout.groups]
    assert len(set(origins)) == len({request.seed for request in engine.requests}) == len(engine.requests) == 8


def test_dapo_replaces_uniform_groups_and_penalises_length():
    def reply(request, index):  # The first group of each draw is uniform in its rewards, though not in its lengths.
        tagged = request.seed[-1] > 0 and index == 0
        return tokenizer_of().encode("</think>" + "<answer>0</answer>" * tagged) + [7] * 5 * index + [STOP]

    [rollout], engine = first_steps(reply, "rl.objective=dapo", "rollout.max_new_tokens=8", "rl.overlong_tokens=4")
    assert len({request.seed for request in engine.requests}) == rollout.next_prompt == 4 + 4
    assert len(rollout.groups) == 3 and rollout.metrics["reward/uniform_groups"] == 0.25
    assert (rollout.metrics["rollout/resampled"], rollout.metrics["rollout/missing_groups"]) == (4, 1)
    assert [episode.rewards["overlong"] for episode in rollout.groups[0][1:]] == [-0.75]
    [rollout], _ = first_steps(
        lambda request, index: REPLIES[2 if request.seed[3:] == (0,) else index * 3], "rl.objective=dapo"
    )
    assert (len(rollout.groups), rollout.next_prompt) == (4, 5)


def test_an_advantage_gets_whole_groups_together_and_no_failed_episode(tokenizer):
    groups, calls = collect(tokenizer, REPLIES, golds=["18", "5", "18", "18"]), []
    for episode in (groups[2][0], *groups[3][1:]):
        episode.failure = "lost"

    def doubled(rewards):
        calls.append(rewards.tolist())
        rewards *= 2
        return rewards

    samples, _ = samples_of(groups, advantage=doubled)
    assert calls == [[[1.1, 1, 0.1, 0], [0.1, 0, 1.1, 0]], [[1, 0.1, 0]]]
    advantages = [[sample.signals["advantages"][-1] for sample in group] for group in samples]
    assert advantages == [pytest.approx(row) for row in ([2.2, 2, 0.2, 0], [0.2, 0, 2.2, 0], [2, 0.2, 0], [0])]


@pytest.mark.parametrize(
    ("advantage", "message"),
    [(np.mean, r"the rewards' shape, \(1, 4\), and returned \(\)"), (lambda r: r * np.nan, "must be finite")],
)
def test_an_advantage_that_cannot_be_trained_on_is_refused(tokenizer, advantage, message):
    with pytest.raises(UserError, match=message):
        samples_of(collect(tokenizer, REPLIES), advantage=advantage)


class Talk:
    ROLES = ("tool", "tool", "user", "user", "tool", "user")

    def reset(self, task):
        self.roles = iter(self.ROLES)
        return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is <think>?"}]

    def step(self, reply):
        return StepResult([{"role": next(self.roles, "user"), "content": "Go on."}], done=False)


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", None])
def test_each_turn_can_resume_from_what_an_earlier_request_had_kept(test_data, tmp_path, template, thinking):
    shutil.copytree(MODEL, tmp_path, dirs_exist_ok=True)
    if template:
        shutil.copyfile(test_data / f"chat_templates/{template}.jinja", tmp_path / "chat_template.jinja")
    tokenizer = tokenizer_of(tmp_path)
    reasoning = ("<think>\n" * (template == "qwen3") + "Hm.\n</think>\n\n") * thinking
    reply = tokenizer.encode(f"{reasoning}Yes.<|im_end|>")
    settings = f"environment.name={__name__}:Talk", f"data.thinking={thinking}", "environment.max_turns=7"
    requests = play(lambda *_: reply, *settings, tokenizer=tokenizer)[1].requests
    assert [request.resumable for request in requests] == [True] * 6 + [False]
    snapshots, unused = [], []
    for request, later in itertools.pairwise(requests):
        if request.stable_tokens:
            snapshots.append(request.prompt[: request.stable_tokens])
            unused.append(snapshots[-1])
        if later.prompt[: len(request.prompt) + len(reply)] != [*request.prompt, *reply]:
            kept = snapshots[-1]
            assert later.prompt[: len(kept)] == kept and tokenizer.decode(kept[-1:]) == "<|im_start|>"
            # No later start of a turn is shared, so no snapshot could have saved more than a role's name.
            shared = next(
                at for at, (a, b) in enumerate(zip([*request.prompt, *reply], later.prompt, strict=False)) if a != b
            )
            assert kept[-1] not in later.prompt[len(kept) : shared]
            unused = [each for each in unused if each != kept]
    assert not unused and not requests[-1].stable_tokens
    assert bool(snapshots) == (template is not None or not thinking)


def judge(reply, task):
    return 1


def test_an_episode_of_one_turn_asks_the_engine_to_keep_nothing(test_data, tmp_path):
    shutil.copytree(MODEL, tmp_path, dirs_exist_ok=True)
    shutil.copyfile(test_data / "chat_templates/qwen3_5_think.jinja", tmp_path / "chat_template.jinja")
    judged, once = [f"environment.name={__name__}:judge"], [f"environment.name={__name__}:Talk"]
    for settings in ([], judged, [*once, "environment.max_turns=1"]):
        [request] = play(lambda *_: [STOP], *settings, tokenizer=tokenizer_of(tmp_path))[1].requests
        assert (request.resumable, request.stable_tokens, request.oldest_version) == (False, 0, None)
