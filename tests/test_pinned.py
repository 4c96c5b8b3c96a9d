"""The first steps of the bundled recipes give the numbers that release 6888ab9 gave, on one CPU device."""

import json
from pathlib import Path

import pytest

from tests.runs import read_metrics, run

PINNED = json.loads(Path(__file__).with_name("pinned.json").read_text())


@pytest.mark.parametrize("case", PINNED)
def test_the_first_steps_have_not_changed(tmp_path, case):
    run(*PINNED[case]["command"], f"output_dir={tmp_path}", module="maxqwen")
    for row, pinned in zip(read_metrics(tmp_path), PINNED[case]["metrics"], strict=True):
        # Another processor may round differently. A step's loss is a sum of terms of both signs, near 0.
        assert {name: row[name] for name in pinned} == pytest.approx(pinned, rel=1e-4, abs=1e-6)
