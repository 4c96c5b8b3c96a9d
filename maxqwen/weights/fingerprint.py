"""Fingerprints of weight files, which tell one model from another."""

import hashlib
import json
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from maxqwen.weights.tensor_file import LocalFile, RemoteFile, tensor_spans

# Runs and adapters store fingerprints, so `_PIECE_BYTES` and the sample's sizes are part of their format.
_PIECE_BYTES = 8 * 2**20
_SAMPLES = 64
_SAMPLE_BYTES = 16384
_SAMPLE_DIGITS = 16
_READERS = 16


def of_every_byte(files: Iterable[LocalFile | RemoteFile]) -> str:
    """Returns a fingerprint of each tensor's name, shape, dtype and bytes, whichever file holds it.

    Pieces go through CRC-32, which keeps up with a disk on any CPU. It guards against mistakes, not forgeries.
    """
    listing: list[Any] = []
    pieces = {}
    for file in files:
        listing += file.listing()
        for name, (start, end) in tensor_spans(file).items():
            pieces[name] = [(file, at, min(at + _PIECE_BYTES, end)) for at in range(start, end, _PIECE_BYTES)]

    def checksum(piece: tuple[LocalFile | RemoteFile, int, int]) -> int:
        file, start, end = piece
        return zlib.crc32(file.read_ranges([(start, end)]))

    with ThreadPoolExecutor(_READERS) as pool:
        checksums = list(pool.map(checksum, (piece for name in sorted(pieces) for piece in pieces[name])))
    return hashlib.sha256(json.dumps([sorted(listing), checksums]).encode()).hexdigest()[:24]


def of_a_sample(files: Iterable[LocalFile | RemoteFile]) -> str:
    """Returns a fingerprint of a few dozen places in each file. Runs of the first release recorded only this."""
    digest = hashlib.sha256()
    for file in files:
        offsets = np.linspace(0, file.size, _SAMPLES, endpoint=False, dtype=np.int64).tolist()
        digest.update(file.read_ranges([(start, min(start + _SAMPLE_BYTES, file.size)) for start in offsets]))
    return digest.hexdigest()[:_SAMPLE_DIGITS]


def is_sample(fingerprint: str) -> bool:
    """Returns whether a stored fingerprint came from `of_a_sample`."""
    return len(fingerprint) == _SAMPLE_DIGITS
