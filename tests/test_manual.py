"""Types the manual's commands into one folder, in order, as its reader would. Only their sizes are cut."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.serve.servers import bound

ROOT = Path(__file__).parents[1]
# A command that matches none of these is run.
NOT_RUN = {
    "installs, or runs these tests": r"^(pip|uv|make) ",
    "only shows the form": r" (CONFIG|RUN_DIR) ",
    "sets a variable": r"^(export )?[A-Z_]+=",
    "needs a cloud project": r"^(gcloud|docker|xpk|hf|maxqwen submit) |gs://",
    "needs an accelerator": r"^(?!.*--(dry-run|target)).*qwen35_|benchmarks(\.profile)? (?!--list)",
    "takes minutes, and has a test of its own": r"--compile|tunix_grpo|smollm2",
}
SHORTER = {
    r" (rl|sft) (?!.*--dry-run)": "steps=2 eval.limit=8",
    r" eval ": "eval.limit=8",
    r"word_problems/sft": "sft.rows_per_step=1 sft.sequence_length=256",
    r"word_problems/(rl|control)": "rl.prompts_per_step=1 rollout.max_new_tokens=8 trainer.row_length=128",
    r"qwen35_35b_gsm8k": "model.path={0}/configs/Qwen3.5-35B-A3B model.tokenizer={0}/tokenizer "
    "data.train={0}/gsm8k/train.jsonl",
}


def shown_commands():
    """Each command, and the exit code that its comment promises."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            for line in filter(None, block.replace("\\\n", "").splitlines()):
                command, _, comment = (part.strip() for part in line.partition("  #"))
                if command == "make demo":
                    yield "maxqwen rl quickstart", 0
                elif not any(re.search(pattern, command) for pattern in NOT_RUN.values()):
                    yield command, int("exits 1" in comment)


def test_all_that_is_left_to_run_is_ours():
    commands = [command for command, _ in shown_commands()]
    assert len(commands) > 20 and all(command.startswith(("maxqwen ", "python ")) for command in commands)


@pytest.mark.slow
def test_the_commands_work(test_data, tmp_path):
    for name in ("configs", "examples", "benchmarks"):
        (tmp_path / name).symlink_to(ROOT / name)
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "MAXQWEN_TOKEN": "0123456789abcdef" * 2}
    options, ports = {"cwd": tmp_path, "env": environment, "text": True}, {}
    with ExitStack() as servers:
        for command, code in dict.fromkeys(shown_commands()):
            extras = [more.format(test_data) for pattern, more in SHORTER.items() if re.search(pattern, command)]
            if serves := command.startswith("maxqwen serve"):
                with bound() as socket:
                    ports[(re.findall(r"--port (\d+)", command) or ["8000"])[0]] = socket.getsockname()[1]
                    extras.append(f"--port {socket.getsockname()[1]}")
            command = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: str(ports[port[0]]), command.removesuffix("&"))
            program, *arguments = shlex.split(" ".join([command, *extras]))
            arguments = [sys.executable, *["-m", "maxqwen"] * (program == "maxqwen"), *arguments]
            if serves:
                server = servers.enter_context(subprocess.Popen(arguments, stderr=subprocess.PIPE, **options))
                servers.callback(server.kill)
                assert any("http://127.0.0.1:" in line for line in server.stderr), command
            else:
                result = subprocess.run(arguments, input="How many?\n", capture_output=True, **options)
                assert result.returncode == code and "Traceback" not in result.stderr, f"{command}\n{result.stderr}"
