"""Opens the files that users name, local or gs://, and replaces files atomically."""

import contextlib
import errno
import fcntl
import io
import os
import posixpath
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from etils import epath

from maxqwen.errors import UserError
from maxqwen.storage import bucket


def user_path(name: str | os.PathLike[str]) -> epath.Path:
    """Expands `~`, which a shell leaves alone in `key=~/file`, and checks that a bucket can be reached at all."""
    if not is_remote(name):
        return epath.Path(os.path.expanduser(name))
    path = bucket_path(name)
    with reading(path):
        bucket.client()  # Sets up the client that the path is about to use.
        if not path.exists():
            bucket.check_exists(path)
    return path


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Says whether the path is a URL, such as gs://bucket/file."""
    return "://" in os.fspath(path)


def bucket_path(name: str | os.PathLike[str]) -> epath.Path:
    """Returns a gs:// path with its spelling checked and `..` resolved, without contacting the bucket."""
    match = re.fullmatch(r"gs://([a-z0-9][a-z0-9._-]*)(/.*)?", os.fspath(name))
    if not match:
        raise UserError(f"{name} is neither a local path nor gs://BUCKET/PATH, with the bucket's name in lower case")
    if re.search(r"[*?\[]", match[0]):
        raise UserError(f"{name}: a path in a bucket cannot hold *, ? or [, which its clients take for wildcards")
    return epath.Path(f"gs://{match[1]}{posixpath.normpath(match[2] or '/')}")


@contextlib.contextmanager
def reading(path: epath.Path) -> Iterator[None]:
    """Turns a failure to read `path` into a message that names it."""
    try:
        with bucket.errors():
            yield
    except FileNotFoundError:
        raise UserError(f"{path}: no such file") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}") from None


def read_text(path: epath.Path, *, max_bytes: int = -1) -> str:
    """Reads a config or a template, whose line ends mean the same however they are written, with "\\n" for each."""
    with reading(path), path.open("rb") as file:
        data = file.read(max_bytes + 1 if max_bytes >= 0 else -1)
    if 0 <= max_bytes < len(data):
        raise UserError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    return io.StringIO(decode_text(data, str(path)), newline=None).read()


def decode_text(data: bytes, name: str, first_line: int = 1) -> str:
    """Decodes UTF-8, with or without a byte-order mark. Line ends stay as they are."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + error.object.count(b"\n", 0, error.start)
        raise UserError(
            f"{name}:{line}: not valid UTF-8 text. Save the file as UTF-8, or check that it is not cut off"
        ) from None


@contextlib.contextmanager
def writing(path: epath.PathLike) -> Iterator[None]:
    """Names `path` in the error of a full disk, which would name a draft or nothing."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def replace(path: epath.Path, parts: Iterable[bytes]) -> None:
    """Replaces the file atomically, so that a kill or a full disk leaves either the old or the new one."""
    if is_remote(path):
        with writing(path), tempfile.NamedTemporaryFile() as copy:
            copy.writelines(parts)
            copy.flush()
            bucket.upload(copy.name, path)
        return
    # Each writer has its own. It is not named after the file, since TensorBoard reads any name with "tfevents" in it.
    draft = path.parent / f".draft-{uuid.uuid4().hex}"
    try:
        with writing(path), contextlib.ExitStack() as stack:
            with draft.open("wb") as file:
                stack.enter_context(held(draft))
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)  # On a full disk it would hold the last of the room.


def remove_abandoned_drafts(folder: Path) -> None:
    """Removes what killed writers left in a local folder."""
    for draft in folder.glob(".draft-" + "[0-9a-f]" * 32):
        if not is_held(draft):
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def held(draft: epath.PathLike) -> Iterator[None]:
    """Marks a local file or folder as having a live writer. A kill lifts the mark."""
    descriptor = os.open(draft, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Not every file system has locks.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


def is_held(draft: epath.PathLike) -> bool:
    """Says whether any process is inside `held` for it."""
    try:
        with contextlib.ExitStack() as stack:
            descriptor = os.open(draft, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
