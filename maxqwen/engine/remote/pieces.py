"""Moves a weight's bits between its devices and the host a few rows at a time.

Every program here runs on one device. With no collectives, any thread may call them while another trains or samples.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Both ends must cut alike, so this is part of the transfer's format.
PIECE_VALUES = 2**21


def bits_dtype(weight: Any) -> np.dtype:
    """The little-endian unsigned integer that is as wide as the weight's dtype."""
    return np.dtype(f"<u{weight.dtype.itemsize}")


def spans(weight: Any) -> Iterator[range]:
    """Yields the rows of each piece of the weight. A piece has at least one row."""
    rows = max(1, PIECE_VALUES // math.prod(weight.shape[1:]))
    return (range(weight.shape[0])[start : start + rows] for start in range(0, weight.shape[0], rows))


def read_piece(weight: jax.Array, rows: range) -> np.ndarray:
    """Copies these rows of the weight to the host, as a flat array of their bits."""
    piece = np.empty((len(rows), *weight.shape[1:]), bits_dtype(weight))
    for shard in weight.addressable_shards:
        held = range(weight.shape[0])[shard.index[0]]
        if shard.replica_id == 0 and (shared := _overlap(rows, held)):
            part = _take_bits(shard.data, shared.start - held.start, len(shared))
            piece[shared.start - rows.start : shared.stop - rows.start, *shard.index[1:]] = part
    return piece.reshape(-1)


def assemble(shape: jax.ShapeDtypeStruct, pieces: Iterable[np.ndarray]) -> jax.Array:
    """The weight that has these pieces, on the devices that `shape` names."""
    regions = shape.sharding.addressable_devices_indices_map(shape.shape)
    parts: dict[Any, list[jax.Array]] = {device: [] for device in regions}
    for rows, flat in zip(spans(shape), pieces, strict=True):
        piece = flat.reshape(len(rows), *shape.shape[1:])
        for device, region in regions.items():
            if shared := _overlap(rows, range(shape.shape[0])[region[0]]):
                part = piece[shared.start - rows.start : shared.stop - rows.start, *region[1:]]
                parts[device].append(jax.device_put(part, device).block_until_ready())
    shards = [_join_bits(parts.pop(device), shape.dtype).block_until_ready() for device in regions]
    return jax.make_array_from_single_device_arrays(shape.shape, shape.sharding, shards)


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


@partial(jax.jit, static_argnums=2)
def _take_bits(shard: jax.Array, start: int, count: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(jax.lax.bitcast_convert_type(shard, bits_dtype(shard)), start, count)


@partial(jax.jit, static_argnums=1)
def _join_bits(parts: list[jax.Array], dtype: np.dtype) -> jax.Array:
    return jax.lax.bitcast_convert_type(jnp.concatenate(parts), dtype)
