"""The adapters for reasoning-gym and OpenEnv. The real packages have an environment of their own, for gym_checks.py."""

import os
import subprocess
from pathlib import Path

import pytest

import maxqwen

ROOT = Path(__file__).parents[2]


def test_a_missing_package_is_named_with_its_extra():
    with pytest.raises(ValueError, match=r"maxqwen\[reasoning-gym\]"):
        maxqwen.ReasoningGym.rows("leg_counting", 1)
    with pytest.raises(ValueError, match=r"maxqwen\[openenv\]"):
        maxqwen.openenv_environment("http://127.0.0.1:1", "message")


@pytest.mark.slow
@pytest.mark.peers
def test_the_adapters_against_the_real_packages():
    python = os.environ.get("MAXQWEN_GYMS_PYTHON", ROOT / ".venv-gyms/bin/python")
    command = [python, "-m", "pytest", "-q", "--tb=short", "tests/peers/gym_checks.py"]
    environment = os.environ | {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
