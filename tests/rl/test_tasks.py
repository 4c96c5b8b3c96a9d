"""Mixes of tasks and the retirement of solved problems: with a scripted engine, and then in real runs."""

import json
import logging
import random
import re
import time
from collections import Counter

import pytest

from maxqwen import RLTrainer, StepResult
from maxqwen.cli import evaluate, plan, rl
from maxqwen.config.history import History
from maxqwen.config.reader import dump_config, read_config, read_request, settings_of
from maxqwen.config.resume import resume_settings, start_settings
from maxqwen.config.schema import Config
from maxqwen.config.sources import keep_pins, resolved, with_task_settings
from maxqwen.config.tasks import task_settings
from maxqwen.data.order import PromptOrder, mixed_order
from maxqwen.errors import UserError
from maxqwen.integrations.xpk.inputs import Inputs
from maxqwen.rl.async_rollouts import AsyncRollouts
from maxqwen.rl.curriculum import after_playing, as_stored, mix_of, resumed
from maxqwen.rl.episodes import Episode
from maxqwen.rl.rollouts import Rollouts, Training
from maxqwen.rl.sets import load_sets
from maxqwen.rl.tasks import open_tasks
from maxqwen.train.settings import settle
from tests.rl.scripted import SlotEngine, config_with, publish, tokenizer_of
from tests.runs import QUICKSTART, checksum, read_metrics, two_layers
from tests.workloads import rl_workload


def numbers(size, seed, easy=0):
    for number in range(10**9):  # It need not stop by itself.
        yield {"question": f"{seed} {number}", "answer": "7", "is_easy": number < easy}


def solves_easy(reply, task):
    return float(task["is_easy"])


def mostly_checksum(reply, task):
    return 1 if task["is_easy"] else checksum(reply, task)


def unseeded(size, seed):
    return [{"question": str(random.SystemRandom().random()), "answer": "1"} for _ in range(size)]


class TwoTurns:
    def reset(self, task):
        return [{"role": "user", "content": task["question"]}]

    def step(self, reply):
        return StepResult([{"role": "user", "content": "More."}], {"turn": 5}, done=False, info={"correct": False})


def task(name, environment=None, **settings):
    settings = {"generator": f"{__name__}:numbers", "eval": None} | settings
    return (
        f"tasks.{name}={json.dumps(settings | ({'environment': f'{__name__}:{environment}'} if environment else {}))}"
    )


def steps_of(*overrides, steps=6, after=None, delay=0):
    """The rollouts of a run, or of its resume `after` that many steps and that rollout."""
    config = config_with("rl.prompts_per_step=4", "rl.group_size=2", "rollout.max_new_tokens=99", *overrides)
    tasks = open_tasks(task_settings(config), tokenizer_of(), 10**6)
    sets = {name: each.train for name, each in load_sets(tasks, None).items()}
    mix = mix_of(sets, {name: each.weight for name, each in tasks.items()}, config.seed)
    engine = SlotEngine(lambda *_: "</think><answer>7</answer><|im_end|>", rl_workload(config).slots)
    rollouts = (AsyncRollouts if config.rl.max_staleness else Rollouts)(engine, tasks)
    training = Training(mix, config.rl, rl_workload(config).sampling, rl_workload(config).slots, config.seed, None)
    done, last = after or (0, None)
    start = (last.next_prompt, 0, json.loads(json.dumps(as_stored(last.curriculum)))) if last else (0,)
    with rollouts.running(training, range(done + 1, steps + 1), *start):
        return [time.sleep(delay) or publish(rollouts, version) or rollouts.next() for version in range(done, steps)]


def drawn(steps):
    return [group[0].origin for rollout in steps for group in rollout.groups]


