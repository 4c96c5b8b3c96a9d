"""Refuses jobs that would lose their checkpoints, not suit their hosts or publish a token."""

import os
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from maxqwen.config.schema import RolloutConfig, TeacherConfig
from maxqwen.errors import UserError
from maxqwen.plan.targets import Target, check_split
from maxqwen.storage import files

_CHIPS_PER_HOST = 4
_CONTAINER_FOLDERS = ("/tmp", "/var/tmp", "/dev", "/run")
# Hugging Face and Google access tokens, and a password in a URL.
_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}|ya29\.[\w-]{20,}|://[^/\s:@]+:[^/\s@]+@")


def check_output_dir(output_dir: str, storages: Sequence[str], *, pathways: bool) -> None:
    """Refuses a run folder that would be lost with the job's container."""
    if pathways and (storages or not output_dir.startswith("gs://")):
        raise UserError(
            "xpk mounts no storage in a Pathways job, so checkpoints on a path would be lost: "
            "--pathways needs output_dir=gs://BUCKET/FOLDER, and no --storage"
        )
    if files.is_remote(output_dir):
        files.bucket_path(output_dir)  # Only the spelling: the job's account may reach a bucket that this one cannot.
        return
    folder = PurePosixPath(os.path.normpath(output_dir))
    if not storages or not folder.is_absolute() or any(map(folder.is_relative_to, _CONTAINER_FOLDERS)):
        raise UserError(
            f"output_dir={output_dir} would be on the container's own disk, and its checkpoints lost with the job. "
            "Give output_dir=gs://BUCKET/FOLDER, or --storage NAME and an output_dir under that storage's mount point"
        )


def check_hosts(rollout: RolloutConfig, target: Target, *, pathways: bool) -> None:
    """Refuses what cannot run on the slice as xpk makes it, with four chips on each host."""
    engine = rollout.engine
    if engine == "vllm" and pathways:
        raise UserError("rollout.engine=vllm does not run under --pathways; use rollout.engine=native")
    if not pathways:
        check_split(target, rollout.device_fraction, in_fours=True)
        if engine != "native" and target.chips > _CHIPS_PER_HOST:
            raise UserError(
                f"rollout.engine={engine} needs a trainer in one process, and {target.name} has several hosts"
            )


def check_no_token(text: str, where: str) -> None:
    """Refuses text that holds an access token or password, without showing it. `where` names the text."""
    own = os.environ.get("HF_TOKEN", "").strip()
    # A short value is a placeholder, and would match ordinary words.
    if _TOKEN.search(text) or (len(own) >= 16 and own in text):
        raise UserError(
            f"there is an access token or password in {where}, and everyone on the cluster can read a job's manifest. "
            "Put a Hugging Face token in a file on the storage, and name it with --token-file"
        )


def check_teacher(teacher: TeacherConfig) -> None:
    """Refuses a teacher's server that only this machine can reach."""
    host = urlsplit(teacher.path or "").hostname if teacher.is_served else None
    if host and (host in ("localhost", "::1") or host.startswith("127.")):
        raise UserError(
            f"teacher.path={teacher.path} is a server on this machine. Give an address that the job can reach, "
            "or the teacher's hub id or gs:// path"
        )
