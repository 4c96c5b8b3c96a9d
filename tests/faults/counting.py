"""A command with the real settings, folder, checkpoints and logs, around a training whose one weight counts steps."""

import json
import signal
import threading
from types import SimpleNamespace

import jax.numpy as jnp

from maxqwen.config.reader import read_request
from maxqwen.config.schema import Config
from maxqwen.errors import RunError
from maxqwen.train.loop import Loop, check_stop
from maxqwen.train.recorder import open_run, settle
from maxqwen.train.report import Report
from maxqwen.weights.export import export_files
from tests.models import mesh_of


class Counting:
    progress, shared_faults = None, ()

    def __init__(self, done, failing_step, signalled_evaluation):
        self.learner, self.moments, self.stop = self, SimpleNamespace(count=done), threading.Event()
        self._failing_step, self._signalled_evaluation = failing_step, signalled_evaluation

    def state(self):
        return {"weight": jnp.int32(self.moments.count)}

    def step(self, step):
        if step == self._failing_step:
            raise RunError("a fault")
        self.moments.count += 1
        return Report({"loss": 1 / step}, {})

    def evaluate(self):
        if self.moments.count == self._signalled_evaluation:
            signal.raise_signal(signal.SIGTERM)
        check_stop(self.stop)
        return Report({"score": self.moments.count}, {})


class Exporter:
    """Each file holds the step that it was written at."""

    def __init__(self, step):
        self._content = json.dumps(step).encode()

    def export(self, model, folder):
        export_files(dict.fromkeys(["config.json", "weights"], self._content), folder, "config.json")

    def export_adapter(self, model, folder):
        export_files(dict.fromkeys(["adapter_config.json", "weights"], self._content), folder, "adapter_config.json")


def count(source, *overrides, failing_step=None, signalled_evaluation=None):
    """Returns the settings that it ran with."""
    config, provenance = settle(read_request(Config, str(source), overrides))
    with open_run(config, mesh_of(), lambda: {"the kind of training": "counting"}, provenance) as run:
        run.begin()
        if stopped := Loop(config, run, Counting(run.done, failing_step, signalled_evaluation)).take_steps():
            raise stopped
        run.export(Exporter(config.steps), SimpleNamespace(execution=SimpleNamespace(lora=config.lora.rank)))
    return config
