"""Weights as a stream of bytes, whole or as a delta. Either end holds only a few pieces on its host.

A stream is a row of frames, each a 4-byte length and that many bytes: a JSON header, one frame for each piece of each
weight in order of name, and a checksum: the SHA-256 of the version, the layout and each resulting piece's SHA-256.
"""

import hashlib
import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from pydantic import Field

from maxqwen.engine.remote import delta
from maxqwen.engine.remote.pieces import assemble, bits_dtype, read_piece, spans
from maxqwen.engine.remote.wire import Message, Refusal, parse

_HEADER_BYTES = 1024
# Pieces in work at once. Copying, coding and hashing all let go of the GIL.
_THREADS = min(8, os.cpu_count() or 1)


@dataclass
class Snapshot:
    """One version of the weights, by name."""

    weights: Mapping[str, jax.Array]
    version: int
    checksum: str | None = None  # known once the weights have been through a transfer


class _Header(Message):
    layout: str
    version: int = Field(ge=0, lt=2**31)
    base_version: int | None
    base_checksum: str | None


def send(new: Snapshot, base: Snapshot | None = None) -> Iterator[bytes]:
    """Yields the frames of `new`, as a delta if there is a base. It sets `new.checksum` as it ends."""

    def code(name: str, rows: range) -> tuple[bytes, bytes]:
        piece = read_piece(new.weights[name], rows)
        payload = delta.encode(read_piece(base.weights[name], rows), piece) if base else piece.data.cast("B")
        return _frame(payload), hashlib.sha256(piece.data).digest()

    header = _Header(
        layout=_layout(new.weights),
        version=new.version,
        base_version=base.version if base else None,
        base_checksum=base.checksum if base else None,
    )
    yield _frame(header.model_dump_json().encode())
    checksum = _start_checksum(header)
    for frame, digest in _map_in_threads(code, _pieces(new.weights)):
        checksum.update(digest)
        yield frame
    new.checksum = checksum.hexdigest()
    yield _frame(checksum.digest())


def receive(read: Callable[[int], bytes], shapes: Mapping[str, Any], held: Snapshot) -> Snapshot:
    """Builds new weights beside `held`, which it never changes. `read(n)` gives fewer than n bytes only at the end."""
    header = parse(_Header, _read_frame(read, _HEADER_BYTES))
    if header.layout != _layout(shapes):
        raise Refusal(400, "the weights' names, shapes or dtypes are not those of this server's model")
    is_delta = header.base_version is not None
    if is_delta and (header.base_version, header.base_checksum) != (held.version, held.checksum):
        raise Refusal(409, f"the delta's base (version {header.base_version}) is not the weights that this server has")

    def frames() -> Iterator[tuple[str, range, int, bytes]]:
        for name, rows in _pieces(shapes):
            count = len(rows) * math.prod(shapes[name].shape[1:])
            width = shapes[name].dtype.itemsize
            yield name, rows, count, _read_frame(read, delta.longest(count, width) if is_delta else count * width)

    def decode(name: str, rows: range, count: int, frame: bytes) -> tuple[np.ndarray, bytes]:
        old = read_piece(held.weights[name], rows) if is_delta else None
        try:
            piece = np.frombuffer(frame, bits_dtype(shapes[name]), count) if old is None else delta.apply(old, frame)
        except ValueError as error:
            raise Refusal(400, f"the transfer is corrupt in {name}: {error}") from None
        return piece, hashlib.sha256(piece.data).digest()

    def next_pieces(name: str) -> Iterator[np.ndarray]:
        for _ in spans(shapes[name]):
            piece, digest = next(decoded)
            checksum.update(digest)
            yield piece

    checksum = _start_checksum(header)
    with closing(_map_in_threads(decode, frames())) as decoded:
        weights = {name: assemble(shapes[name], next_pieces(name)) for name in sorted(shapes)}
    if _read_frame(read, checksum.digest_size) != checksum.digest() or read(1):
        raise Refusal(400, "the transfer is corrupt: the weights do not match their checksum")
    return Snapshot(weights, header.version, checksum.hexdigest())


def _pieces(weights: Mapping[str, Any]) -> Iterator[tuple[str, range]]:
    return ((name, rows) for name in sorted(weights) for rows in spans(weights[name]))


def _map_in_threads[Result](function: Callable[..., Result], calls: Iterable[tuple[Any, ...]]) -> Generator[Result]:
    """In order, and only a few calls ahead. An executor's own `map` would run them all and keep their results."""
    started: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for arguments in calls:
            started.append(pool.submit(function, *arguments))
            if len(started) == _THREADS:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def _read_frame(read: Callable[[int], bytes], limit: int) -> bytes:
    def exactly(size: int) -> bytes:
        if len(data := read(size)) < size:
            raise Refusal(400, "the transfer was cut off")
        return data

    if (size := int.from_bytes(exactly(4), "little")) > limit:
        raise Refusal(413, f"the transfer is corrupt: a frame has {size:,} bytes, where at most {limit:,} fit")
    return exactly(size)


def _frame(payload: bytes | memoryview) -> bytes:
    return len(payload).to_bytes(4, "little") + payload


def _layout(weights: Mapping[str, Any]) -> str:
    lines = (f"{name} {weight.dtype.name} {weight.shape}" for name, weight in sorted(weights.items()))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _start_checksum(header: _Header) -> "hashlib._Hash":
    return hashlib.sha256(f"{header.version} {header.layout}".encode())
