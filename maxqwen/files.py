"""Opens the files that users name, local or gs://, and reads text however an editor saved it."""

import codecs
import contextlib
import os
from collections.abc import Iterator

from etils import epath

from maxqwen.errors import UserError

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def user_path(name: str | os.PathLike[str]) -> epath.Path:
    """Expands `~`, which a shell leaves alone in `key=~/file`, and checks that a bucket can be reached at all."""
    path = epath.Path(os.path.expanduser(name))
    if is_remote(path):
        with reading(path):
            path.exists()
    return path


def is_remote(path: epath.Path) -> bool:
    return "://" in os.fspath(path)


@contextlib.contextmanager
def reading(path: epath.Path) -> Iterator[None]:
    """Turns a failure to read `path` into a message that names it."""
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path}: no such file") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}") from None
    except ImportError as error:
        raise UserError(f"{path} needs a package that is not installed (gs:// needs gcsfs): {error}") from None


def read_text(path: epath.Path, *, max_bytes: int = -1) -> str:
    with reading(path), path.open("rb") as file:
        data = file.read(max_bytes + 1 if max_bytes >= 0 else -1)
    if 0 <= max_bytes < len(data):
        raise UserError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    return decode_text(data, str(path))


def decode_text(data: bytes, name: str) -> str:
    """Decodes UTF-8, -16 or -32 to text with "\\n" line ends. Legacy code pages cannot be told apart, so they fail."""
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _unix_lines(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise UserError(
            f"{name}:{line}: not valid {encoding.upper()} text. Save the file as UTF-8, or check that it is not cut off"
        ) from None
    return _unix_lines(text).lstrip("\ufeff")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if len(data) >= 2 and (data[0] == 0) != (data[1] == 0):
        return "utf-16-le" if data[1] == 0 else "utf-16-be"
    return "utf-8"


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
