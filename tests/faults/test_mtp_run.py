import signal
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from maxqwen import load_sampler
from tests.faults.support import assert_same_outcome, at_call, contents, maxqwen, saved_steps, train
from tests.runs import read_metrics
from tests.sft.mtp_cases import mtp_tensors

MTP = "sft.mtp_weight=0.3"


@pytest.mark.slow
def test_the_mtp_layer_trains_resumes_and_is_exported(folder):
    source, run = load_file(folder / "model/model.safetensors"), folder / "run"
    source |= mtp_tensors(source)
    save_file(source, folder / "model/model.safetensors")
    terminate = partial(
        at_call, "maxqwen.train.learner:Learner.accumulate", 3, partial(signal.raise_signal, signal.SIGTERM)
    )
    train("sft", folder, MTP, before=terminate, code=1)
    assert saved_steps(run) == [2, 3]
    # An engine has no MTP layer, and reads the rest of the checkpoint.
    maxqwen(folder, "eval", "rl.yml", "model.path=run")
    assert "sft.mtp_weight was 0.3 and is 0.0" in train("sft", folder, "sft.mtp_weight=0", code=2).errors

    train("sft", folder)
    train("sft", folder, MTP, "output_dir=whole")
    assert_same_outcome(run, folder / "whole")
    assert all(row["mtp/loss"] > 0 and row["grad_norm"] > 0 for row in read_metrics(run)[1:])
    exported = load_file(run / "export/model.safetensors")
    assert {k: v.shape for k, v in exported.items()} == {k: v.shape for k, v in source.items()}
    assert [name for name in source if name.startswith("mtp.") and np.array_equal(exported[name], source[name])] == []
    maxqwen(folder, "export", "run", "again")
    assert contents(folder / "again") == contents(run / "export")


@pytest.mark.slow
def test_drafts_change_no_sample_and_their_layer_trains_apart_from_the_policy(folder):
    drafts, unclipped = "rollout.draft_tokens=2", "optimizer.max_grad_norm=1e6"
    assert "no multi-token prediction layer" in train("rl", folder, drafts, code=2).errors
    source = load_file(folder / "model/model.safetensors")
    source |= mtp_tensors(source)
    save_file(source, folder / "model/model.safetensors")
    train("rl", folder, unclipped, "trainer.share_prompts=false", "output_dir=plain")
    train("rl", folder, unclipped, drafts)
    assert (
        "(rollout.draft_tokens) was on and is off"
        in train("rl", folder, "steps=9", "rollout.draft_tokens=0", code=2).errors
    )
    for plain, drafted in zip(*(read_metrics(folder / run)[1:] for run in ("plain", "run")), strict=True):
        assert plain["reward/mean"] == drafted["reward/mean"] and drafted["policy/logprob_gap"] < 1e-5
        assert drafted["rollout/accepted_tokens"] > 1 and drafted["mtp/loss"] > 0
        assert drafted["loss"] == pytest.approx(plain["loss"], abs=1e-5)
    plain, drafted = (load_file(folder / run / "export/model.safetensors") for run in ("plain", "run"))
    for name, first in source.items():
        if name.startswith("mtp."):
            assert np.array_equal(plain[name], first) and not np.array_equal(drafted[name], first), name
        else:
            assert np.linalg.norm(drafted[name] - plain[name]) < 0.01 * np.linalg.norm(plain[name] - first), name
    maxqwen(folder, "export", "run", "again")
    assert contents(folder / "again") == contents(folder / "run/export")
    # A checkpoint without the layer takes it from the run's base.
    with load_sampler(folder / f"plain/checkpoints/{saved_steps(folder / 'plain')[-1]}", draft_tokens=2) as sampler:
        drafting = sampler.chat([[{"role": "user", "content": "How many?"}]], max_new_tokens=8)
    with load_sampler(folder / "plain") as sampler:
        assert sampler.chat([[{"role": "user", "content": "How many?"}]], max_new_tokens=8) == drafting
