"""The grader on real solutions, generated numbers and hostile text, and its worker process."""

import concurrent.futures
import json
import os
import random
import signal
import subprocess
import sys
import textwrap
from fractions import Fraction

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxqwen import Reply
from maxqwen.config.schema import RewardConfig
from maxqwen.data.answers import extraction, notation
from maxqwen.data.answers.extraction import gold_answer
from maxqwen.data.columns import Problem
from maxqwen.envs.grading import grade, symbolic
from maxqwen.envs.questions import Maths
from maxqwen.errors import RunError

TOWER = "\\boxed{9^{9^{9^{9}}}}"
PIECES = [
    *("<think>", "</think>", "<answer>", "</answer>", "\\boxed{", "\\text{", "\\frac", "{", "}", "####", "answer is"),
    *(
        "Final answer:",
        "\n",
        " ",
        "$",
        "**",
        "\\",
        "1",
        "0",
        ",",
        ".",
        "/",
        "-",
        "e",
        "=",
        "%",
        "(",
        ")",
        "or",
        "²",
        "٣",
    ),
    *("\\approx", "\\[", "\\]", "\0", "\ud800", "<|im_end|>", "million", "_", "^"),
]
junk = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def check(completion, gold):
    return grade(completion, gold, reasoning_prefilled=False)


