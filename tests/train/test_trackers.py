"""The real clients of W&B, offline, and of MLflow, on a local store. What they wrote is read back."""

import json
import math
import os
import signal
import struct
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from maxqwen.config.schema import LogConfig
from maxqwen.errors import RunError, UserError
from maxqwen.train.loggers import check_loggers, tracker
from tests.runs import read_metrics
from tests.train.support import logging_to

BOTH = ["wandb", "mlflow"]
KEY = "sk-4f9c2b7e1d8a6053"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)


def wandb_records(path):
    """A LevelDB log: after a header, blocks of 32 KiB with a checksum, length and kind before each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""


def wandb_sessions(folder):
    """For each start: the run's record, its config, the rows of its history, and its exit code."""
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        records = list(wandb_records(path))
        [run] = [each.run for each in records if each.HasField("run")][:1]
        rows = [values(each.history.item) for each in records if each.HasField("history")]
        [code] = [each.exit.exit_code for each in records if each.HasField("exit")]
        yield run, values(run.config.update), rows, code


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def mlflow_runs(uri):
    import mlflow

    client = mlflow.MlflowClient(uri)
    return client, client.search_runs([each.experiment_id for each in client.search_experiments()])


def log_steps(log, steps, loss):
    for step in steps:
        log.episodes(step, "samples", [{"completion": f"{loss} {KEY}", "reward": 1.0, "info": {"turns": [1]}}])
        log(step, {"loss": loss, "eval/test/pass@4": math.nan})


@pytest.mark.slow
@pytest.mark.ci
def test_a_resume_continues_the_run_with_its_settings_curves_and_episodes(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    monkeypatch.setenv("WANDB_PROJECT", "sums")
    folder = tmp_path / "a run"
    settings = {"steps": 3, "data.instruction": KEY, "rollout.servers": ["http://me:hunter22@host"]}
    with pytest.raises(RunError), logging_to(folder, BOTH, settings) as log:
        log_steps(log, range(3), 1)
        raise RunError("a check stopped the run")
    with logging_to(folder, BOTH, settings | {"steps": 4}, resume_step=1) as log:
        log_steps(log, [2, 3], 2)
    assert "failed" not in caplog.text and list(folder.glob("tensorboard/*"))
    expected = [(0, 1), (1, 1), (2, 1), (2, 2), (3, 2)]

    (first, config, rows, code), (second, new_config, new_rows, new_code) = wandb_sessions(folder)
    assert (first.run_id, first.project, first.display_name) == (second.run_id, "sums", "a run")
    assert (config["steps"], new_config["steps"], code, new_code) == (3, 4, 1, 0)
    assert [(row["step"], row["loss"]) for row in rows + new_rows] == expected
    [table] = folder.glob(f"wandb/offline-run-*/files/{new_rows[-1]['episodes/samples.path']}")
    assert json.loads(table.read_text())["data"] == [[3, "2 ***", 1.0, '{"turns": [1]}']]

    client, [run] = mlflow_runs(f"sqlite:///{folder}/mlflow/mlflow.db")
    assert (run.data.params["steps"], run.data.tags["resumed.steps"], run.info.status) == ("3", "4", "FINISHED")
    assert sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, "loss")) == expected
    assert math.isnan(run.data.metrics["eval/test/pass_at_4"])
    table = client.load_table(run.info.experiment_id, "episodes.json", [run.info.run_id])
    assert table[["step", "completion"]].values.tolist() == [[0, "1 ***"], [1, "1 ***"], [2, "2 ***"], [3, "2 ***"]]

    for path in [*folder.glob("wandb/**/*"), *folder.glob("mlflow/**/*"), *tmp_path.glob("home/**/*")]:
        assert not path.is_file() or not any(secret.encode() in path.read_bytes() for secret in (KEY, "hunter22")), path


@pytest.mark.slow
@pytest.mark.ci
def test_a_fresh_start_is_a_new_run_and_the_users_own_runs_are_left_alone(tmp_path, monkeypatch):
    script = textwrap.dedent("""
        import signal, sys, mlflow, wandb
        from tests.train.support import logging_to

        def process_state():
            return [signal.getsignal(each) for each in signal.Signals], sys.stdout, sys.excepthook, sys.exit

        quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
        with wandb.init(dir="own", settings=quiet) as own_wandb, mlflow.start_run(run_name="own") as own_mlflow:
            before = process_state()
            with logging_to("run", ["wandb", "mlflow"]) as log:
                log(1, {"loss": 1})
                assert process_state() == before
            assert wandb.run is own_wandb and mlflow.active_run().info.run_id == own_mlflow.info.run_id
            wandb.log({"mine": 5})
            mlflow.log_metric("mine", 5)
    """)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tracking_id.txt").write_text("earlier\n")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/team.db")
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    subprocess.run([sys.executable, "-c", script], check=True)
    [(own, _, [own_row], _)], [(ours, _, [row], _)] = wandb_sessions(tmp_path / "own"), wandb_sessions(tmp_path / "run")
    assert own.run_id == "mine" and ours.run_id not in ("mine", "earlier")
    assert (own_row["mine"], row["loss"]) == (5, 1) and "loss" not in own_row
    metrics = {run.info.run_name: run.data.metrics for run in mlflow_runs(uri)[1]}
    assert metrics == {"own": {"mine": 5}, "run": {"loss": 1}}


def test_a_tracker_that_fails_warns_once_and_the_run_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-store://here")
    with logging_to(tmp_path, "mlflow") as log:
        log_steps(log, range(3), 1)
    assert caplog.text.count("Logging to MLflow failed") == 1 and "no-such-store" in caplog.text
    assert len(read_metrics(tmp_path)) == 3


def test_a_tracker_that_hangs_holds_up_no_step_and_is_ended(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tracker, "PATIENCE_SECONDS", 0.5)
    others = psutil.Process().children()
    started = time.monotonic()
    with logging_to(tmp_path, "wandb") as log:
        [client] = [each for each in psutil.Process().children() if each not in others]
        client.send_signal(signal.SIGSTOP)
        for step in range(20):  # More than a pipe holds.
            log.episodes(step, "samples", [{"completion": "word " * 4000}])
            log(step, {"loss": 1})
            log.flush()
    assert time.monotonic() - started < 20 and not client.is_running()
    assert caplog.text.count("Logging to Weights & Biases failed") == 1 and "has not answered" in caplog.text


def test_a_missing_package_is_refused_with_its_extra(monkeypatch):
    check_loggers(LogConfig(to=BOTH))
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(UserError, match=r"pip install 'maxqwen\[mlflow\]'"):
        check_loggers(LogConfig(to="mlflow"))
