"""The real xpk, always with --dry-run, and its manifest's script run by a local bash."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import pytest
import yaml

from maxqwen.cli import submit as xpk
from maxqwen.config.reader import read_config
from maxqwen.config.schema import Config
from maxqwen.distributed.chips import CHIPS
from maxqwen.errors import UserError
from maxqwen.integrations.xpk.launch import tpu_type
from maxqwen.plan.targets import sizes_of
from maxqwen.train.run_folder import read_run_config
from tests.runs import read_metrics

pytestmark = pytest.mark.peers

TOOLS = Path(__file__).parents[2] / ".venv-xpk/bin"
TOKEN = "hf_" + "x" * 34
AWKWARD = ['it\'s "quoted"', "$HOME $(date) ${PATH} $$", "`date`", "two\nlines\n", " {a}: #b \\ ); é模 "]


@pytest.fixture
def manifest(monkeypatch, capfd):
    assert (TOOLS / "xpk").exists(), "make test-peers installs xpk"
    monkeypatch.setenv("PATH", str(TOOLS), prepend=os.pathsep)
    monkeypatch.setenv("HF_TOKEN", TOKEN)

    def dry_run(*arguments):
        xpk.main(["quickstart", "--cluster=lab", "--image=images/maxqwen:1", "--dry-run", *arguments])
        output = "".join(capfd.readouterr())
        assert TOKEN not in output
        return yaml.safe_load(re.search(r"^apiVersion: jobset.*?(?=^\[XPK\])", output, re.S | re.M)[0])["spec"]

    return dry_run


def first_job(spec):
    job = spec["replicatedJobs"][0]["template"]["spec"]
    return job, job["template"]["spec"], job["template"]["spec"]["containers"][0]


def preempt_after_a_step(container, folder):
    """Sends SIGTERM to the container's first process alone, as Kubernetes does. Returns the exit code and the log."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "JAX_NUM_CPU_DEVICES": "1", "PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(container["command"], cwd=folder, env=environment, **pipes) as shell:
        log = ""
        for line in shell.stdout:
            if re.match(r"step [1-9]", line) and not re.search(r"^step [1-9]", log, re.M):
                shell.send_signal(signal.SIGTERM)
            log += line
    return shell.returncode, log


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="needs /dev/shm, which stands in for a mounted bucket")
@pytest.mark.slow
def test_a_preempted_job_saves_restarts_and_resumes_with_its_config_intact(manifest):
    name = 'it\'s a "$RUN" `folder`'
    settings = [
        f"output_dir=/proc/self/cwd/{name}",  # The job starts in the stand-in, whose own path submit would refuse.
        f"rollout.stop={json.dumps(AWKWARD, ensure_ascii=False)}",
        *("steps=500", "rl.prompts_per_step=3", "data.eval=null", "checkpoint.every=0", "checkpoint.keep=1"),
    ]
    spec = manifest("--target=v5p-8", "--storage=bucket", "--token-file=/data/token", *settings)
    job, pod, container = first_job(spec)
    assert (job["parallelism"], pod["terminationGracePeriodSeconds"]) == (1, 600)
    assert container["env"] == [{"name": "HF_TOKEN_PATH", "value": "/data/token"}]
    (rule,) = job["podFailurePolicy"]["rules"]
    assert (rule["action"], rule["onExitCodes"]["operator"]) == ("FailJob", "NotIn")
    restarts_on = set(rule["onExitCodes"]["values"])
    assert spec["failurePolicy"]["maxRestarts"] == 20 and not restarts_on & {1, 2}

    with tempfile.TemporaryDirectory(dir="/dev/shm") as bucket:
        folder = Path(bucket, name)
        code, log = preempt_after_a_step(container, bucket)
        assert code in restarts_on and "is saved" in log, log
        (saved,) = (int(path.name) for path in (folder / "checkpoints").iterdir())
        arrived = read_run_config(folder)
        assert arrived == read_config(Config, "quickstart", settings) and list(arrived.rollout.stop) == AWKWARD

        code, second_log = preempt_after_a_step(container, bucket)
        assert code in restarts_on and f"after step {saved}\n" in second_log, second_log
        steps = [row["step"] for row in read_metrics(folder) if row["step"]]
        assert steps == list(range(1, steps[-1] + 1)) and steps[-1] > saved
        assert TOKEN not in log + second_log


def test_a_job_on_a_bucket_spreads_over_the_hosts(manifest):
    job, pod, _ = first_job(manifest("--target=v5e-8", "output_dir=gs://mine/run"))
    assert pod["nodeSelector"]["cloud.google.com/gke-tpu-accelerator"] == "tpu-v5-lite-podslice"
    assert job["parallelism"] == 2


def test_a_pathways_job_connects_to_its_proxy(manifest):
    spec = manifest("--target=v6e-8", "--pathways", "output_dir=gs://mine/run")
    _, pod, container = first_job(spec)
    assert {"name": "JAX_PLATFORMS", "value": "proxy"} in container["env"]
    assert "cli.job --pathways " in container["command"][-1]
    assert "--gcs_scratch_location=gs://mine/pathways-scratch" in pod["initContainers"][0]["args"]
    images = [each["image"] for each in pod["initContainers"]]
    images.append(spec["replicatedJobs"][1]["template"]["spec"]["template"]["spec"]["containers"][0]["image"])
    names = [f"{name}:jax-{jax.__version__}" for name in ("proxy_server", "server", "server")]
    assert [image.rpartition("/")[2] for image in images] == names


def test_every_slice_is_in_xpks_table_with_our_shape_or_is_refused():
    script = """
import json
from xpk.core.system_characteristics import UserFacingNameToSystemCharacteristics as table
print(json.dumps({name: [each.topology, each.vms_per_slice] for name, each in table.items()}))
"""
    table = json.loads(subprocess.run([TOOLS / "python", "-c", script], capture_output=True, check=True).stdout)
    for target in (target for name in ("v5e", "v5p", "v6e") for target in sizes_of(CHIPS[name])):
        if target.name.replace("v5e", "v5litepod") in table:
            assert table[tpu_type(target)] == [target.topology, max(1, target.chips // 4)]
        else:
            with pytest.raises(UserError, match="xpk has no such slice"):
                tpu_type(target)


def test_the_real_pathwaysutils_hands_checkpoints_to_the_workers():
    script = """
import jax, orbax.checkpoint as ocp
from maxqwen.cli import job
job._connect_pathways()
print(jax.config.jax_platforms, type(ocp.type_handlers.get_type_handler(jax.Array)).__name__)
"""
    # Nothing asks for a device, so no connection is made.
    command = [TOOLS.parents[1] / ".venv-vllm/bin/python", "-c", script]
    result = subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "proxy"}, capture_output=True, text=True)
    assert result.stdout.split() == ["proxy,cpu", "CloudPathwaysArrayHandler"], result.stderr
