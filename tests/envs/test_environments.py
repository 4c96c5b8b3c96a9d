import itertools
import re
import shutil
import textwrap
import threading
import time

import numpy as np
import pytest

from maxqwen import Reply, StepResult
from maxqwen.data.columns import Problem
from maxqwen.engine import Sampling
from maxqwen.errors import RunError, UserError
from maxqwen.rl.evaluation import evaluation_metrics
from maxqwen.rl.metrics import rollout_metrics
from maxqwen.rl.rollouts import Rollouts
from tests.rl.scripted import (
    ScriptedEngine,
    config_with,
    play,
    samples_of,
    sets_of,
    tasks_for,
    tokenizer_of,
)
from tests.runs import QUICKSTART

END = "<|im_end|>"


@pytest.fixture
def using(monkeypatch):
    def register(code):
        monkeypatch.setitem(globals(), "CHOSEN", code)
        return f"environment.name={__name__}:CHOSEN"

    return register


class Endless:
    def reset(self, task):
        return [{"role": "user", "content": f"Find {task['gold']}."}]

    def step(self, reply):
        return StepResult([{"role": "user", "content": "Again."}], {"turn": 1}, done=False)


def test_a_function_in_a_file_gives_named_rewards_and_sees_the_whole_row(tmp_path):
    (tmp_path / "beside_the_judge.py").write_text("LIMIT = 3")
    code = """
        from beside_the_judge import LIMIT

        def judge(reply, task):
            return {"correct": reply.content == task["gold"], "brief": len(reply.content) < LIMIT}

        async def half(reply, task):
            return 0.5
    """
    (tmp_path / "judge.py").write_text(textwrap.dedent(code))
    replies = [f"hm</think> 18{END}", f"18</think>1800{END}"]
    groups, _ = play(lambda _, index: replies[index], f"environment.name={tmp_path}/judge.py:judge", size=2)
    metrics = rollout_metrics(groups)
    assert (metrics["reward/correct"], metrics["reward/brief"], metrics["reward/mean"]) == (0.5, 0.5, 1)
    assert evaluation_metrics("set", groups)["eval/set/accuracy"] == 0.5
    [[episode]], _ = play(lambda *_: END, f"environment.name={tmp_path}/judge.py:half")
    assert episode.rewards == {"half": 0.5}


@pytest.mark.parametrize(
    ("text", "prefilled", "content"),
    [("a</think> b", True, "b"), ("a", True, ""), ("a", False, "a"), ("<think>a", False, "")],
)
def test_a_replys_content_follows_closed_reasoning(text, prefilled, content):
    assert Reply(text, False, prefilled).content == content


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "qwen3_6"])
def test_three_turns_train_on_exactly_the_sampled_tokens(test_data, tmp_path, using, template):
    shutil.copytree(QUICKSTART / "model", tmp_path, dirs_exist_ok=True)
    shutil.copyfile(test_data / f"chat_templates/{template}.jinja", tmp_path / "chat_template.jinja")
    tokenizer, opening = tokenizer_of(tmp_path), "<think>\n" * (template == "qwen3")
    texts = [f"{opening}{thought}\n</think>\n\n{said}" for thought, said in ("xa", "yb", "zc")]
    # Letter by letter, which is not how the tokenizer would split it.
    split = [token for letter in " apples" for token in tokenizer.encode(letter)]
    turns = [[*tokenizer.encode(text), *split, *tokenizer.encode(END)] for text in texts]
    assert tokenizer.encode(tokenizer.decode(turns[0])) != turns[0]

    class ToolThenUser(Endless):
        tools = ({"type": "function", "function": {"name": "abacus"}},)

        def __init__(self):
            self.results = [
                StepResult([{"role": "tool", "content": "RESULT"}], {"tool": 0.25}, done=False),
                StepResult([{"role": "user", "content": "Sure?"}], {"tool": 0.25}, done=False),
                StepResult(rewards={"correct": 1}),
            ]

        def step(self, reply):
            return self.results.pop(0)

    script = iter(turns)
    [[episode]], engine = play(lambda *_: next(script), using(ToolThenUser), "data.thinking=true", tokenizer=tokenizer)
    prompts = [list(request.prompt) for request in engine.requests]
    # The tool's turn keeps the reasoning before it; the user's drops it, and so starts a new sample.
    first, second = episode.samples
    assert first.tokens.tolist() == prompts[1] + turns[1] and second.tokens.tolist() == prompts[2] + turns[2]
    assert first.tokens[first.loss_weights > 0].tolist() == turns[0] + turns[1]
    assert second.tokens[second.loss_weights > 0].tolist() == turns[2]
    assert all(word in tokenizer.decode(prompts[1]) for word in ("abacus", "x\n</think>", "RESULT"))
    assert "x\n</think>" not in tokenizer.decode(prompts[2]) and "b apples" in tokenizer.decode(prompts[2])
    by_turn = np.repeat([len(prompts[0]), len(prompts[1])], [len(turns[0]), len(turns[1])])
    np.testing.assert_array_equal(first.signals["sampler_logprobs"][first.loss_weights > 0], -by_turn)
    np.testing.assert_array_equal(first.experts[:-1, 0, 0][first.loss_weights[1:] > 0], by_turn)
    assert episode.rewards == {"tool": 0.5, "correct": 1} and len({r.seed for r in engine.requests}) == 3
    [samples], count = samples_of([[episode]])
    assert count == 1 and sum(sample.loss_weights.sum() for sample in samples) == pytest.approx(1)


