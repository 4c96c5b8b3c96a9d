import json
import re

import pytest

from tests.runs import QUICKSTART, read_metrics, run


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_quickstart_learns(tmp_path, seed):
    run("quickstart", f"seed={seed}", f"output_dir={tmp_path}", optimised=True)
    rows = read_metrics(tmp_path)
    assert rows[0]["eval/test/accuracy"] < 0.25 and rows[-1]["eval/test/accuracy"] >= 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "steps"), [("dr_grpo", 15), ("dapo", 15), ("gspo", 20), ("cispo", 15), ("m2po", 15)]
)
def test_every_objective_learns(tmp_path, objective, steps):
    # Two updates a step, or no ratio would differ from 1. GSPO's narrow range clips much of the second.
    settings = [f"rl.objective={objective}", "rl.updates_per_step=2", "rl.kl_beta=0", f"steps={steps}", "eval.every=0"]
    run("quickstart", *settings, f"output_dir={tmp_path}", optimised=True)
    rows = read_metrics(tmp_path)
    print(objective, rows[0]["eval/test/accuracy"], rows[-1]["eval/test/accuracy"])
    assert rows[0]["eval/test/accuracy"] < 0.25 and rows[-1]["eval/test/accuracy"] >= 0.85


@pytest.mark.gpu
def test_quickstart_learns_on_the_hopper_kernels(tmp_path):
    backends = re.search("Backends: (.*)", run("quickstart", f"output_dir={tmp_path}").stderr)[1].split(", ")
    assert [entry for entry in backends if "xla" in entry] == ["paged attention: xla"]  # the toy's heads are too small
    rows = read_metrics(tmp_path)
    assert rows[0]["eval/test/accuracy"] < 0.25 and rows[-1]["eval/test/accuracy"] >= 0.85


def test_the_quickstart_is_small_and_its_test_problems_are_unseen():
    def numbers(split):
        rows = map(json.loads, (QUICKSTART / f"{split}.jsonl").read_text().splitlines())
        return [tuple(re.findall(r"\d+", row["question"])) for row in rows]

    assert len(numbers("test")) == 500 and not set(numbers("test")) & set(numbers("train"))
    assert sum(file.stat().st_size for file in QUICKSTART.rglob("*")) < 5e6