def test_tasks_take_turns_by_weight_and_each_has_its_own_epochs():
    order = mixed_order({"b": 5, "a": 15}, {"b": 1, "a": 3}, seed=4)
    keys = [order[at] for at in range(40)]
    assert all(Counter(name for name, _ in keys[at : at + 4]) == {"a": 3, "b": 1} for at in range(37))
    for name, size in (("a", 15), ("b", 5)):
        own = [index for each, index in keys if each == name]
        assert all(sorted(own[at : at + size]) == list(range(size)) for at in range(0, len(own), size))
    assert keys == [mixed_order({"a": 15, "b": 5}, {"a": 3, "b": 1}, seed=4)[at] for at in range(40)]
    alone = mixed_order({"": 9}, {"": 1}, seed=4)
    assert [alone[at][1] for at in range(10**6, 10**6 + 30)] == PromptOrder(9, seed=4).take(10**6, 30)


def test_each_task_has_its_environment_limits_and_metrics():
    maths = task("maths", size=5, weight=3, instruction="Quick!")
    [step] = steps_of(maths, task("chat", "TwoTurns", size=3, max_turns=2), steps=1)
    wanted = {"maths/reward": 1.1, "maths/rewards/correct": 1, "maths/problems": 3, "maths/turns": 1}
    wanted |= {"chat/reward": 10, "chat/rewards/turn": 10, "chat/problems": 1, "chat/turns": 2}
    assert {name: step.metrics[f"task/{name}"] for name in wanted} == pytest.approx(wanted)
    records = [group[0].record() for group in step.groups]
    assert Counter((each["task"], "Quick!" in each["prompt"]) for each in records) == {
        ("maths", True): 3,
        ("chat", False): 1,
    }


MIX = task("a", "solves_easy", size=6, options={"easy": 4}), task("b", "TwoTurns", size=5, max_turns=1)


@pytest.mark.parametrize("objective", ["grpo", "dapo"])
def test_a_solved_problem_is_drawn_retire_after_times_and_no_other_is_retired(objective):
    steps = steps_of(*MIX, "rl.retire_after=2", f"rl.objective={objective}", "rl.max_resamples=1", steps=9)
    assert [steps[-1].metrics[name] for name in ("rollout/retired", "task/a/retired", "task/b/retired")] == [4, 4, 0]
    assert steps[-1].curriculum.streaks == {("a", index): 2 for index in range(4)}
    assert set(drawn(steps[-3:])) == {"a(seed=0)[4]", "a(seed=0)[5]", *(f"b(seed=0)[{n}]" for n in range(5))}


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_resume_draws_what_an_unbroken_run_does_however_far_the_sampler_was_ahead(staleness):
    settings = *MIX, "rl.retire_after=1", f"rl.max_staleness={staleness}"
    whole = steps_of(*settings, steps=7)
    assert whole[1].metrics["rollout/retired"] > 0
    assert drawn(steps_of(*settings, steps=7, after=(2, whole[1]), delay=0.01)) == drawn(whole[2:])


def test_when_all_are_retired_they_return(caplog):
    steps = steps_of(task("maths", size=8), "rl.retire_after=1", steps=4)
    assert [step.metrics["rollout/retired"] for step in steps] == [4, 0, 4, 0]
    assert set(Counter(drawn(steps)).values()) == {2} and caplog.text.count("8 of the 8 problems are retired") == 2


