import signal
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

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
