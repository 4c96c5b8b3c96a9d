"""The adapter and our objectives against the real Tunix, which runs in an environment of its own."""

import json
import os
import re
import subprocess
import sys
from importlib import import_module, metadata
from pathlib import Path

import numpy as np
import pytest

from maxqwen.errors import UserError
from maxqwen.rl.objectives import length_penalty
from tests.peers.objective_cases import BETA, assert_hits_bounds, assert_same, make_case, ours

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# Tunix's DAPO refuses a KL term.
LOSSES = [("dapo", 0), *((name, beta) for name in ("grpo", "dr_grpo", "gspo") for beta in (0, BETA))]


def run_in_tunix(*arguments, devices=1, release="0.1.7", **variables):
    """The environment has the extra's release, and the newer one in a folder of its own."""
    python = Path(os.environ.get("MAXQWEN_TUNIX_PYTHON", ROOT / ".venv-tunix/bin/python"))
    paths = os.pathsep.join(map(str, [ROOT, python.parents[1] / f"tunix-{release}"]))
    variables |= {"EXPECTED_TUNIX": release}
    environment = os.environ | {"PYTHONPATH": paths, "JAX_NUM_CPU_DEVICES": str(devices)} | variables
    result = subprocess.run([python, *map(str, arguments)], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("installed", "message"), [(None, "not installed"), ("0.1.9", r"only with .*0\.1\.8, not 0\.1\.9")]
)
def test_a_missing_or_untested_tunix_is_refused_with_the_install_command(monkeypatch, installed, message):
    def version(name):
        if installed is None:
            raise metadata.PackageNotFoundError(name)
        return installed

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.delitem(sys.modules, "maxqwen.integrations.tunix", raising=False)
    with pytest.raises(UserError, match=message + r".*pip install '\.\[tunix\]'"):
        import_module("maxqwen.integrations.tunix")


@pytest.mark.peers
@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.8", "0.1.7"])
def test_the_adapter(release):
    checks = HERE / "tunix_adapter_checks.py"
    report = run_in_tunix("-m", "pytest", "-q", "-p", "no:cacheprovider", checks, devices=2, release=release)
    assert re.search(r"^\d+ passed(, \d+ warnings?)? in ", report, re.MULTILINE), report


@pytest.mark.peers
@pytest.mark.slow
def test_the_example_learns_across_a_restart(tmp_path):
    def accuracies(steps):
        report = run_in_tunix("examples/tunix_grpo.py", tmp_path, "--steps", steps, XLA_FLAGS="")
        print(report)
        return {int(step): float(value) for step, value in re.findall(r"step (\d+): held-out accuracy (\S+)", report)}

    before, after = accuracies(25), accuracies(50)
    assert list(after) == [25, 50] and after[25] == before[25] != before[0]
    assert after[50] >= before[0] + 0.2
    assert (tmp_path / "export/config.json").exists()


def case_for(name):
    return make_case(by_sequence=name == "gspo", empty_episode=True)


@pytest.fixture(scope="module")
def tunix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tunix")
    for name, _ in LOSSES:
        np.savez(folder / f"{name}.npz", **case_for(name))
    (folder / "jobs.json").write_text(json.dumps({"losses": LOSSES, "penalty": [40, 8]}))
    run_in_tunix(HERE / "tunix_reference.py", folder)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.peers
@pytest.mark.parametrize(("name", "beta"), LOSSES)
def test_advantages_loss_and_gradient(tunix, name, beta):
    low, high = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}.get(name, (0.2, 0.2))
    assert_hits_bounds(case_for(name), low, high, by_sequence=name == "gspo")
    assert_same(ours(name, case_for(name), kl=beta > 0), tunix[f"{name}-{beta}"])


@pytest.mark.peers
def test_the_length_penalty(tunix):
    assert [length_penalty(length, 40, 8) for length in range(41)] == tunix["penalties"]
