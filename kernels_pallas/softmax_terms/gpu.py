"""The softmax's terms on Hopper: the pipeline in hopper_matmul.py, with the exponentials taken before each store.

The kernel leaves the target out. Its logit is needed first, as the shift, and must be the same number in the sums.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from kernels_pallas.arrays import pad_to
from kernels_pallas.hopper import Ref, require_bf16
from kernels_pallas.hopper_matmul import HALF, PAIR_AXIS, TILE_ROWS, Product, Rows, run, step_depth
from kernels_pallas.softmax_terms.xla import Terms

_WIDTH = 256
_DEPTH = step_depth(jnp.bfloat16)
_LEFT_OUT = -1e30  # a product whose numerator is 0; with -inf, their own product would be NaN
_MATRIX = plgpu.Layout.WGMMA


def prepare(hidden: Array, head: Array, targets: Array, temperature: float) -> tuple[Array, Callable[[Array], Terms]]:
    """Returns each target's logit, and a function that runs the kernel for a given shift."""
    require_bf16(hidden)
    owned = (targets >= 0) & (targets < len(head))
    rows = head[targets.clip(0, len(head) - 1)].astype(jnp.float32)
    logit = jnp.where(owned, (hidden * rows).sum(-1), 0) / temperature

    def terms(shift: Array) -> Terms:
        others = _other_terms(hidden, head, targets, shift, temperature)
        own = jnp.where(owned, jnp.exp(logit - shift), 0)
        peak = jnp.where(owned, jnp.maximum(others.peak, logit), others.peak)
        return Terms(peak, others.total + own, others.weighted + own * logit, others.numerators)

    return logit, terms


@partial(jax.jit, static_argnames="temperature")
def _other_terms(hidden: Array, head: Array, targets: Array, shift: Array, temperature: float) -> Terms:
    tokens = len(hidden)
    vocabulary = len(head)
    hidden = pad_to(hidden, 2 * TILE_ROWS, _DEPTH)
    targets, shift = (pad_to(x, 2 * TILE_ROWS) for x in (targets, shift))
    head = pad_to(head, _WIDTH if vocabulary < _WIDTH else 8, _DEPTH)
    sums, numerators = run(
        partial(_Softmax, vocabulary, math.log2(math.e) / temperature),
        *(targets.astype(jnp.int32), shift * math.log2(math.e), hidden, head),
        name="softmax_terms",
        out_shape=(len(hidden), len(head)),
        blocks=((TILE_ROWS, _DEPTH), (_WIDTH, _DEPTH)),
        width=_WIDTH,
        paired=True,
        more_outputs=(jax.ShapeDtypeStruct((3, -(-vocabulary // _WIDTH), len(hidden)), jnp.float32),),
    )
    peak, total, weighted = sums[..., :tokens]
    return Terms(
        peak.max(0) / temperature, total.sum(0), weighted.sum(0) / temperature, numerators[:tokens, :vocabulary]
    )


class _Tile(NamedTuple):
    row: Array
    across: Array  # in tiles
    steps: Array


@dataclass(frozen=True)
class _Softmax(Product):
    """Partners take neighbouring tokens and share the head's rows. Tokens go round first, so the head is read once."""

    vocabulary: int
    log2_scale: float
    targets: Ref
    log2_shifts: Ref
    hidden: Ref
    head: Ref
    sums: Ref

    @property
    def _jobs_down(self) -> int:
        return self.hidden.shape[0] // (2 * TILE_ROWS)

    def jobs(self) -> Array:
        return jnp.int32(self._jobs_down * self.sums.shape[1])

    def tile(self, job: Array, partner: Array | int) -> _Tile:
        row = (2 * lax.rem(job, self._jobs_down) + partner) * TILE_ROWS
        return _Tile(row, lax.div(job, self._jobs_down), jnp.int32(self.hidden.shape[1] // _DEPTH))

    def load(self, tile: _Tile, step: Array, a: Ref, b: Ref, loaded: Ref) -> None:
        inner = pl.ds(step * _DEPTH, _DEPTH)
        words = pl.ds(tile.across * _WIDTH, _WIDTH)
        plgpu.copy_gmem_to_smem(self.hidden.at[pl.ds(tile.row, TILE_ROWS), inner], a, loaded)
        plgpu.copy_gmem_to_smem(self.head.at[words, inner], b, loaded, collective_axes=PAIR_AXIS)

    def operands(self, tile: _Tile, step: Array, half: Array, a: Ref, b: Ref, rendezvous: Any) -> tuple[Any, Any]:
        return a.at[pl.ds(half * HALF, HALF)], b.transpose((1, 0))

    def destination(self, tile: _Tile, half: Array) -> Rows:
        return Rows(tile.row + half * HALF, tile.across * _WIDTH, jnp.int32(0), jnp.int32(HALF))

    def finish(self, tile: _Tile, half: Array, chunks: list[Array]) -> list[Array]:
        tokens = pl.ds(tile.row + half * HALF, HALF)

        def per_token(values: Ref) -> Array:
            rows = plgpu.load(values.at[tokens], layout=_MATRIX.reduce(1), optimized=False)
            return plgpu.layout_cast(lax.broadcast_in_dim(rows, (HALF, 8), (0,)), _MATRIX)

        # Eight columns at a time: a thread holds two of them for each of two tokens, so its sums take few registers.
        first = plgpu.broadcasted_iota(jnp.int32, (HALF, 8), 1, layout=_MATRIX) + tile.across * _WIDTH
        target = per_token(self.targets) - first
        room = self.vocabulary - first
        shift = per_token(self.log2_shifts)
        parts = []
        for number, chunk in enumerate(chunks):
            for start in range(0, chunk.shape[1], 8):
                place = number * chunk.shape[1] + start
                left_out = (target == place) | (room <= place) if self.vocabulary % _WIDTH else target == place
                products = jnp.where(left_out, _LEFT_OUT, chunk[:, start : start + 8])
                parts.append((products, lax.exp2(products * self.log2_scale - shift)))
        self.sums[0, tile.across, tokens] = reduce(lax.max, (products for products, _ in parts)).max(1)
        self.sums[1, tile.across, tokens] = reduce(lax.add, (numerators for _, numerators in parts)).sum(1)
        self.sums[2, tile.across, tokens] = reduce(lax.add, (lax.mul(*part) for part in parts)).sum(1)
        rounded = [numerators.astype(jnp.bfloat16) for _, numerators in parts]
        each = len(parts) // len(chunks)
        return [lax.concatenate(rounded[start : start + each], 1) for start in range(0, len(parts), each)]
