"""A repository's commit and file names: from the hub, or from the cache when the hub is not available."""

import contextlib
import json
import os
import re
import urllib.parse
from pathlib import Path

from absl import logging

from maxqwen.errors import UserError
from maxqwen.storage.hub.failures import explain, status_of

_TIMEOUT_SECONDS = 20


def list_repo(repo_id: str, repo_type: str, revision: str | None) -> tuple[str, tuple[str, ...], bool]:
    """Returns the commit, its paths, and whether they come from the cache because the hub is not available."""
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    revision = revision or "main"
    try:
        api = huggingface_hub.HfApi()
        describe = api.model_info if repo_type == "model" else api.dataset_info
        info = describe(repo_id, revision=revision, timeout=_TIMEOUT_SECONDS)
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
        logging.warning("The hub is not available, so %s comes from the cache, at commit %s.", repo_id, cached[0])
        return *cached, True
    commit, paths = str(info.sha), tuple(sorted(sibling.rfilename for sibling in info.siblings or ()))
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
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps([commit, paths]))
        draft.replace(path)


def _cached_listing(repo_id: str, repo_type: str, revision: str) -> tuple[str, tuple[str, ...]] | None:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    repo = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type=repo_type))
    with contextlib.suppress(OSError, ValueError):
        commit, paths = json.loads(_listing_path(repo_id, repo_type, revision).read_text())
        if (repo / "snapshots" / commit).is_dir():
            return commit, tuple(paths)
    # Another program, such as `hf download`, may have filled the cache.
    ref = repo / "refs" / revision
    commit = ref.read_text().strip() if ref.is_file() else revision
    snapshot = repo / "snapshots" / commit
    if not re.fullmatch(r"[0-9a-f]{40}", commit) or not snapshot.is_dir():
        return None
    return commit, tuple(
        sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())
    )