def test_a_run_without_tasks_retires_too_and_can_stop_doing_so(tmp_path):
    rows = [{"question": str(n), "answer": 7 + n % 2} for n in range(8)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = f"data.train={tmp_path}/a.jsonl", "data.eval=null"
    steps = steps_of(*data, "rl.retire_after=1", steps=3)
    assert [steps[2].metrics[name] for name in ("rollout/retired", "reward/correct")] == [4, 0]
    assert (
        not any(name.startswith("task/") for name in steps[2].metrics) and "task" not in steps[2].groups[0][0].record()
    )
    assert len(set(drawn(steps_of(*data, steps=8, after=(3, steps[2]))))) == 8


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("data: {train: a.jsonl}\ntasks: {a: {train: a.jsonl}}", [], "yml:2: tasks and data.train are both given"),
        ("tasks: {a: {train: a.jsonl}}", ["data.train=openai/gsm8k"], "tasks and data.train are both given"),
        ("", ["data.train=a.jsonl", "tasks.a.train=a.jsonl"], "tasks and data.train are both given"),
        ("tasks: {a: {train: a.jsonl}}", ["environment.name=a:b"], "set tasks.NAME.environment instead"),
        ("tasks: {a: {train: a.jsonl}}", ["data.eval=b.jsonl"], "set tasks.NAME.eval instead"),
        ("tasks: {a: {weight: 2}}", [], "tasks.a: a task needs exactly one of train and generator"),
        ("tasks: {a: {train: a.jsonl, size: 5}}", [], "size is for a generator"),
        ("tasks: {a: {train: a.jsonl, wieght: 2}}", [], r"unknown key tasks.a.wieght. Did you mean weight\?"),
        ("tasks: {a: {train: a.jsonl, weight: 0}}", [], "yml:2: tasks.a.weight must be greater"),
        ("tasks: {a/b: {train: a.jsonl}}", [], "'a/b' is not"),
        ("tasks: {a: {train: a.jsonl}}", ["tasks.b=null"], "tasks.b is null, but is not there .* There are: a"),
        ("tasks: [a.jsonl]", [], "tasks must be a section of keys"),
        ("tasks: {a: {generator: gone.py:rows}}", [], "tasks.a.generator: gone.py: no such file"),
        ("tasks: {a: {train: a.jsonl, environment: python:judge}}", [], "pass it to the trainer again as tasks="),
        ("tasks: {a: {train: gone.jsonl}}", [], "(?s)gone.jsonl.*This concerns the task a"),
        ("", [task("a", options={"hard": 1})], "tasks.a.generator gave no rows .* argument 'hard'"),
    ],
)
def test_bad_tasks_are_refused_by_name(tmp_path, text, overrides, message):
    (tmp_path / "c.yml").write_text(f"base_config: quickstart\n{text}")
    with pytest.raises(UserError, match=message):
        config = settle("rl", tmp_path / "c.yml", [f"output_dir={tmp_path}/run", *overrides])[0]
        load_sets(open_tasks(task_settings(config), tokenizer_of(), 10**6), None)


def streaks_after(*groups, settings=()):
    """The streak of a set's only problem after each of these groups."""
    config = config_with("rl.prompts_per_step=1", "rl.retire_after=9", *settings).rl
    mix = mix_of({"": [None]}, {"": 1}, seed=0)
    curriculum = resumed(mix, config, 0, None)
    return [(curriculum := after_playing(mix, config, curriculum, [each])).streaks.get(("", 0), 0) for each in groups]


@pytest.mark.parametrize(
    ("rewards", "info", "least", "streak"),
    [
        ({"correct": 0, "format": 1}, {}, 1, 0),
        ({"correct": 1, "length": -0.5}, {}, 1, 1),
        ({"correct": 7, "format": 3}, {}, 10, 0),
        ({"a": 0.25, "b": 0.25}, {}, 0.5, 1),
        ({"a": 1, "b": 0.5}, {}, 2, 0),
        ({"correct": 1}, {"correct": False}, 1, 0),
        ({"correct": 0}, {"correct": True}, 1, 1),
    ],
)
def test_solved_is_the_verdict_then_the_part_named_correct_then_the_total(rewards, info, least, streak):
    assert streaks_after([Episode("", rewards=rewards, info=info)], settings=[f"rl.solved_reward={least}"]) == [streak]


def test_a_wrong_episode_resets_a_streak_and_one_that_is_left_out_holds_it():
    right, wrong, failed = Episode("", rewards={"a": 1}), Episode("", rewards={"a": 0}), Episode("", failure="down")
    groups = [right, right], [right, failed], [failed, failed], [right, right], [right, wrong], [right], [wrong, failed]
    assert streaks_after(*groups) == [1, 1, 1, 2, 0, 1, 0]


