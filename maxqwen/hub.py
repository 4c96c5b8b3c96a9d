"""Finds a model or data set, in a folder or on the Hugging Face hub, and fetches its files one at a time."""

import contextlib
import dataclasses
import json
import os
import re
import urllib.parse
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from absl import logging
from etils import epath

from maxqwen import files as user_files
from maxqwen.errors import UserError
from maxqwen.files import bucket

_HUB_PREFIX = "hf://"
_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TIMEOUT_SECONDS = 20
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


@dataclasses.dataclass(frozen=True)
class _Source:
    name: str  # The folder's path, or the hub id.
    commit: str | None  # None for a folder.
    files: tuple[str, ...]
    offline: bool = dataclasses.field(default=False, compare=False)  # The hub gave no answer, so use only the cache.

    _repo_type: ClassVar[str]

    def fetch(self, filename: str) -> epath.Path:
        """The path of one file, which is downloaded first if it is on the hub and not yet in the cache."""
        relative = PurePosixPath(filename)
        if not relative.parts or relative.is_absolute() or ".." in relative.parts or re.search(r"[\\:\0]", filename):
            raise UserError(f"{self.name}: the file name {filename!r} points outside the folder")
        if self.commit is not None:
            return self._download(filename)
        path = epath.Path(self.name) / filename
        with user_files.reading(path):
            if not path.exists():
                raise UserError(f"{self.name} has no {filename}")
        return path

    def read_json(self, filename: str) -> dict[str, Any]:
        path = self.fetch(filename)
        try:
            content = json.loads(user_files.read_text(path))
        except json.JSONDecodeError as error:
            raise UserError(f"{path}:{error.lineno}: not valid JSON, or cut off: {error.msg}") from None
        if not isinstance(content, dict):
            raise UserError(f"{path} must hold a JSON object")
        return content

    def _download(self, filename: str) -> epath.Path:
        import httpx
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return epath.Path(
                huggingface_hub.hf_hub_download(
                    self.name, filename, repo_type=self._repo_type, revision=self.commit, local_files_only=self.offline
                )
            )
        except errors.RemoteEntryNotFoundError:
            raise UserError(f"{self.name} has no {filename} at commit {self.commit}") from None
        except (OSError, httpx.HTTPError, errors.XetDownloadError) as error:
            if self.offline:
                raise UserError(
                    f"{self.name}: {filename} is not in the cache, and the hub is not available. Run again once it is"
                ) from None
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
            raise UserError(f"{self.name}: {filename} was not downloaded: {_explain(cause or error)}") from None


class ModelSource(_Source):
    """A Hugging Face model folder. `files` holds the names at its top level."""

    _repo_type = "model"


class DatasetSource(_Source):
    """A data set on the hub. `files` holds every path in it."""

    _repo_type = "dataset"


def resolve_model(path_or_id: str | os.PathLike[str], revision: str | None = None) -> ModelSource:
    """Lists a folder, or pins a hub id to one commit. Nothing is downloaded yet."""
    name = os.fspath(path_or_id)
    if repo_id := hub_id(name):
        commit, paths, offline = _list_repo(repo_id, "model", revision)
        return ModelSource(repo_id, commit, tuple(path for path in paths if "/" not in path), offline)
    folder = user_files.user_path(name)
    with user_files.reading(folder):
        if not name or not folder.exists():
            raise UserError(f"{name or repr(name)}: no such folder. {hub_hint(name)}")
        if not folder.is_dir():
            raise UserError(f"{name} is a file; name the folder that holds config.json")
        if user_files.is_remote(folder):
            names = sorted(bucket.file_names(folder))
        else:
            names = sorted(entry.name for entry in folder.iterdir() if not entry.is_dir())
    if revision is not None:
        logging.warning("%s is a folder, so the revision %s does not apply to it.", name, revision)
    return ModelSource(str(folder), None, tuple(names))


def resolve_dataset(repo_id: str, revision: str | None = None) -> DatasetSource:
    return DatasetSource(repo_id, *_list_repo(repo_id, "dataset", revision))


def hub_id(name: str) -> str | None:
    """The hub id that `name` stands for, or None for a path. `runs/typo` is a path if there is a folder `runs`."""
    repo_id = name.removeprefix(_HUB_PREFIX)
    if _REPO_ID.fullmatch(repo_id):
        return repo_id if repo_id != name or not os.path.isdir(name.partition("/")[0]) else None
    if repo_id != name:
        raise UserError(f"{name} is not a hub id; write {_HUB_PREFIX}owner/name")
    return None


def hub_hint(name: str) -> str:
    """What to tell a user whose path does not exist, in case it was meant as a hub id."""
    if _REPO_ID.fullmatch(name):
        return f"If you mean the hub, write {_HUB_PREFIX}{name}, because a folder here is called {name.split('/')[0]}"
    return "Check the path, or give a hub id as owner/name"


def _list_repo(repo_id: str, repo_type: str, revision: str | None) -> tuple[str, tuple[str, ...], bool]:
    """Returns the commit, its paths, and whether they come from the cache because the hub is not available."""
    import httpx
    import huggingface_hub
    from huggingface_hub import errors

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
        status = _status(error)
        refused = status is not None and 400 <= status < 500 and status not in (408, 429)
        cached = None if refused else _cached_listing(repo_id, repo_type, revision)
        if cached is None:
            raise UserError(f"{repo_id}: {_explain(error)}") from None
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


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explain(error: BaseException) -> str:
    import httpx
    from huggingface_hub import constants, errors

    status = _status(error)
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated. Accept its terms on its hub page, then {_LOG_IN}"
    if status in (401, 403, 404):
        return (
            f"there is no such folder here, and the hub has no such repository or refuses it (HTTP {status}). "
            f"Check the spelling; if it is private, {_LOG_IN}"
        )
    if status == 429:
        return f"the hub's rate limit was reached (HTTP 429). Wait a few minutes; for a higher limit, {_LOG_IN}"
    if status is not None:
        return f"the hub answered HTTP {status}. Try again later"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not in the cache, and HF_HUB_OFFLINE is set. Unset that, or give a local path"
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError | json.JSONDecodeError):
        return (
            f"it is not in the cache, and {constants.ENDPOINT} cannot be reached ({error}). "
            "Check the network, or give a local path"
        )
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}, in {constants.HF_HUB_CACHE}. HF_HOME moves the cache"
    return f"the transfer was cut off ({str(error).partition(chr(10))[0]}). Run the command again"
