"""Logs to an experiment tracker: Weights & Biases or MLflow.

The tracker's client runs in a process of its own, client_process.py. There it cannot touch a run that the user's
program has open, or that program's signal handlers, output and exit, and it can be ended when it hangs.
"""

import contextlib
import json
import logging
import os
import queue
import re
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

from maxqwen.config.redaction import masked, printable
from maxqwen.errors import UserError, writing
from maxqwen.storage import bucket, files
from maxqwen.train.loggers.protocol import Records, warn_of_failure
from maxqwen.train.report import numbers, plain

_log = logging.getLogger(__name__)

# By their names in `log.to`, which are also those of their packages.
TRACKERS = {"wandb": "Weights & Biases", "mlflow": "MLflow"}
# A client that has work and finishes none of it for this long is taken to hang.
PATIENCE_SECONDS = 60.0

_ID_FILE = "tracking_id.txt"
_MAX_BACKLOG = 10_000  # Requests that a client has not answered. Later ones are dropped, so that memory stays bounded.
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
# These would tie the client to the W&B process or run of the user's own program.
_USERS_OWN_RUN = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_LAUNCH")
_URL_LOGIN = re.compile(r"(?<=://)[^\s/@]+@")


class TrackerLogger:
    """Queues each call for the client's process, so that a step never waits for a network.

    A request that fails does not end the later ones, since a server may come back. Only the first gives a warning.
    """

    def __init__(self, tracker: str, folder: epath.Path, settings: Mapping[str, Any], last_step: int) -> None:
        is_local = not files.is_remote(folder)
        if tracker == "mlflow" and not is_local and not os.environ.get("MLFLOW_TRACKING_URI"):
            raise UserError("MLflow's own store cannot be in a bucket; set MLFLOW_TRACKING_URI")
        start = {
            "run_id": _tracked_run_id(folder),
            "name": folder.name,
            "folder": os.path.abspath(folder) if is_local else None,
            "settings": {key: _without_logins(value) for key, value in masked(dict(settings)).items()},
            "last_step": last_step,
        }
        self._name = TRACKERS[tracker]
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._sent = 0
        self._answered = 0
        self._last_progress = time.monotonic()
        self._warned = threading.Lock()  # Taken for good by whichever thread warns first.
        environment = {name: value for name, value in os.environ.items() if name not in _USERS_OWN_RUN}
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("client_process.py"), tracker],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment | _NO_TELEMETRY,
            start_new_session=True,  # Ctrl-C is for the run, which still has its last steps to log.
        )
        self._reader = threading.Thread(target=self._read_answers, daemon=True)
        self._reader.start()
        threading.Thread(target=self._write_requests, daemon=True).start()
        self._send("start", start)

    def __call__(self, step: int, metrics: Mapping[str, float]) -> None:
        self._send("metrics", {"step": int(step), "metrics": numbers(metrics)})

    def episodes(self, step: int, tag: str, records: Records) -> None:
        """Adds the episodes to the tracker's table."""
        if records:
            self._send("episodes", {"step": int(step), "tag": tag, "records": masked(plain(records))})

    def flush(self) -> None:
        """Asks the client to send what it holds, without waiting for that."""
        self._send("flush", {})

    def close(self) -> None:
        """Waits for the client for as long as it makes progress, and then ends its process."""
        self._send("finish", {"failed": sys.exception() is not None})
        self._requests.put(None)
        try:
            while self._reader.is_alive() and not self._hangs():
                self._reader.join(0.05)
            if self._reader.is_alive():
                self._warn_of_hang()
        finally:
            self._process.kill()
            self._process.wait()

    def _send(self, call: str, arguments: dict[str, Any]) -> None:
        if self._sent == self._answered:
            self._last_progress = time.monotonic()
        elif self._hangs():
            self._warn_of_hang()
        if self._sent - self._answered >= _MAX_BACKLOG:
            self._warn("It cannot keep up with the run")
        elif self._reader.is_alive():
            self._sent += 1
            self._requests.put(json.dumps([call, arguments]).encode() + b"\n")

    def _hangs(self) -> bool:
        return time.monotonic() - self._last_progress > PATIENCE_SECONDS

    def _warn_of_hang(self) -> None:
        self._warn(f"It has not answered for {PATIENCE_SECONDS:.0f} seconds")

    def _warn(self, reason: str) -> None:
        if self._warned.acquire(blocking=False):
            warn_of_failure(self._name, reason)

    def _write_requests(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:  # The reader reports a process that has ended.
            for request in iter(self._requests.get, None):
                pipe.write(request)
                pipe.flush()

    def _read_answers(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            for answer in map(json.loads, pipe):
                if "error" in answer:
                    self._warn(answer["error"])
                else:
                    self._last_progress = time.monotonic()
                self._answered += 1
                if answer.get("note"):
                    _log.info("%s: %s", self._name, printable(answer["note"]))
                if answer["call"] == "finish":
                    return
        self._warn("Its process has ended")


def forget_tracked_run(folder: epath.Path) -> None:
    """Makes the next logger in this folder start a new run in its tracker."""
    with writing(folder / _ID_FILE), bucket.errors():
        if (folder / _ID_FILE).exists():
            (folder / _ID_FILE).unlink()


def _tracked_run_id(folder: epath.Path) -> str:
    path = folder / _ID_FILE
    if not path.exists():
        files.replace(path, [f"{uuid.uuid4().hex}\n".encode()])
    return files.read_text(path).strip()


def _without_logins(setting: Any) -> Any:
    """A URL among the settings may hold a password that no environment variable does."""
    if isinstance(setting, list):
        return list(map(_without_logins, setting))
    return _URL_LOGIN.sub("***@", setting) if isinstance(setting, str) else setting
