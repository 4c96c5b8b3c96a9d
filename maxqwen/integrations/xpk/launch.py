"""Starts a run on a cluster with `xpk workload create`."""

import hashlib
import logging
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from importlib.metadata import version
from typing import NamedTuple

from maxqwen.config.reader import Request, dump_config, validate
from maxqwen.config.schema import Config, SFTConfig
from maxqwen.config.sources import with_settings
from maxqwen.config.usage import refuse_unread
from maxqwen.errors import RunError, UserError
from maxqwen.integrations.xpk import checks
from maxqwen.integrations.xpk.inputs import Inputs
from maxqwen.integrations.xpk.payload import job_command
from maxqwen.plan.kinds import KINDS, kind_of
from maxqwen.plan.released import plan_settings
from maxqwen.plan.targets import Target, parse_target
from maxqwen.storage import bucket

_log = logging.getLogger(__name__)

_XPK_PREFIXES = {"v5e": "v5litepod", "v5p": "v5p", "v6e": "v6e"}
_NOT_IN_XPK = ("v5e-1", "v5e-4")
# xpk's default is the tag `latest`, and a Pathways release works only with the jax that it was built for.
_PATHWAYS_IMAGE = "us-docker.pkg.dev/cloud-tpu-v2-images/cloud-pathways/{}:jax-" + version("jax")
_SHOWN_FILES = 20
_NO_XPK = "xpk is not on the PATH; install it in an environment of its own: uv tool install xpk==1.16.0"
# Even in a dry run, xpk sends telemetry unless it is told not to.
_XPK_OFFLINE = {"TELEMETRY_ENABLED": "false", "DEPENDENCY_AUTO_DOWNLOAD": "false", "NO_GCE_CHECK": "true"}
# xpk's dry run does not ask gcloud for these, and crashes with no zone.
_DRY_RUN_DEFAULTS = {"project": "dry-run-project", "zone": "dry-run-zone"}


class Workload(NamedTuple):
    """Says where and how a job runs. Each field is the option of `maxqwen submit` with the same name."""

    target: str
    cluster: str
    image: str
    storage: Sequence[str]
    project: str | None
    zone: str | None
    name: str | None
    priority: str
    max_restarts: str
    grace_seconds: str
    token_file: str | None
    training: str | None
    upload_dir: str | None
    include: Sequence[str]
    job_has: Sequence[str]
    plan_model: str | None
    plan_teacher: str | None
    ignore_estimate: bool
    pathways: bool
    server_image: str | None
    proxy_server_image: str | None
    dry_run: bool


def create_workload(request: Request, workload: Workload, *, config_name: str) -> None:
    """Checks that the job can work, prints its plan and calls xpk. `config_name` names the config in errors."""
    config = validate(Config, request)
    checks.check_no_token(dump_config(config) + request.given.model_dump_json(), config_name)
    training = workload.training or _kind(config, config_name)
    refuse_unread(training, request)
    target = parse_target(workload.target)
    xpk_type = tpu_type(target)
    checks.check_output_dir(config.output_dir, workload.storage, pathways=workload.pathways)
    if training == "rl":
        checks.check_hosts(config.rollout, target, pathways=workload.pathways)
        checks.check_teacher(config.teacher)
    if (workload.server_image or workload.proxy_server_image) and not workload.pathways:
        raise UserError("--server-image and --proxy-server-image go with --pathways")
    inputs = Inputs(config, request.given.file, workload.upload_dir, workload.job_has, workload.include)
    code = inputs.code if training == "rl" else None
    command = job_command(inputs.config, request.given, training=training, pathways=workload.pathways, code=code)
    _check_plan(config, training, target, workload)
    _show_uploads(inputs)
    if not workload.dry_run:
        if shutil.which("xpk") is None:
            raise UserError(_NO_XPK)
        inputs.upload()
    _run_xpk(_xpk_arguments(config, command, workload, xpk_type), dry_run=workload.dry_run)


def _kind(config: Config, config_name: str) -> str:
    kind = kind_of(config)
    if kind == "rl" and config.sft != SFTConfig():
        raise UserError(f"{config_name} has settings of both RL and SFT. Add --training rl or --training sft")
    return kind


