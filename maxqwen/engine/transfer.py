"""Weights as a stream of bytes, whole or as a delta. Either end holds one piece on its host at a time.

A stream is a row of frames, each a 4-byte length and that many bytes: a JSON header, one frame for each piece of each
weight in order of name, and the SHA-256 of the version, the layout and the weights that result.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from pydantic import Field

from maxqwen.engine import delta
from maxqwen.engine.pieces import assemble, bits_dtype, read_piece, spans
from maxqwen.engine.wire import Message, Refusal, parse

_HEADER_BYTES = 1024


@dataclass
class Snapshot:
    weights: Mapping[str, jax.Array]
    version: int
    checksum: str | None = None  # known once the weights have been through a transfer


class _Header(Message):
    layout: str
    version: int = Field(ge=0, lt=2**31)
    base_version: int | None
    base_checksum: str | None


def send(new: Snapshot, base: Snapshot | None = None) -> Iterator[bytes]:
    """A delta, if there is a base. Sets `new.checksum` as it ends."""
    header = _Header(
        layout=_layout(new.weights),
        version=new.version,
        base_version=base.version if base else None,
        base_checksum=base.checksum if base else None,
    )
    yield _frame(header.model_dump_json().encode())
    checksum = _start_checksum(header)
    for name, weight in sorted(new.weights.items()):
        for rows in spans(weight):
            piece = read_piece(weight, rows)
            checksum.update(piece.data)
            yield _frame(delta.encode(read_piece(base.weights[name], rows), piece) if base else piece.data.cast("B"))
    new.checksum = checksum.hexdigest()
    yield _frame(checksum.digest())


def receive(read: Callable[[int], bytes], shapes: Mapping[str, Any], held: Snapshot) -> Snapshot:
    """Builds new weights beside `held`, which it never changes. `read(n)` gives fewer than n bytes only at the end."""

    def exactly(size: int) -> bytes:
        if len(data := read(size)) < size:
            raise Refusal(400, "the transfer was cut off")
        return data

    def frame(limit: int) -> bytes:
        if (size := int.from_bytes(exactly(4), "little")) > limit:
            raise Refusal(413, f"the transfer is corrupt: a frame has {size:,} bytes, where at most {limit:,} fit")
        return exactly(size)

    def pieces(name: str) -> Iterator[np.ndarray]:
        dtype = bits_dtype(shapes[name])
        for rows in spans(shapes[name]):
            try:
                if is_delta:
                    old = read_piece(held.weights[name], rows)
                    piece = delta.apply(old, frame(delta.longest(old)))
                else:
                    count = len(rows) * math.prod(shapes[name].shape[1:])
                    piece = np.frombuffer(frame(count * dtype.itemsize), dtype, count)
            except ValueError as error:
                raise Refusal(400, f"the transfer is corrupt in {name}: {error}") from None
            checksum.update(piece.data)
            yield piece

    header = parse(_Header, frame(_HEADER_BYTES))
    if header.layout != _layout(shapes):
        raise Refusal(400, "the weights' names, shapes or dtypes are not those of this server's model")
    is_delta = header.base_version is not None
    if is_delta and (header.base_version, header.base_checksum) != (held.version, held.checksum):
        raise Refusal(409, f"the delta's base (version {header.base_version}) is not the weights that this server has")
    checksum = _start_checksum(header)
    weights = {name: assemble(shapes[name], pieces(name)) for name in sorted(shapes)}
    if frame(checksum.digest_size) != checksum.digest() or read(1):
        raise Refusal(400, "the transfer is corrupt: the weights do not match their checksum")
    return Snapshot(weights, header.version, checksum.hexdigest())


def _frame(payload: bytes | memoryview) -> bytes:
    return len(payload).to_bytes(4, "little") + payload


def _layout(weights: Mapping[str, Any]) -> str:
    lines = (f"{name} {weight.dtype.name} {weight.shape}" for name, weight in sorted(weights.items()))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _start_checksum(header: _Header) -> "hashlib._Hash":
    return hashlib.sha256(f"{header.version} {header.layout}".encode())
