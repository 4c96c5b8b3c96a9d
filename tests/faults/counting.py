"""The real trainer, settings, folder, checkpoints and logs, around a training whose one weight counts its steps."""

import json
import signal
from types import SimpleNamespace

import jax.numpy as jnp

from maxqwen.cli.training import fit
from maxqwen.errors import RunError
from maxqwen.train.report import Report
from maxqwen.train.trainer import Trainer
from maxqwen.weights.export import export_files
from tests.models import mesh_of


class Counter:
    """Stands for the learner, and for the model that a run starts from. An export holds the step of its writing."""

    def __init__(self, rank):
        self.mesh = mesh_of()
        self.updates = 0
        self.model = SimpleNamespace(execution=SimpleNamespace(lora=rank))

    def state(self):
        return {"weight": jnp.int32(self.updates)}

    def keep_in(self, folder):
        pass

    def export(self, model, folder, last="config.json"):
        export_files(dict.fromkeys([last, "weights"], json.dumps(self.updates).encode()), folder, last)

    def export_adapter(self, model, folder):
        self.export(model, folder, "adapter_config.json")


class Counting(Trainer):
    _command = "rl"
    _make_workload = _open_data = None

    def __init__(self, source, overrides=(), failing_step=None, signalled_evaluation=None, score=float, callbacks=()):
        self._failing_step, self._signalled_evaluation, self._score = failing_step, signalled_evaluation, score
        super().__init__(
            source, overrides, train=None, eval=None, optimizer=None, callbacks=callbacks, more_settings={}
        )

    def _build(self, given):
        self._learner = self._origin = Counter(self.config.lora.rank)

    def _identity(self):
        return {"the kind of training": "counting"}

    def _load_weights(self):
        self._learner.updates = self.steps_done

    def _begin(self, progress):
        pass

    def _train(self, step):
        if step == self._failing_step:
            raise RunError("a fault")
        self._learner.updates += 1
        return Report({"loss": 1 / step}, {}), None

    def _evaluate(self, is_final=False):
        if self._learner.updates == self._signalled_evaluation:
            signal.raise_signal(signal.SIGTERM)
        self._check_interrupted()
        return Report({"eval/score": self._score(self._learner.updates), "time/eval": 0}, {})


def count(source, *overrides, **faults):
    """Runs it as the command does, and returns the settings that it ran with."""
    trainer = Counting(str(source), overrides, **faults)
    fit(trainer)
    return trainer.config