def tpu_type(target: Target) -> str:
    """Returns xpk's name for the target."""
    family = target.chip.name
    if family not in _XPK_PREFIXES:
        raise UserError(f"--target {target.name}: submit starts jobs on these TPUs only: {', '.join(_XPK_PREFIXES)}")
    if target.name in _NOT_IN_XPK:
        raise UserError(f"--target {target.name}: xpk has no such slice. Its smallest are v5e-8, v6e-1 and v6e-4")
    return f"{_XPK_PREFIXES[family]}-{target.name.partition('-')[2]}"


def _plannable(config: Config, section: str, stand_in: str | None) -> Config:
    """The config with `stand_in` for the `section`'s model, which it needs if only the job can read that."""
    if stand_in:
        return with_settings(config, section, path=stand_in, revision=None)
    path = getattr(config, section).path
    if path and os.path.isabs(path) and not os.path.exists(path):
        raise UserError(
            f"{section}.path={path} is not on this machine, and the plan needs its config.json. "
            f"Add --plan-{section} with a hub id or a folder that has the same one"
        )
    return config


def _check_plan(config: Config, training: str, target: Target, workload: Workload) -> None:
    config = _plannable(_plannable(config, "model", workload.plan_model), "teacher", workload.plan_teacher)
    plan = plan_settings(KINDS[training], config, target)
    print(plan, flush=True)
    is_estimate = plan.memory_source == "estimate"
    if not plan.fits and not (is_estimate and workload.ignore_estimate):
        hint = ". If `maxqwen plan --compile` says that it does, add --ignore-estimate" if is_estimate else ""
        raise RunError(f"the run does not fit on {target.name}, so it was not submitted{hint}")


def _show_uploads(inputs: Inputs) -> None:
    local = sorted(set(inputs.uploads.values()))
    if local:
        print(f"\nThe job gets {len(local):,} file(s), {sum(path.stat().st_size for path in local):,} bytes in all:")
        more = [f"and {len(local) - _SHOWN_FILES:,} more"] if len(local) > _SHOWN_FILES else []
        print(*(f"  {line}" for line in [*local[:_SHOWN_FILES], *more]), sep="\n", end="\n\n", flush=True)


def workload_name(output_dir: str) -> str:
    """Returns the default name of the workload that writes to this folder.

    A folder always gets the same name, so xpk notices a second job on it, which a file lock cannot do across machines.
    The name has at most 22 characters, since Pathways puts it twice in a 63-character label.
    """
    folder = os.path.normpath(output_dir)
    words = re.sub(r"[^a-z0-9]+", "-", os.path.basename(folder).lower()).lstrip("-0123456789")
    return f"{words[:15].rstrip('-') or 'run'}-{hashlib.sha256(folder.encode()).hexdigest()[:6]}"


def _xpk_arguments(config: Config, command: str, workload: Workload, xpk_type: str) -> list[str]:
    defaults = _DRY_RUN_DEFAULTS if workload.dry_run else {}
    flags = [
        ("workload", workload.name or workload_name(config.output_dir)),
        ("cluster", workload.cluster),
        ("project", workload.project or defaults.get("project")),
        ("zone", workload.zone or defaults.get("zone")),
        ("tpu-type", xpk_type),
        ("docker-image", workload.image),
        *(("storage", storage) for storage in workload.storage),
        ("priority", workload.priority),
        ("max-restarts", workload.max_restarts),
        ("termination-grace-period-seconds", workload.grace_seconds),
        ("env", workload.token_file and f"HF_TOKEN_PATH={workload.token_file}"),
    ]
    if workload.pathways:
        flags += [
            # xpk's default is a bucket that is not the user's.
            ("pathways-gcs-location", f"gs://{bucket.split(config.output_dir)[0]}/pathways-scratch"),
            ("server-image", workload.server_image or _PATHWAYS_IMAGE.format("server")),
            ("proxy-server-image", workload.proxy_server_image or _PATHWAYS_IMAGE.format("proxy_server")),
        ]
    flags.append(("command", command))
    verb = "create-pathways" if workload.pathways else "create"
    return ["workload", verb, *(f"--{flag}={value}" for flag, value in flags if value)]


def _run_xpk(arguments: list[str], *, dry_run: bool) -> None:
    command = ["xpk", *arguments, *["--dry-run"] * dry_run]
    print(shlex.join(command), flush=True)
    if shutil.which("xpk") is None:
        _log.warning("the command was not checked, and there is no manifest to show: %s", _NO_XPK)
        return
    environment = os.environ | (_XPK_OFFLINE if dry_run else {})
    if code := subprocess.run(command, env=environment).returncode:
        raise RunError(f"xpk failed with exit code {code}; its message is above")