@pytest.mark.parametrize(("limit", "turns"), [("environment.max_turns=3", 3), ("data.max_prompt_tokens=40", 2)])
def test_an_episode_ends_at_the_turn_or_prompt_limit_and_is_counted(using, caplog, limit, turns):
    groups, _ = play(lambda *_: f"</think>{END}", using(Endless), limit, size=2)
    metrics = rollout_metrics(groups)
    assert (metrics["rollout/turns"], metrics["reward/turn"], metrics["rollout/unfinished"]) == (turns, turns, 1)
    assert f"2 of 2 episodes of this step were cut short, 2 by {limit.partition('=')[0]}." in caplog.text
    assert [sample.loss_weights[-1] for sample in groups[0][0].samples] == [1]


def test_episodes_run_at_once_and_are_closed(using):
    together, closed = threading.Barrier(8, timeout=20), []

    class Meeting(Endless):
        def step(self, reply):
            together.wait()
            return StepResult()

        def close(self):
            closed.append(self)

    groups, engine = play(lambda *_: END, using(Meeting), size=4, golds="12")
    assert rollout_metrics(groups)["rollout/failed"] == 0 and len(set(closed)) == 8
    assert [request.samples for request in engine.requests] == [4, 4]


def test_a_fast_episode_does_not_wait_for_a_slow_one(using):
    finished = threading.Event()

    class Race(Endless):
        turns = 0

        def step(self, reply):
            self.turns += 1
            if reply == "slow":
                return StepResult(rewards={"overtaken": finished.wait(20)})
            if self.turns == 3:
                finished.set()
            return super().step(reply)

    [[_, slow]], _ = play(lambda _, index: ["fast", "slow"][index] + END, using(Race), size=2)
    assert slow.rewards == {"overtaken": 1}


def hang():
    time.sleep(5)


