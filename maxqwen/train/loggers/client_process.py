"""The process in which a tracker's client runs. It reads `[call, arguments]` lines, and answers each with a line.

It is run as a file and imports nothing from maxqwen. If the run is killed, it logs what it has received and ends.
"""

import collections
import contextlib
import json
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PROJECT = "maxqwen"
_MLFLOW_TABLE = "episodes.json"
_MLFLOW_TABLE_ROWS = 2000  # MLflow takes a table only whole, so it holds the newest episodes.
_LONGEST_CALL_SECONDS = 1800


class WandbRun:
    """A run in Weights & Biases."""

    def __init__(self, run_id: str, name: str, folder: str | None, settings: dict[str, Any], last_step: int) -> None:
        import wandb

        # Of the machine it would send the command line, the code and the packages, and ask a cloud's metadata server.
        only_what_is_logged = wandb.Settings(
            console="off",
            save_code=False,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            id=run_id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT") or _PROJECT,
            name=os.environ.get("WANDB_NAME") or name,
            dir=os.environ.get("WANDB_DIR") or folder,
            config=settings,
            allow_val_change=True,
            settings=only_what_is_logged,
        )
        # W&B drops whatever is logged at an earlier step of its own, as the steps after a checkpoint are on a resume.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        self._tables: dict[str, Any] = {}
        offline = f"offline, in {Path(self._run.dir).parent}"
        self.place = offline if self._run.offline else self._run.url

    def metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Logs a step's metrics, with the tables that came before them."""
        row = metrics | self._tables | {"step": step}
        self._tables = {}
        self._run.log(row, step=max(step, self._run.step), commit=True)

    def episodes(self, step: int, tag: str, records: list[dict[str, Any]]) -> None:
        """Makes the step's table for this tag."""
        import wandb

        table = _table([{"step": step} | record for record in records])
        self._tables[f"episodes/{tag}"] = wandb.Table(**table, allow_mixed_types=True)

    def flush(self) -> None:
        """Does nothing, since W&B sends as it goes."""

    def finish(self, failed: bool) -> None:
        """Sends what is left and ends the run."""
        self._run.finish(exit_code=int(failed))


class MlflowRun:
    """A run in MLflow, which is found again by its tag `maxqwen.id`."""

    def __init__(self, run_id: str, name: str, folder: str | None, settings: dict[str, Any], last_step: int) -> None:
        import mlflow

        uri = os.environ.get("MLFLOW_TRACKING_URI")
        artifacts = None
        if not uri:
            store = Path(folder or "", "mlflow")
            store.mkdir(exist_ok=True)
            os.chdir(store)  # MLflow makes its default folder for artifacts in the working directory.
            uri = f"sqlite:///{store}/mlflow.db"
            artifacts = (store / "artifacts").as_uri()
        mlflow.set_tracking_uri(uri)
        self._client = mlflow.MlflowClient()
        experiment = self._experiment(artifacts)
        earlier = self._client.search_runs([experiment], f"tags.`maxqwen.id` = '{run_id}'")
        run = earlier[0] if earlier else self._client.create_run(experiment, tags={"maxqwen.id": run_id}, run_name=name)
        self._id = run.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        self._log_settings(settings, run.data.params, run.data.tags)
        self._rows: collections.deque[dict[str, Any]] = collections.deque(maxlen=_MLFLOW_TABLE_ROWS)
        if _MLFLOW_TABLE in run.data.tags.get("mlflow.loggedArtifacts", ""):
            table = mlflow.artifacts.load_dict(f"{run.info.artifact_uri}/{_MLFLOW_TABLE}")
            rows = (dict(zip(table["columns"], cells, strict=True)) for cells in table["data"])
            self._rows.extend(row for row in rows if row["step"] <= last_step)
        self._table_has_changed = bool(self._rows)
        self.place = f"run {self._id} in {uri}"

    def metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Logs a step's metrics. MLflow allows few signs in a name, so `pass@4` becomes `pass_at_4`."""
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        names = (re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")) for name in metrics)
        points = [Metric(name, value, now, step) for name, value in zip(names, metrics.values(), strict=True)]
        self._client.log_batch(self._id, metrics=points)

    def episodes(self, step: int, tag: str, records: list[dict[str, Any]]) -> None:
        """Adds rows to the table, which the next flush sends."""
        self._rows.extend({"step": step, "tag": tag} | record for record in records)
        self._table_has_changed = True

    def flush(self) -> None:
        """Replaces the table. MLflow's `log_table` only appends, which would keep the steps that a resume drops."""
        if self._table_has_changed:
            self._client.log_dict(self._id, _table(list(self._rows)), _MLFLOW_TABLE)
            listing = json.dumps([{"path": _MLFLOW_TABLE, "type": "table"}])
            self._client.set_tag(self._id, "mlflow.loggedArtifacts", listing)
            self._table_has_changed = False

    def finish(self, failed: bool) -> None:
        """Sends the table and ends the run."""
        self.flush()
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")

    def _experiment(self, artifacts: str | None) -> str:
        if known := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return known
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name, artifacts)

    def _log_settings(self, settings: dict[str, Any], logged: dict[str, str], tags: dict[str, str]) -> None:
        """A parameter cannot change, so the value that a resume gives it becomes a tag."""
        from mlflow.entities import Param, RunTag

        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
        new = [Param(key, text) for key, text in texts.items() if key not in logged]
        changed = [key for key, text in texts.items() if tags.get(f"resumed.{key}", logged.get(key, text)) != text]
        self._client.log_batch(self._id, params=new, tags=[RunTag(f"resumed.{key}", texts[key]) for key in changed])


def _table(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The columns and cells of a table, in which a list or an object is JSON text."""

    def cell(value: Any) -> Any:
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        return text.encode(errors="backslashreplace").decode() if isinstance(text, str) else text

    columns = list(dict.fromkeys(column for row in rows for column in row))
    return {"columns": columns, "data": [[cell(row.get(column)) for column in columns] for row in rows]}


def _serve(tracker: str) -> None:
    answers = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints must not be taken for an answer.
    run: Any = None
    for call, arguments in _requests():
        signal.alarm(_LONGEST_CALL_SECONDS)  # Ends this process if it hangs and the run is gone.
        answer = {"call": call}
        try:
            if call == "start":
                run = {"wandb": WandbRun, "mlflow": MlflowRun}[tracker](**arguments)
                answer["note"] = run.place
            else:
                getattr(run, call)(**arguments)
        except Exception as error:
            answer["error"] = f"{type(error).__name__}: {error}"
        signal.alarm(0)
        with contextlib.suppress(BrokenPipeError):
            os.write(answers, json.dumps(answer).encode() + b"\n")
        if run is None or call == "finish":
            return


def _requests() -> Iterator[tuple[str, dict[str, Any]]]:
    """A run that was killed leaves half a line, and never asks to finish."""
    yield from (json.loads(line) for line in sys.stdin if line.endswith("\n"))
    yield "finish", {"failed": True}


if __name__ == "__main__":
    _serve(sys.argv[1])
