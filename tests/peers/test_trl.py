"""Our objectives against the loss of TRL's GRPOTrainer, which runs in an environment of its own."""

import json
import os
import subprocess
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from maxqwen.rl.advantages import group_advantages
from maxqwen.rl.objectives import OBJECTIVES, length_penalty
from tests.peers.objective_cases import BETA, LIMIT, assert_hits_bounds, assert_same, make_case, ours

pytestmark = pytest.mark.peers
HERE = Path(__file__).parent
# The papers' settings, in TRL's terms.
SETTINGS = {
    "grpo": {"loss_type": "grpo", "epsilon": 0.2},
    "dr_grpo": {"loss_type": "dr_grpo", "epsilon": 0.2},
    "dapo": {"loss_type": "dapo", "epsilon": 0.2, "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    # TRL has no M2PO. What is left once its mask is chosen is a token mean with no clipping.
    "m2po": {"loss_type": "dapo", "epsilon": 1.0, "epsilon_high": 1e9},
}
SHARED = {
    "max_completion_length": LIMIT,
    "use_bias_correction_kl": False,  # TRL's default multiplies the KL by the ratio; the GRPO paper and Tunix do not
    "vllm_importance_sampling_mode": "token_truncate",
    "vllm_importance_sampling_clip_max": 2.0,
}
TERMS = {"alone": {"kl": False, "importance": False}, "with_kl_and_importance": {"kl": True, "importance": True}}
PENALTIES = [(40, 8), (40, 1), (40, 40), (7, 3), (40, 0), (512, 102)]


@pytest.fixture(scope="module")
def trl(tmp_path_factory):
    folder, losses = tmp_path_factory.mktemp("trl"), {}
    for name, (label, terms) in product(SETTINGS, TERMS.items()):
        case = make_case(by_sequence=name == "gspo")
        # TRL forms its advantages inside generation. Ours are compared with Tunix's.
        np.savez(folder / f"{name}-{label}.npz", **case, advantages=group_advantages(name, case["rewards"]).ravel())
        settings = SHARED | SETTINGS[name] | {"beta": BETA * terms["kl"]}
        losses[f"{name}-{label}"] = {"settings": settings, "importance": terms["importance"]}
    (folder / "jobs.json").write_text(json.dumps({"losses": losses, "penalties": PENALTIES}))
    python = os.environ.get("MAXQWEN_PEERS_PYTHON", HERE.parents[1] / ".venv-peers/bin/python")
    subprocess.run([python, HERE / "trl_reference.py", folder], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("name", OBJECTIVES)
def test_loss_and_gradient(trl, name, terms):
    assert_same(ours(name, make_case(by_sequence=name == "gspo"), **TERMS[terms]), trl[f"{name}-{terms}"])


def test_the_inputs_reach_every_bound():
    case = make_case()
    for high in (0.2, 0.28, 4.0):
        assert_hits_bounds(case, 0.2, high)
    assert_hits_bounds(make_case(by_sequence=True), 3e-4, 4e-4, by_sequence=True)
    assert 0.1 < (np.exp(case["old"] - case["sampler"]) > 2)[case["mask"]].mean() < 0.9


def test_the_length_penalty_is_the_soft_overlong_punishment(trl):
    for (limit, stretch), expected in zip(PENALTIES, trl["penalties"], strict=True):
        assert [length_penalty(length, limit, stretch) for length in range(limit + 1)] == expected
    assert [length_penalty(length, 512, None) for length in range(513)] == trl["penalties"][-1]
