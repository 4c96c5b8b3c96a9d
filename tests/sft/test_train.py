import json
import signal
import subprocess

import jax
import numpy as np
import pytest

import maxqwen
from maxqwen.cli.sft import main
from maxqwen.errors import UserError
from tests.runs import QUICKSTART, command, read_metrics, run
from tests.sft.support import settings, tokenizer, write_rows

SFT = {"module": "maxqwen.sft.train", "optimised": True}
SOLUTIONS = QUICKSTART / "solutions_test.jsonl"
LITTLE = (f"data.train={SOLUTIONS}", "data.eval=null")


def test_a_dry_run_marks_the_trained_text_and_writes_nothing(tmp_path, capsys):
    main(["quickstart_sft", *LITTLE, f"output_dir={tmp_path}/run", "--dry-run"])
    shown, reply = capsys.readouterr().out, json.loads(SOLUTIONS.read_text().splitlines()[0])["messages"][1]
    assert f"<think>\n⟦{reply['reasoning_content']}\n</think>\n\n{reply['content']}<|im_end|>⟧" in shown
    assert (
        "sequence_length: 288" in shown
        and "Training SFT" in shown
        and "Fits" in shown
        and not (tmp_path / "run").exists()
    )


def test_a_dry_run_lets_no_row_drive_the_terminal(tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Clear it.", "completion": "So: \x1b[2J"}])
    main(["quickstart_sft", f"data.train={rows}", "data.eval=null", f"output_dir={tmp_path}/run", "--dry-run"])
    assert r"So: \x1b[2J" in capsys.readouterr().out


def test_a_model_that_cannot_fit_is_refused_from_its_config_alone(test_data, monkeypatch):
    monkeypatch.setattr("maxqwen.train.memory.host_bytes", lambda: 2**30)
    with pytest.raises(UserError, match=r"0\.75B parameters\) needs at least"):
        maxqwen.SFTTrainer(settings(f"model.path={test_data}/configs/Qwen3.5-0.8B"))


def score_each_alone(folder):
    """The loss, and the share of solutions that greedy decoding would write, with no packer and no search for turns."""
    words, tokens, trained = tokenizer(), np.zeros((100, 64), np.int32), np.zeros((100, 64), bool)
    for row, line in enumerate(SOLUTIONS.read_text().splitlines()):
        question, reply = json.loads(line)["messages"]
        prompt = words.encode(f"<|im_start|>user\n{question['content']}<|im_end|>\n<|im_start|>assistant\n<think>\n")
        ids = prompt + words.encode(f"{reply['reasoning_content']}\n</think>\n\n{reply['content']}<|im_end|>")
        tokens[row, : len(ids)], trained[row, len(prompt) : len(ids)] = ids, True
    logprobs = np.asarray(jax.nn.log_softmax(maxqwen.load_model(str(folder), dtype="float32").logits(tokens)))
    logprobs, targets, trained = logprobs[:, :-1], tokens[:, 1:], trained[:, 1:]
    loss = -np.take_along_axis(logprobs, targets[..., None], -1)[..., 0][trained].mean()
    return loss, ((logprobs.argmax(-1) == targets) | ~trained).all(1).mean()


def without_times(folder):
    timed = ("time/", "compilations", "trainer/tokens_per_second")
    return [{k: v for k, v in line.items() if not k.startswith(timed)} for line in read_metrics(folder)]


@pytest.mark.slow
def test_the_recipe_learns_and_a_stopped_run_ends_the_same(tmp_path):
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    run("quickstart_sft", f"output_dir={whole}", **SFT)
    lines = without_times(whole)
    first_loss, first_solved = score_each_alone(QUICKSTART / "model")
    assert lines[0]["eval/test/loss"] == pytest.approx(first_loss, rel=1e-4)
    assert first_solved < 0.5 and score_each_alone(whole / "export")[1] > 0.8

    arguments = command("quickstart_sft", f"output_dir={stopped}", **SFT)
    with subprocess.Popen(**arguments, stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if line.startswith("step 3/"))
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert process.returncode == 1 and 3 <= read_metrics(stopped)[-1]["step"] < 10
    assert "Resuming" in run("quickstart_sft", f"output_dir={stopped}", **SFT).stderr
    assert without_times(stopped) == lines
    assert (stopped / "export/model.safetensors").read_bytes() == (whole / "export/model.safetensors").read_bytes()
