"""Codes the values that differ between two arrays of bit patterns: how far apart they lie, and how far each moved.

Both are small numbers when training is slow. Their bytes are grouped by significance, so that the high ones are runs
of zeros, and Huffman coding brings the low ones close to their entropy.
"""

import zlib
from collections.abc import Iterator

import numpy as np

_GAP = np.dtype("<u4")


def encode(old: np.ndarray, new: np.ndarray) -> bytes:
    """Codes the change from `old` to `new`.

    The arrays are flat and unsigned, so that NaNs and the sign of zero count like any other bits.
    """
    changed = np.flatnonzero(old != new)
    if not changed.size:
        return b""
    gaps = (np.diff(changed, prepend=-1) - 1).astype(_GAP)
    moves = new[changed] - old[changed]
    # The sign goes to the lowest bit, so that a small move down is a small number too.
    moves = (moves << 1) ^ -(moves >> (8 * moves.itemsize - 1))
    packer = zlib.compressobj(1, strategy=zlib.Z_RLE)
    # A block, and so a Huffman table, for each plane.
    blocks = [packer.compress(plane) + packer.flush(zlib.Z_BLOCK) for plane in (*_to_planes(gaps), *_to_planes(moves))]
    return b"".join(blocks) + packer.flush()


def apply(old: np.ndarray, coded: bytes) -> np.ndarray:
    """Undoes `encode`. It raises ValueError for bytes that `encode` cannot have written for an array of this size."""
    if not coded:
        return old
    unpacker = zlib.decompressobj()
    width = _GAP.itemsize + old.itemsize
    try:
        planes = unpacker.decompress(coded, old.size * width + 1)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    count, spare = divmod(len(planes), width)
    if spare or not count or not unpacker.eof or unpacker.unused_data:
        raise ValueError("a delta has the wrong length")
    rows = np.frombuffer(planes, np.uint8).reshape(width, count)
    gaps = _from_planes(rows[: _GAP.itemsize], _GAP)
    moves = _from_planes(rows[_GAP.itemsize :], old.dtype)
    changed = np.cumsum(gaps, dtype=np.int64) + np.arange(count)
    if changed[-1] >= old.size:
        raise ValueError("a delta points outside its weight")
    new = old.copy()
    new[changed] += (moves >> 1) ^ -(moves & 1)
    return new


def longest(count: int, width: int) -> int:
    """An upper bound on the bytes that `encode` writes for any change to `count` values of `width` bytes."""
    return 2 * count * (_GAP.itemsize + width) + 128


def _to_planes(values: np.ndarray) -> Iterator[bytes]:
    return (plane.tobytes() for plane in values.view(np.uint8).reshape(len(values), -1).T)


def _from_planes(planes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.ascontiguousarray(planes.T).view(dtype)[:, 0]