def rows(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.fixture
def no_worker(monkeypatch):
    monkeypatch.setattr(symbolic, "equivalent", lambda *pair: pytest.fail(f"{pair} went to the symbolic check"))


def test_gsm8k_solutions_match_their_answer_and_no_other(test_data, no_worker):
    for row in rows(test_data / "gsm8k/train.jsonl") + rows(test_data / "gsm8k/test.jsonl"):
        number = int(row["answer"].split("####")[1].replace(",", ""))
        assert check(row["answer"], str(number)).correct
        assert not check(row["answer"], str(number + 1)).correct


def test_math_500_solutions_match_their_answer(test_data):
    wrong = [
        r["answer"] for r in rows(test_data / "math/math_500.jsonl") if not check(r["solution"], r["answer"]).correct
    ]
    assert wrong == []


def test_minerva_solutions_match_their_box(test_data):
    solutions = [row["solution"] for row in rows(test_data / "math/minerva_math.jsonl")]
    assert [solution for solution in solutions if not check(solution, gold_answer(solution)).correct] == []


@pytest.mark.slow
def test_math_500_answers_do_not_match_each_other(test_data):
    answers = sorted({row["answer"] for row in rows(test_data / "math/math_500.jsonl")})
    expressions = [answer for answer in answers if any(sign in answer for sign in ("sqrt", "pi", "x", "(", "i"))]
    generator = random.Random(0)
    for gold in expressions:
        for other in [*generator.sample(expressions, 10), "0", "1", "x"]:
            result = check(f"\\boxed{{{other}}}", gold)
            assert not result.grader_failed
            assert result.correct == (other.replace(" ", "") == gold.replace(" ", "")), (other, gold)


@seeded
@given(
    cents=st.integers(-(10**20), 10**20),
    error=st.sampled_from([0, 1, -1]),
    spell=st.sampled_from(["{sign}{whole}.{part:02}", "{sign}${whole:,}.{part:02}0", "{sign}\\frac{{{top}}}{{100}}"]),
    place=st.sampled_from(["<answer>@ dollars</answer>", "$\\boxed{@}$.", "#### @", "The final answer is **@**."]),
    reasoning=junk,
)
def test_numbers_compare_exactly_whatever_the_reasoning_holds(cents, error, spell, place, reasoning):
    written = spell.format(sign="-" * (cents < 0), whole=abs(cents) // 100, part=abs(cents) % 100, top=abs(cents))
    completion = f"{reasoning}<think></think></think>\n{place.replace('@', written)}"
    result = grade(completion, str(Fraction(cents + error, 100)), reasoning_prefilled=True)
    assert (result.correct, result.formatted) == (error == 0, place.startswith("<answer>"))


@seeded
@given(before=junk, inside=junk, template=st.sampled_from(["@", "<answer>@</answer>", "\\boxed{@}", "Answer: @"]))
def test_any_text_gets_a_grade_and_at_most_one_number(before, inside, template):
    completion = before + template.replace("@", inside)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(symbolic, "equivalent", lambda *_: False)
        grades = [check(completion, gold) for gold in ("0", "1", "10", "11", "-1")]
    assert sum(result.correct for result in grades) <= 1
    assert len({(result.answer, result.formatted) for result in grades}) == 1
    assert check(completion + "<think>", "1").answer is None


@pytest.mark.parametrize(
    "unit",
    ["<answer>", "<answer>.</answer>", "\\boxed{", "\\boxed{}", "#### ", "answer is ", "answer: abc ", "</think>"],
)
def test_hostile_text_is_read_a_bounded_number_of_times(unit, monkeypatch):
    read = []
    tidy = notation.tidy
    monkeypatch.setattr(notation, "tidy", lambda text: read.append(len(text)) or tidy(text))
    completion = unit * 1000 + "}" * 1000
    extraction.final_answer(completion, reasoning_prefilled=False)
    assert max(read, default=0) <= 1001
    assert sum(read) <= 5 * len(completion)


@pytest.mark.parametrize("answer", ["9" * 100_000, "1e999999999", "1" + ",000" * 50_000, "some words", "18 or 21"])
def test_huge_numbers_and_prose_are_wrong(answer, monkeypatch):
    monkeypatch.setattr(symbolic, "_CPU_SECONDS", 0.1)
    assert not check(f"<answer>{answer}</answer>", "18").correct


@pytest.mark.parametrize(
    ("answer", "golds"),
    [("x^2, 2", ["x = 1, y = 2"]), ("x^2, 2", ["1, 2"]), ("x^2", ["(A) some words"]), ("x^2", ["1", "some words"])],
)
def test_a_failed_check_is_reported_whatever_is_tried_after_it(monkeypatch, answer, golds):
    checks = iter([None])
    monkeypatch.setattr(symbolic, "equivalent", lambda *_: next(checks, False))
    problem = Problem("?", golds[0], "row 1", other_answers=golds[1:])
    info = Maths(problem, RewardConfig()).step(Reply(f"<answer>{answer}</answer>")).info
    assert (info["correct"], info["grader_failed"]) == (False, True)


def test_power_tower_fails_by_the_deadline_in_threads(monkeypatch):
    monkeypatch.setattr(symbolic, "_CPU_SECONDS", 0.5)
    completions = ["\\boxed{3^2}", TOWER, "\\boxed{2^3}", "\\boxed{\\sqrt{81}}"]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        grades = list(pool.map(lambda completion: check(completion, "9"), completions, timeout=120))
    assert [(g.correct, g.grader_failed) for g in grades] == [
        (True, False),
        (False, True),
        (False, False),
        (True, False),
    ]


@pytest.mark.slow
def test_stuck_worker_is_killed_and_replaced(monkeypatch):
    assert check("\\boxed{4^2}", "16").correct
    (worker,) = (child for child in psutil.Process().children() if "worker.py" in " ".join(child.cmdline()))
    os.kill(worker.pid, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(symbolic, "_WALL_SECONDS", 0.1)
        assert check("\\boxed{5^2}", "25").grader_failed
    assert not worker.is_running()
    assert check("\\boxed{5^2}", "25").correct


def test_reference_that_cannot_be_parsed_is_counted():
    assert check("\\boxed{2}", "1 + \\frac").grader_failed


def test_worker_that_cannot_start_stops_the_run(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(symbolic, "_workers", {})
    with pytest.raises(RunError, match="did not start"):
        check("\\boxed{6^2}", "36")


@pytest.mark.slow
def test_script_without_a_main_guard_runs_once_and_stays_light(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent(r"""
            import sys, psutil
            import maxqwen.chat, maxqwen.config.reader, maxqwen.data.problems, maxqwen.train.loggers
            from maxqwen.envs.grading import grade
            print(grade("#### 1,000", "1000", reasoning_prefilled=False).correct, len(psutil.Process().children()))
            print(grade(r"\boxed{10^3}", "1000", reasoning_prefilled=False).correct)
            print({"jax", "sympy", "transformers", "pyarrow", "grain", "huggingface_hub"} & set(sys.modules))
            print(psutil.Process().children()[0].pid)
        """)
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True, timeout=120)
    *lines, worker = result.stdout.splitlines()
    assert (lines, result.stderr) == (["True 0", "True", "set()"], "")
    assert not psutil.pid_exists(int(worker))
