"""Runs commands as a user does, and reads what they leave."""

import json
import os
import subprocess
import sys

from maxqwen.config.reader import recipes_dir

QUICKSTART = recipes_dir() / "quickstart"
CHECKSUM = ["environment.name=tests.runs:checksum", "environment.max_turns=1"]


def command(*arguments, module="maxqwen.rl.train", devices=1, optimised=True):
    """A run of a few steps is over sooner if its programs are not optimised."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | ({"XLA_FLAGS": ""} if optimised else {})
    return {"args": [sys.executable, "-m", module, *map(str, arguments)], "env": environment, "text": True}


def run(*arguments, code=0, **options):
    result = subprocess.run(**command(*arguments, **options), capture_output=True)
    assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
    return result


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def checksum(reply, task):
    """A reward that varies within a group whatever the model writes, for weights that could earn no other."""
    return sum(reply.encode()) % 7
