"""Does for gs:// paths what etils cannot: byte ranges, appends, all-or-nothing uploads and short errors."""

import contextlib
import functools
import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from maxqwen.errors import UserError

_CLIENT_PACKAGES = ("gcsfs", "google", "aiohttp", "requests")
_REFUSED = (
    "access was refused. Run `gcloud auth application-default login`, or give this account a role on the bucket: "
    "Storage Object Viewer to read, Storage Object User and Storage Legacy Bucket Reader for a run's folder"
)


class BucketError(OSError):
    """The store refused a request or did not answer it, which says nothing about the file."""


@functools.cache
def client() -> Any:
    """Returns the gcsfs client, which is the same one that etils and Orbax use."""
    # Otherwise gcsfs asks a second service for the bucket's type, and changes protocol on the answer.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    try:
        store = epath.backend.fsspec_backend.fs("gs://")
    except ImportError:
        raise UserError("gs:// paths need gcsfs: pip install 'maxqwen[gcs]'") from None
    # Tensorstore and other hosts write behind this client's back, and its listings never expire.
    store.dircache.use_listings_cache = False
    store.invalidate_cache()
    if "GCSFS_DEBUG" not in os.environ:
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback for each error that it raises.
    return store


@contextlib.contextmanager
def errors() -> Iterator[None]:
    """Turns the many exceptions of Google's clients into a `BucketError` of one line."""
    try:
        yield
    except Exception as error:
        text = " ".join(str(error).split()) or type(error).__name__
        from_client = type(error).__module__.partition(".")[0] in _CLIENT_PACKAGES or isinstance(error, TimeoutError)
        from_store = from_client or text.startswith(("Forbidden: ", "Bad Request: ", "Bucket is requester pays"))
        if not from_store:
            raise
        refused = getattr(error, "code", None) in (401, 403) or type(error).__module__.startswith("google.auth")
        raise BucketError(_REFUSED if refused or text.startswith("Forbidden") else text[:300]) from None


def split(path: epath.PathLike) -> tuple[str, str]:
    """Returns the bucket's name and the object's name."""
    name, _, key = os.fspath(path).removeprefix("gs://").partition("/")
    return name, key


def check_exists(path: epath.Path) -> None:
    """Refuses a path whose bucket does not exist. The object itself need not exist."""
    name = split(path)[0]
    try:
        client().call("GET", "b/{}/o", name, maxResults=1)
    except FileNotFoundError:
        raise UserError(f"{path}: there is no bucket called {name}") from None


def file_names(folder: epath.Path) -> list[str]:
    """Returns the names of the files that lie directly in a folder."""
    return [entry["name"].rpartition("/")[2] for entry in client().ls(str(folder), True) if entry["type"] == "file"]


def matching_files(folder: epath.Path, pattern: str) -> list[str]:
    """Returns the paths inside `folder` that match the pattern, in which `**` crosses folders."""
    root = os.fspath(folder).removeprefix("gs://").rstrip("/") + "/"
    found = client().glob(root + pattern, detail=True)
    return [name.removeprefix(root) for name, entry in found.items() if entry["type"] == "file"]


def read_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """Reads each (start, end) range of an object, with requests that run in parallel."""
    starts, ends = zip(*ranges, strict=True)
    return client().cat_ranges([path] * len(ranges), starts, ends, batch_size=32, on_error="raise")


def upload(file: str | os.PathLike[str], path: epath.Path) -> None:
    """Uploads a file whole or not at all. An object opened for writing would keep a part after an exception."""
    client().put_file(os.fspath(file), str(path))


def append(path: epath.Path, data: bytes) -> None:
    """Appends to an object atomically, uploading only `data`."""
    store = client()
    name, key = split(path)
    try:
        before = store.call("GET", "b/{}/o/{}", name, key, json_out=True)
    except FileNotFoundError:
        store.pipe_file(str(path), data)
        return
    part = path.parent / f".part-{uuid.uuid4().hex}"
    store.pipe_file(str(part), data)
    request = {
        "sourceObjects": [{"name": key}, {"name": split(part)[1]}],
        "destination": {"contentType": "application/octet-stream"},
    }
    try:
        store.call("POST", "b/{}/o/{}/compose", name, key, json=request, ifGenerationMatch=before["generation"])
    except FileExistsError:
        # gcsfs repeats a request whose answer was lost, and the condition keeps that from appending twice.
        if store.size(str(path)) != int(before["size"]) + len(data):
            raise BucketError(f"something else is writing to {path}") from None
    with contextlib.suppress(FileNotFoundError):
        store.rm_file(str(part))