FAULTS = {
    r"ZeroDivisionError: .* \(test_environments.py:\d+\)": lambda: 1 / 0,
    r"no answer within environment.timeout=0.5": hang,
    r"the reward 'r' is nan": lambda: StepResult(rewards={"r": np.float32("nan").item()}),
    r"the reward 'r' is None": lambda: StepResult(rewards={"r": None}),
    r"cannot be called 'mean'": lambda: StepResult(rewards={"mean": 1}),
    r"step returned tuple": lambda: ([], 1, True),
    r"not done must give a list of messages": lambda: StepResult("more", done=False),
    r"chat template failed": lambda: StepResult([{"role": "user", "content": 3}], done=False),
    r"SystemExit": lambda: exit(1),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_failure_costs_its_episode_and_a_majority_stops_the_run(using, caplog, cause):
    class Fragile(Endless):
        def step(self, reply):
            return FAULTS[cause]() if reply == "x" else StepResult(rewards={"r": int(reply)})

    def groups(replies):
        settings = using(Fragile), "environment.timeout=0.5", "environment.workers=3"
        return play(lambda _, index: replies[index] + END, *settings, size=4)[0]

    some = groups("x0x2")
    metrics = rollout_metrics(some)
    assert (metrics["rollout/failed"], metrics["reward/mean"]) == (2, 1) and "2 of 4 episodes failed" in caplog.text
    assert metrics["rollout/failed_share"] == 0.5
    [samples], count = samples_of(some)
    assert count == 2 and [s.signals["advantages"][-1] for s in samples] == pytest.approx(
        [-(0.5**0.5), 0.5**0.5], rel=1e-5
    )
    assert evaluation_metrics("set", groups("x0x1"))["eval/set/accuracy"] == 0.25
    with pytest.raises(RunError, match=f"3 of 4 episodes failed, most often with .*{cause}.*test:1"):
        rollout_metrics(groups("xxx2"))


def test_resets_may_fail_or_differ_within_a_group(using):
    numbers, closed = itertools.count(), []

    class Varied(Endless):
        def close(self):
            closed.append(self)

        def reset(self, task):
            number = next(numbers)
            return [{"role": "user", "content": ["a", "b", "a", "many " * 4000][number]}]

    [group], engine = play(lambda *_: END, using(Varied), "environment.workers=1", "environment.max_turns=1", size=5)
    assert [request.samples for request in engine.requests] == [2, 1] and len({r.seed for r in engine.requests}) == 2
    assert "data.max_prompt_tokens" in group[3].failure and "IndexError" in group[4].failure and len(closed) == 5


def test_a_class_takes_rows_with_any_columns_and_is_tried_before_the_run(using, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"gold": 2.5, "more": {"of": [1.5]}}\n')
    (tmp_path / "other.csv").write_text("silver,tin\n1,2\n")

    def load(file):
        return sets_of(using(Endless), f"data.train={tmp_path}/{file}").training_set()[0]

    assert repr(load("rows.jsonl")[0].row) == "{'gold': 2.5, 'more': {'of': [1.5]}}"
    with pytest.raises(UserError, match=r"other.csv:2: KeyError: 'gold' \(test_environments.py:\d+\)"):
        load("other.csv")


@pytest.mark.parametrize(
    ("code", "name", "message"),
    [
        ("", "nowhere.py:Task", "nowhere.py: no such file"),
        ("", "no.such.module:Task", "No module named 'no'"),
        ("", "task.py", "file.py:name or module:name"),
        ("x = 1\nx / 0", "task.py:Task", r"could not be imported: ZeroDivisionError.*task.py:2"),
        ("def (", "task.py:Task", r"SyntaxError.*line 1"),
        ("class Tusk: ...", "task.py:Task", "no class or function Task. It has: Tusk"),
        ("class Task:\n def reset(self): ...", "task.py:Task", r"needs reset\(task\), step\(reply\)"),
        ("def judge(reply): ...", "task.py:judge", r"takes \(reply, task\)"),
    ],
)
def test_a_mistake_in_naming_the_code_is_explained(tmp_path, monkeypatch, code, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "task.py").write_text(code)
    with pytest.raises(UserError, match=message):
        tasks_for(config_with(f"environment.name={name}"))


@pytest.mark.parametrize(
    ("name", "replies", "rewards"),
    [("judge", ["Rome"], {"correct": 1, "brief": 0.1}), ("Guess", ["3", "7"], {"miss": -0.1, "correct": 1})],
)
def test_the_manuals_examples_work(tmp_path, name, replies, rewards):
    page = (QUICKSTART.parents[1] / "docs/environments.md").read_text()
    (tmp_path / "manual.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    script, config = iter(replies), config_with(f"environment.name={tmp_path}/manual.py:{name}")
    engine = ScriptedEngine(lambda *_: f"</think>{next(script)}{END}")
    problem = Problem("Where?", "", "test:1", {"capital": "Rome", "secret": 7})
    [[episode]] = Rollouts(engine, tasks_for(config)).play([problem], 1, Sampling(9), (0,))
    assert episode.rewards == rewards
