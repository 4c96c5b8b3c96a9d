"""maxqwen as a user installs it, run outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import read_metrics

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_quickstart(tmp_path, source):
    uv = shutil.which("uv") or ROOT / ".tools/bin/uv"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([uv, "build", "--wheel", "--out-dir", tmp_path], cwd=ROOT, check=True)
        [package] = tmp_path.glob("*.whl")
    subprocess.run([uv, "venv", "--python", ROOT / ".venv/bin/python", tmp_path / "env"], check=True)
    subprocess.run([uv, "pip", "install", "--python", tmp_path / "env/bin/python", package], cwd=tmp_path, check=True)
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))
    check_quickstart(tmp_path / "env/bin/maxqwen", tmp_path)


@pytest.mark.slow
@pytest.mark.fresh
def test_this_environment_runs_the_quickstart(tmp_path):
    (tmp_path / "set").mkdir()
    shutil.copy(ROOT / "configs/quickstart/train.jsonl", tmp_path / "set")
    settings = ["data.train=set", "data.eval=null", "rl.kl_beta=0", "trainer.rows_per_device=1"]  # Less to compile.
    check_quickstart(Path(sys.executable).with_name("maxqwen"), tmp_path, *settings)


def check_quickstart(maxqwen, tmp_path, *settings):
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "JAX_NUM_CPU_DEVICES")}
    subprocess.run([maxqwen, "rl", "quickstart", "steps=2", *settings], cwd=tmp_path, env=environment, check=True)
    assert read_metrics(tmp_path / "runs/quickstart")[-1]["grad_norm"] > 0
    assert (tmp_path / "runs/quickstart/export/model.safetensors").exists()