def test_retirement_refuses_weights_that_are_far_apart():
    def check(weight, *more):
        rl_workload(config_with(task("a", weight=weight), task("b"), *more)).check(devices=1)

    check(100, "rl.retire_after=1")
    check(1000)
    with pytest.raises(UserError, match="at most 100 times another's, and the weights go from 1 to 101"):
        check(101, "rl.retire_after=1")


def seeded_by_row(size, seed):
    return [{"question": str(seed + index), "answer": "1"} for index in range(size)]


def boards(size, seed):
    return [{"question": "Move.", "source": f"board {seed}", "index": index} for index in range(size)]


def overlaps(caplog, *tasks):
    caplog.clear()
    load_sets(open_tasks(task_settings(config_with(*tasks)), tokenizer_of(), 10**6), None)
    return re.findall(r"(\d+) of the \d+ evaluation rows in (\S+) are also in the training set, (\S+),", caplog.text)


def test_evaluation_rows_are_held_out_from_every_task(caplog):
    made = {"generator": f"{__name__}:seeded_by_row", "eval": "auto", "size": 5, "eval_size": 3}
    assert overlaps(caplog, task("a", **made), task("b", seed=1, **made)) == []
    for kinds in ((None, None), (None, "TwoTurns"), ("TwoTurns", None), ("TwoTurns", "TwoTurns")):
        found = overlaps(caplog, task("a", kinds[0], **made), task("b", kinds[1], seed=10**9 + 1, **made))
        assert found == [("2", "python:a/eval", "python:b/train")]
    assert overlaps(caplog, task("a", "TwoTurns", **made | {"generator": f"{__name__}:boards"})) == []


def test_a_mix_from_overrides_resumes_without_them(tmp_path):
    mix = "tasks.a.train=a.jsonl"
    first, provenance = start_settings(read_request(Config, "quickstart", [mix]))
    config = first
    for overrides in (["steps=200"], [], [mix], []):
        history = History.of(config).model_copy(update={"files": provenance.files, "followed": provenance.followed})
        config, provenance = resume_settings(
            read_request(Config, "quickstart", overrides), tmp_path, config, history, 1
        )
        assert settings_of(config) == settings_of(first) | {"steps": 200}


def test_tasks_can_be_removed(tmp_path):
    mix = tmp_path / "mix.yml"
    mix.write_text("base_config: quickstart\ntasks: {a: {train: a.jsonl, weight: 2}, b: {train: b.jsonl}}")
    (tmp_path / "child.yml").write_text("base_config: mix.yml\ntasks: {b: null}")
    for source, overrides in ((mix, ["tasks.b=null"]), (mix, {"tasks.b": None}), (tmp_path / "child.yml", [])):
        assert list(task_settings(read_config(Config, source, overrides))) == ["a"]
    for overrides in (["tasks=null"], ["tasks={}"], {"tasks": None}, ["tasks.a=null", "tasks.b=null"]):
        assert read_config(Config, mix, overrides) == read_config(Config, "quickstart")
    anew = task_settings(read_config(Config, mix, ["tasks=null", "tasks.c.train=c.jsonl"]))
    assert list(anew) == ["c"]


def test_a_config_keeps_its_tasks_options_paths_and_commits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"on": True, "word": "no", "digits": "12", "rate": 0.5, "sizes": (1,), "a.b": None}
    tasks = {
        "hub": {"train": "owner/set", "eval": "b.jsonl"},
        "made": {"generator": "g.py:Maker.rows", "options": options},
    }
    config = read_config(Config, "quickstart", {"tasks": tasks, "tasks.made.options.depth": 3})
    saved = resolved(with_task_settings(config, "hub", revision="abc"), None, None, None, {})
    (tmp_path / "config.yml").write_text(dump_config(saved))
    again = settle("rl", tmp_path / "config.yml")[0]
    assert again == saved and again.tasks["made"].options == options | {"depth": 3}
    assert task_settings(again)["hub"].data.revision == "abc"
    paths = again.tasks["hub"].train, again.tasks["hub"].eval, again.tasks["made"].generator
    assert paths == ("owner/set", f"{tmp_path}/b.jsonl", f"{tmp_path}/g.py:Maker.rows")
    assert keep_pins(config, again).tasks["hub"].revision == "abc"
    with pytest.raises(UserError, match=r"tasks\.hub\.eval=b\.jsonl: no such file on this machine"):
        Inputs(config, "quickstart")


