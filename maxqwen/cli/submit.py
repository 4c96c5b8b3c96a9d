"""`maxqwen submit`: checks a run's plan, then starts it on a GKE cluster with xpk."""

import argparse
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable

from absl import logging

from maxqwen.cli.command import config_parser, parse_config
from maxqwen.config.reader import dump_config
from maxqwen.config.schema import Config
from maxqwen.config.sources import with_settings
from maxqwen.errors import RunError, UserError
from maxqwen.integrations.xpk import checks as xpk_checks
from maxqwen.integrations.xpk.job import job_command
from maxqwen.storage import bucket

_XPK_PREFIXES = {"v5e": "v5litepod", "v5p": "v5p", "v6e": "v6e"}
_NO_XPK = "xpk is not on the PATH; install it in an environment of its own: uv tool install xpk==1.16.0"
_CHIPS_A_HOST = 4
# Set before the plan imports jax, which must neither take this machine's accelerators nor ask the network about them.
_NO_ACCELERATOR = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0"}
# Even in a dry run, xpk sends telemetry unless it is told not to.
_XPK_OFFLINE = {"TELEMETRY_ENABLED": "false", "DEPENDENCY_AUTO_DOWNLOAD": "false", "NO_GCE_CHECK": "true"}
# xpk's dry run does not ask gcloud for these, and crashes with no zone.
_DRY_RUN_DEFAULTS = {"project": "dry-run-project", "zone": "dry-run-zone"}


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    xpk_checks.check_no_token(" ".join(argv), "the command line")  # First, because other errors quote arguments.
    config, options = parse_config(_parser(), argv)
    os.environ.update(_NO_ACCELERATOR)
    xpk_checks.check_no_token(dump_config(config), options.config)
    tpu_type = _tpu_type(options.target)
    xpk_checks.check_output_dir(config.output_dir, options.storage, pathways=options.pathways)
    xpk_checks.check_sources(config)
    if config.sft != type(config.sft)():
        raise UserError(f"{options.config} sets sft.*, and submit starts only RL runs")
    arguments = _xpk_arguments(config, options, tpu_type)
    _check_plan(config, options)
    _run_xpk(arguments, dry_run=options.dry_run)


