"""Finds a model or data set, in a folder or on the Hugging Face hub, and fetches its files one at a time."""

import dataclasses
import logging
import os
import re
from pathlib import PurePosixPath
from typing import Any, ClassVar

from etils import epath

from maxqwen.errors import UserError
from maxqwen.storage import bucket
from maxqwen.storage import files as user_files
from maxqwen.storage.hub.failures import explain
from maxqwen.storage.hub.listing import list_repo
from maxqwen.storage.hub.ranges import HubFile
from maxqwen.storage.json_file import read_json_object

_log = logging.getLogger(__name__)

_HUB_PREFIX = "hf://"
_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclasses.dataclass(frozen=True)
class _Source:
    name: str  # The folder's path, or the hub id.
    commit: str | None  # None for a folder.
    files: tuple[str, ...]
    offline: bool = dataclasses.field(default=False, compare=False)  # The hub gave no answer, so use only the cache.

    _repo_type: ClassVar[str]

    def fetch(self, filename: str) -> epath.Path:
        """Returns the path of one file, which is downloaded first if it is on the hub and not yet in the cache."""
        self._check_inside(filename)
        if self.commit is not None:
            return self._download(filename)
        path = epath.Path(self.name) / filename
        with user_files.reading(path):
            if not path.exists():
                raise UserError(f"{self.name} has no {filename}")
        return path

    def read_json(self, filename: str) -> dict[str, Any]:
        """Fetches a file that holds one JSON object, and returns its content."""
        return read_json_object(self.fetch(filename))

    def _check_inside(self, filename: str) -> None:
        relative = PurePosixPath(filename)
        if not relative.parts or relative.is_absolute() or ".." in relative.parts or re.search(r"[\\:\0]", filename):
            raise UserError(f"{self.name}: the file name {filename!r} points outside the folder")

    def _download(self, filename: str) -> epath.Path:
        import huggingface_hub
        from huggingface_hub import errors
        from huggingface_hub.utils import httpx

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
            raise UserError(f"{self.name}: {filename} was not downloaded: {explain(cause or error)}") from None


class ModelSource(_Source):
    """A Hugging Face model folder. `files` holds the names at its top level."""

    _repo_type = "model"

    def in_parts(self, filename: str) -> HubFile | None:
        """Returns a reader for byte ranges of a file on the hub, or None if `fetch` has nothing to download."""
        self._check_inside(filename)
        if self.commit is None or self.offline:
            return None
        import huggingface_hub

        cached = huggingface_hub.try_to_load_from_cache(self.name, filename, revision=self.commit)
        return None if isinstance(cached, str) else HubFile(self.name, self.commit, filename)


class DatasetSource(_Source):
    """A data set on the hub. `files` holds every path in it."""

    _repo_type = "dataset"


def resolve_model(path_or_id: str | os.PathLike[str], revision: str | None = None) -> ModelSource:
    """Lists a folder, or pins a hub id to one commit. Nothing is downloaded yet."""
    name = os.fspath(path_or_id)
    if repo_id := hub_id(name):
        commit, paths, offline = list_repo(repo_id, "model", revision)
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
        _log.warning("%s is a folder, so the revision %s does not apply to it.", name, revision)
    return ModelSource(str(folder), None, tuple(names))


def resolve_dataset(repo_id: str, revision: str | None = None) -> DatasetSource:
    """Pins a data set on the hub to one commit, and lists its files. Nothing is downloaded yet."""
    return DatasetSource(repo_id, *list_repo(repo_id, "dataset", revision))


def hub_id(name: str) -> str | None:
    """Returns the hub id that `name` stands for, or None for a path. `runs/typo` is a path if `runs` exists."""
    repo_id = name.removeprefix(_HUB_PREFIX)
    if _REPO_ID.fullmatch(repo_id):
        return repo_id if repo_id != name or not os.path.isdir(name.partition("/")[0]) else None
    if repo_id != name:
        raise UserError(f"{name} is not a hub id; write {_HUB_PREFIX}owner/name")
    return None


def hub_hint(name: str) -> str:
    """Returns advice for a user whose path does not exist, in case it was meant as a hub id."""
    if _REPO_ID.fullmatch(name):
        return f"If you mean the hub, write {_HUB_PREFIX}{name}, because a folder here is called {name.split('/')[0]}"
    return "Check the path, or give a hub id as owner/name"
