"""Arithmetic on a stack of tiles inside a TPU kernel: products of a chosen accuracy, and the triangular inverse."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

LANES = 128
SUBLANES = 8
_SUBSTITUTED_BLOCK = 16

type Ref = Any
# A matrix as the sum of its parts, largest first.
type Parts = tuple[Array, ...]


@dataclass(frozen=True)
class Multiplier:
    """Matrix products for inputs of `dtype`. FP32 inputs get full FP32 products, whatever an operand is marked."""

    dtype: DTypeLike

    @property
    def is_fp32(self) -> bool:
        """Whether the inputs are FP32, so that no operand is rounded."""
        return self.dtype == jnp.float32

    def rough(self, x: Array) -> Parts:
        """An operand rounded to the inputs' precision."""
        return (x.astype(self.dtype),)

    def fine(self, x: Array) -> Parts:
        """An operand that keeps 16 bits of mantissa, for one more pass through the matrix unit."""
        if self.is_fp32:
            return (x,)
        # Masked, since a compiler may drop a cast to bf16 and back.
        bits = jax.lax.bitcast_convert_type(x, jnp.uint32) & jnp.uint32(0xFFFF0000)
        high = jax.lax.bitcast_convert_type(bits, jnp.float32)
        return high.astype(self.dtype), (x - high).astype(self.dtype)

    def __call__(self, a: Parts, b: Parts, *, transpose_b: bool = False) -> Array:
        """a @ b for each tile of the stack, in FP32. The product of two low parts is too small to count."""
        b_axis = 2 if transpose_b else 1
        precision = jax.lax.Precision.HIGHEST if self.is_fp32 else jax.lax.Precision.DEFAULT
        # One longer contraction, not a sum of products, whose partial results would spill from the registers.
        left = jnp.concatenate([*a, *a[:1] * len(b[1:])], axis=2)
        right = jnp.concatenate([*b[:1] * len(a), *b[1:]], axis=b_axis)
        return jax.lax.dot_general(left, right, (((2,), (b_axis,)), ((0,), (0,))), precision, jnp.float32)


def positions(rows: int) -> tuple[Array, Array]:
    """The row and the column of each entry of a tile that is one vector wide."""
    shape = (1, rows, LANES)
    return jax.lax.broadcasted_iota(jnp.int32, shape, 1), jax.lax.broadcasted_iota(jnp.int32, shape, 2)


def repeat(tiles: Float[Array, "Hk M N"], heads: int) -> Float[Array, "H M N"]:
    """Each key head's tile, once for each of its value heads."""
    copies = jnp.broadcast_to(tiles[:, None], (len(tiles), heads // len(tiles), *tiles.shape[1:]))
    return copies.reshape(heads, *tiles.shape[1:])


def sum_groups(tiles: Float[Array, "H M N"], key_heads: int) -> Float[Array, "Hk M N"]:
    """The gradient of `repeat`."""
    return tiles.reshape(key_heads, -1, *tiles.shape[1:]).sum(1)


def sum_rows(tiles: Float[Array, "H M N"]) -> Float[Array, "H 1 N"]:
    """Adds up the rows of each tile."""
    return tiles.sum(1, keepdims=True)


def spread_down(rows: Float[Array, "H 1 M"], width: int) -> Float[Array, "H M width"]:
    """Stands each row vector up as a column, and repeats it `width` times."""
    return jnp.broadcast_to(rows, (len(rows), width, rows.shape[2])).mT


def count_groups(key_heads: int, heads: int, most_heads: int) -> int:
    """The fewest equal groups of key heads with at most `most_heads` value heads each, or one key head each."""
    return next((n for n in range(1, key_heads) if key_heads % n == 0 and heads // n <= most_heads), key_heads)


def invert_diagonal(lower: Float[Array, "H C C"]) -> Float[Array, "H size C"]:
    """The small diagonal blocks of (I + lower)^-1, side by side in a strip. Forward substitution, in FP32."""
    size = _SUBSTITUTED_BLOCK
    row, column = positions(size)
    blocks = lower[:, :size]
    for start in range(size, LANES, size):
        blocks = jnp.where(column >= start, lower[:, start : start + size], blocks)
    pending = jnp.broadcast_to(jnp.where(row == column & (size - 1), 1.0, 0.0), blocks.shape)
    solved = []
    for start in range(0, size, SUBLANES):
        factors = blocks[:, start:].reshape(-1, LANES)
        block_start = jax.lax.broadcasted_iota(jnp.int32, factors.shape, 1) & -size
        for pivot in range(start, min(start + SUBLANES, size - 1)):
            factor = jnp.take_along_axis(factors, block_start + pivot, axis=1, mode="promise_in_bounds")
            pending -= factor.reshape(pending.shape) * pending[:, pivot - start, None]
        solved.append(pending[:, :SUBLANES])
        if start + SUBLANES < size:
            pending = pending[:, SUBLANES:]
    return jnp.concatenate(solved, axis=1)


def complete_inverse(
    strip: Float[Array, "H size C"], lower: Float[Array, "H C C"], multiply: Multiplier
) -> Float[Array, "H C C"]:
    """(I + lower)^-1 from its diagonal blocks, joined in pairs until one is left.

    The inverse of [[X^-1, 0], [L, Y^-1]] is [[X, 0], [-Y L X, Y]]. With the strip on the left of each product, the
    matrix unit handles every pair in `size` rows.
    """
    while (size := strip.shape[1]) < LANES:
        block_start = positions(size)[1] & -size
        pairs = range(0, LANES, 2 * size)
        joints = [jnp.where(block_start == at, lower[:, at + size : at + 2 * size], 0) for at in pairs]
        firsts = [jnp.where(block_start == at, strip, 0) for at in pairs]
        corners = multiply(multiply.fine(strip), _alternate(map(multiply.fine, joints), zeros_first=True))
        corners = multiply(multiply.fine(corners), _alternate(map(multiply.fine, firsts), zeros_first=False))
        is_first = block_start & size == 0
        strip = jnp.concatenate([jnp.where(is_first, strip, 0), jnp.where(is_first, -corners, strip)], axis=1)
    return strip


def _alternate(bands: Iterable[Parts], zeros_first: bool) -> Parts:
    """Stacks bands of rows, each beside a band of zeros. Done after the split, which then skips the zeros."""

    def with_zeros(band: Array) -> list[Array]:
        return [jnp.zeros_like(band), band] if zeros_first else [band, jnp.zeros_like(band)]

    return tuple(
        jnp.concatenate([x for band in part for x in with_zeros(band)], 1) for part in zip(*bands, strict=True)
    )
