"""The benchmark rows that run the command, on a tiny model: they must do the work that they report."""

import pytest

from benchmarks import command, grpo
from benchmarks.harness import Case, Side, measure
from tests.test_engine_benchmarks import TINY


def test_work_that_times_itself_is_run_as_often_as_it_asks():
    times = iter([9.0, 0.003, 0.001, 0.002])
    case = Case(lambda: next(times), lambda _: 0, seconds=float, runs=3)
    assert measure(Side(lambda: case), tolerance=1.0, on_cpu=True)["ms"] == pytest.approx(2)


def test_a_command_that_fails_ends_the_wait(tmp_path, capfd):
    with pytest.raises(RuntimeError, match="exited with 2 before step 1"):
        command.Run(tmp_path, TINY, [grpo.RECIPE]).next_step()
    assert "is not a checkout" in capfd.readouterr().err


@pytest.mark.slow
def test_the_tail_has_log_normal_lengths_and_half_of_its_groups_teach_nothing(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    arguments = [*grpo.ROWS["tail"].ours.prepare.args[2], "rl.prompts_per_step=8", "rl.group_size=2"]
    run = command.Run(command.ROOT, TINY | {"vocab_size": 8192}, arguments, "--tail")
    metrics = run.next_step()
    run.kill()
    assert 200 < metrics["rollout/length"] < 800 and metrics["grad_norm"] > 0
    assert 0.1 < metrics["trainer/tokens"] / (16 * (120 + metrics["rollout/length"])) < 0.9
