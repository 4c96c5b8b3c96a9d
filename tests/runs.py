"""Runs commands as a user does, and reads what they leave."""

import json
import os
import re
import shutil
import subprocess
import sys

import jax
import ml_dtypes  # noqa: F401 (lets NumPy read bf16)
from safetensors.numpy import load_file, save_file

from maxqwen.config.reader import recipes_dir

QUICKSTART = recipes_dir() / "quickstart"
CHECKSUM = ["environment.name=tests.runs:checksum", "environment.max_turns=1"]


def command(*arguments, module="maxqwen.rl.train", devices=1, optimised=False):
    """A run of a few steps is over sooner if its programs are not optimised."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | ({"XLA_FLAGS": ""} if optimised else {})
    return {"args": [sys.executable, "-m", module, *map(str, arguments)], "env": environment, "text": True}


def run(*arguments, code=0, **options):
    result = subprocess.run(**command(*arguments, **options), capture_output=True)
    assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
    return result


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def two_layers(folder):
    """The bundled model less its first two layers. It talks nonsense, and compiles in half the time."""
    shutil.copytree(QUICKSTART / "model", folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": 2, "layer_types": config["layer_types"][2:]}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    kept = {name: value for name, value in tensors.items() if not re.search(r"layers\.[01]\.", name)}
    renamed = {name.replace("layers.2", "layers.0").replace("layers.3", "layers.1"): kept[name] for name in kept}
    save_file(renamed, folder / "model.safetensors")
    return folder


def checksum(reply, task):
    """A reward that varies within a group whatever the model writes, for weights that could earn no other."""
    return sum(reply.encode()) % 1009 / 1009


def fitted(trainer):
    """Trains to the end, and returns the trained model on the host."""
    with trainer:
        trainer.fit()
        return jax.device_get(trainer.model)
