"""Finds a repository's commit and file names, on the hub or, when that is not available, in the cache.

`HfFileSystem` lists files too, but it gives no commit and has nothing to answer with offline.
"""

import contextlib
import json
import logging
import urllib.parse
from pathlib import Path
from typing import Any

from maxqwen.errors import UserError
from maxqwen.storage import files
from maxqwen.storage.hub.failures import explain, status_of

_log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 20


def list_repo(repo_id: str, repo_type: str, revision: str | None) -> tuple[str, tuple[str, ...], bool]:
    """Returns the commit, its paths, and whether they come from the cache because the hub is not available."""
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    revision = revision or "main"
    try:
        info: Any = huggingface_hub.HfApi().repo_info(
            repo_id, repo_type=repo_type, revision=revision, timeout=_TIMEOUT_SECONDS
        )
    except errors.HFValidationError:
        raise UserError(f"{repo_id} is neither a path that exists nor a valid hub id") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{repo_id} has no revision {revision!r}; give a branch, a tag or a commit") from None
    except (OSError, httpx.HTTPError, json.JSONDecodeError) as error:
        status = status_of(error)
        refused = status is not None and 400 <= status < 500 and status not in (408, 429)
        cached = None if refused else _cached_listing(repo_id, repo_type, revision)
        if cached is None:
            raise UserError(f"{repo_id}: {explain(error)}") from None
        _log.warning("The hub is not available, so %s comes from the cache, at commit %s.", repo_id, cached[0])
        return *cached, True
    commit = str(info.sha)
    paths = tuple(sorted(sibling.rfilename for sibling in info.siblings or ()))
    for name in {revision, commit}:
        _save_listing(_listing_path(repo_id, repo_type, name), commit, paths)
    return commit, paths, False


def _listing_path(repo_id: str, repo_type: str, revision: str) -> Path:
    from huggingface_hub import constants

    name = urllib.parse.quote(revision, safe="")
    return Path(constants.HF_ASSETS_CACHE, "maxqwen", f"{repo_type}s--{repo_id.replace('/', '--')}", f"{name}.json")


def _save_listing(path: Path, commit: str, paths: tuple[str, ...]) -> None:
    """Keeps the listing, because offline the cache alone cannot tell a file not yet fetched from one that is absent."""
    with contextlib.suppress(OSError):  # A read-only cache still serves its files.
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(files.user_path(path), [json.dumps([commit, paths]).encode()])


def _cached_listing(repo_id: str, repo_type: str, revision: str) -> tuple[str, tuple[str, ...]] | None:
    import huggingface_hub

    def snapshot(name: str) -> Path:
        # The empty list of patterns accepts a snapshot that has only some of its files.
        return Path(
            huggingface_hub.snapshot_download(
                repo_id, repo_type=repo_type, revision=name, local_files_only=True, allow_patterns=[]
            )
        )

    with contextlib.suppress(OSError, ValueError):
        commit, paths = json.loads(_listing_path(repo_id, repo_type, revision).read_text())
        return snapshot(commit).name, tuple(paths)
    with contextlib.suppress(OSError):  # Another program, such as `hf download`, may have filled the cache.
        folder = snapshot(revision)
        paths = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        return folder.name, tuple(paths)
    return None