SMALL = ["rl.prompts_per_step=4", "rl.group_size=2", "rollout.max_new_tokens=4", "rl.kl_beta=0", "eval.limit=2"]
SMALL += ["rl.retire_after=1", "log.to=[]", "mesh.fsdp=1", "mesh.data=-1"]


@pytest.mark.slow
def test_a_real_run_of_tasks_resumes_exactly_and_every_command_takes_it(tmp_path, capsys, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / "mix.yml").write_text(f"""
        base_config: quickstart
        model: {{path: {two_layers(tmp_path / "model")}}}
        tasks:
          count: {{train: {QUICKSTART}/train.jsonl, eval: {QUICKSTART}/test.jsonl}}
          made: {{generator: {__file__}:numbers, size: 4, options.easy: 2, environment: {__file__}:mostly_checksum}}
    """)
    mix = str(tmp_path / "mix.yml"), *SMALL
    rl.main([*mix, f"output_dir={tmp_path}/whole", "steps=4", "checkpoint.every=2", "optimizer.schedule=constant"])
    whole = read_metrics(tmp_path / "whole")
    assert whole[-1]["task/made/retired"] == 2 and {"eval/count/accuracy", "eval/made/reward/mean"} <= whole[0].keys()
    samples = [json.loads(line) for line in (tmp_path / "whole/samples.jsonl").read_text().splitlines()]
    assert {(each["set"], each["task"]) for each in samples if each["step"] == 4} == {
        *(("train", "count"), ("train", "made"), ("eval/count", "count"), ("eval/made", "made"))
    }
    resume = [*mix, f"output_dir={tmp_path}/whole", "steps=4"]
    (tmp_path / "whole/checkpoints/4").rename(tmp_path / "4")
    with pytest.raises(UserError, match=r"different run: .*made \(weight 2\.0\)"):
        rl.main([*resume, "tasks.made.weight=2"])
    rl.main(resume)
    assert "new settings" not in caplog.text

    def untimed(rows):
        return [{key: value for key, value in row.items() if not key.startswith(("time/", "compil"))} for row in rows]

    assert untimed(read_metrics(tmp_path / "whole")) == untimed(whole)
    capsys.readouterr()
    evaluate.main([str(tmp_path / "whole"), "--json"])
    assert json.loads(capsys.readouterr().out)["eval/made/reward/mean"] == whole[-1]["eval/made/reward/mean"]
    rl.main([*resume, "--dry-run"])
    assert capsys.readouterr().out.count(", which has 50.0% of the prompts") == 2
    plan.main([*mix, "--target=h100"])


@pytest.mark.slow
def test_tasks_from_python_with_a_generator_that_ignores_its_seed(tmp_path):
    rows = [{"question": "How many?", "is_easy": False}]
    tasks = {
        "given": {"train": rows, "eval": rows, "environment": checksum},
        "made": {"generator": unseeded, "size": 4},
    }
    settings = [*SMALL, f"model.path={two_layers(tmp_path / 'model')}", f"output_dir={tmp_path}/run"]
    with RLTrainer("quickstart", settings, tasks=tasks) as trainer:
        assert {"task/given/rewards/checksum", "task/made/rewards/correct"} <= trainer.step().keys()
    with pytest.raises(UserError, match="the digest of the prompts and answers of the task made was"):
        RLTrainer("quickstart", settings, tasks=tasks)
    with pytest.raises(UserError, match=r"tasks and data\.train are both given"):
        RLTrainer("quickstart", settings, tasks=tasks, train=rows)
