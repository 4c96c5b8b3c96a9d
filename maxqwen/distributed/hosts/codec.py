"""What hosts send one another. Unlike a pickle, it can build nothing but arrays and our own dataclasses."""

import dataclasses
import sys
from typing import Any

import msgpack
import numpy as np

_ARRAY = 1
_DATACLASS = 2
_LARGE_INTEGER = 3


def encode(value: Any) -> bytes:
    """Serialises plain data, NumPy arrays and dataclasses."""
    return msgpack.packb(value, default=_to_plain, unicode_errors="surrogatepass")


def decode(data: bytes) -> Any:
    """Undoes `encode`. Tuples come back as lists, and a dataclass from outside maxqwen raises ValueError."""
    return msgpack.unpackb(data, ext_hook=_from_plain, strict_map_key=False, unicode_errors="surrogatepass")


def _to_plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, int):
        return msgpack.ExtType(_LARGE_INTEGER, hex(value).encode())
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(_ARRAY, encode([value.dtype.str, value.shape, value.tobytes()]))
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return msgpack.ExtType(_DATACLASS, encode([type(value).__module__, type(value).__name__, fields]))


def _from_plain(code: int, data: bytes) -> Any:
    if code == _LARGE_INTEGER:
        return int(data, 16)
    if code == _ARRAY:
        dtype, shape, content = decode(data)
        return np.frombuffer(content, dtype).reshape(shape)
    module, name, fields = decode(data)
    kind: Any = getattr(sys.modules.get(module), name, None)
    if not (dataclasses.is_dataclass(kind) and kind.__module__.startswith("maxqwen.")):
        raise ValueError(f"another host sent a {module}.{name}, which hosts do not exchange")
    return kind(**fields)  # type: ignore[operator]