def _parser() -> argparse.ArgumentParser:
    parser = config_parser("maxqwen submit", "Starts an RL run on a GKE cluster, with xpk.")
    add = parser.add_argument
    name = _matching(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", "up to 40 of a-z, 0-9 and '-', with a letter first")
    word = _matching(r"[\w/][\w./:@-]*", "letters, digits and _ . / : @ -")
    path = _matching(r"/[\w./-]+", "an absolute path of letters, digits and _ . -")
    count = _matching(r"0|[1-9]\d{0,8}", "a whole number")
    add("--target", required=True, help="the TPU slice, such as v5p-8")
    add("--cluster", required=True, type=name)
    add("--image", required=True, type=word, help="built from this version's Dockerfile")
    add("--storage", action="append", default=[], type=word, help="an xpk storage to mount; may be repeated")
    add("--project", type=word, help="default: gcloud's")
    add("--zone", type=word, help="default: gcloud's")
    add("--name", type=name, help="the workload's name; default: made from output_dir")
    add("--priority", choices=("very-low", "low", "medium", "high", "very-high"), default="medium")
    add("--max-restarts", type=count, default="20", metavar="N", help="after preemptions (default: %(default)s)")
    add("--grace-seconds", type=count, default="600", metavar="N", help="to save after SIGTERM (default: %(default)s)")
    add("--token-file", type=path, metavar="PATH", help="where the job finds a Hugging Face token")
    add("--plan-model", metavar="MODEL", help="folder or hub id to plan with, if only the job can read model.path")
    add("--pathways", action="store_true", help="run under one Pathways controller")
    add("--dry-run", action="store_true", help="print the plan, the xpk command and its manifest; submit nothing")
    return parser


def _matching(pattern: str, description: str) -> Callable[[str], str]:
    """xpk pastes its arguments unquoted into YAML and shell commands, so only plain words may reach it."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise argparse.ArgumentTypeError(f"must be {description}, not {text!r}")
        return text

    return check


def _tpu_type(target_name: str) -> str:
    """xpk's name for the target."""
    from maxqwen.plan.targets import parse_target

    target = parse_target(target_name)
    family, size = target.chip.name, target.name.partition("-")[2]
    if family not in _XPK_PREFIXES:
        raise UserError(f"--target {target_name}: submit starts jobs on these TPUs only: {', '.join(_XPK_PREFIXES)}")
    return f"{_XPK_PREFIXES[family]}-{size}"


def _check_plan(config: Config, options: argparse.Namespace) -> None:
    from maxqwen.plan import make_plan
    from maxqwen.plan.targets import parse_target

    if options.plan_model:
        config = with_settings(config, "model", path=options.plan_model, revision=None)
    elif os.path.isabs(config.model.path) and not os.path.exists(config.model.path):
        raise UserError(
            f"model.path={config.model.path} is not on this machine, and the plan needs its config.json. "
            "Add --plan-model with a hub id or a folder that has the same one"
        )
    target, fraction = parse_target(options.target), config.rollout.device_fraction
    if target.chips > _CHIPS_A_HOST and round(target.chips * fraction) % _CHIPS_A_HOST and not options.pathways:
        raise UserError(
            f"rollout.device_fraction={fraction} must give the sampler whole hosts of {_CHIPS_A_HOST} chips"
        )
    plan = make_plan(config, target)
    print(plan, flush=True)
    if not plan.fits:
        raise RunError(f"the run does not fit on {options.target}, so it was not submitted")


def _workload_name(output_dir: str) -> str:
    """One folder has one name, so xpk notices a second job on it; a file lock does not cross machines.

    At most 22 characters, since Pathways puts it twice in a 63-character label.
    """
    folder = os.path.normpath(output_dir)
    words = re.sub(r"[^a-z0-9]+", "-", os.path.basename(folder).lower()).lstrip("-0123456789")
    return f"{words[:15].rstrip('-') or 'run'}-{hashlib.sha256(folder.encode()).hexdigest()[:6]}"


def _xpk_arguments(config: Config, options: argparse.Namespace, tpu_type: str) -> list[str]:
    defaults = _DRY_RUN_DEFAULTS if options.dry_run else {}
    flags = [
        ("workload", options.name or _workload_name(config.output_dir)),
        ("cluster", options.cluster),
        ("project", options.project or defaults.get("project")),
        ("zone", options.zone or defaults.get("zone")),
        ("tpu-type", tpu_type),
        ("docker-image", options.image),
        *(("storage", storage) for storage in options.storage),
        ("priority", options.priority),
        ("max-restarts", options.max_restarts),
        ("termination-grace-period-seconds", options.grace_seconds),
        ("env", options.token_file and f"HF_TOKEN_PATH={options.token_file}"),
        # xpk's default is a bucket that is not the user's.
        ("pathways-gcs-location", options.pathways and f"gs://{bucket.split(config.output_dir)[0]}/pathways-scratch"),
        ("command", job_command(config, pathways=options.pathways)),
    ]
    verb = "create-pathways" if options.pathways else "create"
    return ["workload", verb, *(f"--{flag}={value}" for flag, value in flags if value)]


def _run_xpk(arguments: list[str], *, dry_run: bool) -> None:
    command = ["xpk", *arguments, *["--dry-run"] * dry_run]
    print(shlex.join(command), flush=True)
    if shutil.which("xpk") is None:
        if not dry_run:
            raise UserError(_NO_XPK)
        logging.warning("the command was not checked, and there is no manifest to show: %s", _NO_XPK)
        return
    environment = os.environ | (_XPK_OFFLINE if dry_run else {})
    if code := subprocess.run(command, env=environment).returncode:
        raise RunError(f"xpk failed with exit code {code}; its message is above")
