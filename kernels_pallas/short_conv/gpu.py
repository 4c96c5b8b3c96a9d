"""The short convolution on Hopper. A block walks along its tokens with the last few in registers."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas.arrays import pad_to
from kernels_pallas.hopper import Ref, launch, span

# The sizes of a block: a group to each warp, four channels to each lane.
_TOKENS = 64
_GROUPS = 4
_CHANNELS = 128
_AHEAD = 8  # tokens loaded before the first of them is used
_AHEAD_BACKWARD = 4  # with 8, its registers leave room for only two blocks on a core
_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((_GROUPS, _CHANNELS), (4,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)


@partial(jax.jit, static_argnames="widths")
def convolve(
    x: Float[Array, "B T G W"],
    taps: Float[Array, "taps G W"],
    segment_ids: Int[Array, "B T"],
    widths: tuple[int, ...],
    tail: Float[Array, "B taps_less_one G W"] | None = None,
) -> tuple[Float[Array, "B T G _"], ...]:
    """Computes `short_conv` with the Hopper kernel, after padding each axis to whole blocks."""
    _, length, groups, _ = x.shape

    def widen(array: Array) -> Array:
        if not any(width % _CHANNELS for width in widths):
            return array
        parts = jnp.split(array, list(accumulate(widths[:-1])), axis=-1)
        return jnp.concatenate([pad_to(part, *[1] * (array.ndim - 1), _CHANNELS) for part in parts], axis=-1)

    x = pad_to(widen(x), 1, _TOKENS, _GROUPS, 1)
    taps = pad_to(widen(taps.astype(jnp.float32)), 1, _GROUPS, 1)
    if tail is not None:
        tail = pad_to(widen(tail.astype(x.dtype)), 1, 1, _GROUPS, 1)
    # How many earlier tokens each one sees; none for those past the end.
    reach = jnp.zeros(segment_ids.shape, jnp.int32)
    for back in range(1, len(taps)):
        same = jnp.roll(segment_ids, back, axis=1) == segment_ids
        same = jnp.where(jnp.arange(length) >= back, same, tail is not None and segment_ids[:, :1] == segment_ids)
        reach += same & (reach == back - 1)
    reach = jnp.pad(reach, ((0, 0), (0, x.shape[1] + len(taps) - length)))
    parts = _convolve(tuple(width + -width % _CHANNELS for width in widths), x, taps, reach, tail)
    return tuple(part[:, :length, :groups, :width] for part, width in zip(parts, widths, strict=True))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _convolve(widths: tuple[int, ...], x: Array, taps: Array, reach: Array, tail: Array | None) -> tuple[Array, ...]:
    outputs = tuple(jax.ShapeDtypeStruct((*x.shape[:3], width), x.dtype) for width in widths)
    return tuple(_launch(_forward_kernel, "short_conv", outputs, x)(x, taps, reach, tail))


def _backward(widths: tuple[int, ...], saved: tuple[Array, ...], grads: Sequence[Array]) -> tuple[Array | None, ...]:
    x, taps, _, tail = saved
    partial_sums = jax.ShapeDtypeStruct((len(x), x.shape[1] // _TOKENS, *taps.shape), jnp.float32)
    x_like, tail_like = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), (x, tail))
    kernel = _launch(_backward_kernel, "short_conv_backward", (x_like, partial_sums, tail_like), x)
    x_grad, tap_grads, tail_grad = kernel(*saved, *grads)
    return x_grad, tap_grads.sum((0, 1)), None, tail_grad


_convolve.defvjp(lambda widths, *inputs: (_convolve(widths, *inputs), inputs), _backward)


def _launch(kernel: Callable[..., None], name: str, outputs: Any, x: Array) -> Callable[..., Any]:
    return launch(kernel, name, outputs, blocks=x.size // (_TOKENS * _GROUPS * _CHANNELS), warpgroups=1)


class _Block:
    """This block's row, tokens, groups and channels."""

    def __init__(self, x: Ref, taps: Ref, reach: Ref, tail: Ref | None) -> None:
        index = lax.axis_index("block")
        place = []
        for count in (x.shape[3] // _CHANNELS, x.shape[2] // _GROUPS, x.shape[1] // _TOKENS):
            quotient = lax.div(index, count)
            place.append(lax.rem(index, count))
            index = quotient
        self.row = index
        self.column, group, self.tile = place
        self.groups = span(group, _GROUPS)
        self.channels = span(self.column, _CHANNELS)
        self.start = self.tile * _TOKENS
        self._x = x
        self._reach = reach
        self._tail = tail
        self.taps = [_load(taps.at[tap, self.groups, self.channels]) for tap in range(taps.shape[0])]

    def read(self, array: Ref, token: Array, channels: Any) -> Array:
        """A token outside the row reads as its nearest, and is masked by the caller."""
        inside = jnp.where(token < 0, 0, lax.min(token, array.shape[1] - 1))
        return _load(array.at[self.row, inside, self.groups, channels])

    def input(self, token: Array, *, may_be_tail: bool = False) -> Array:
        value = self.read(self._x, token, self.channels)
        if self._tail is None or not may_be_tail:
            return value
        return jnp.where(token < 0, self.read(self._tail, token + self._tail.shape[1], self.channels), value)

    def prefetch(self, array: Ref, first: Array, channels: Any) -> None:
        """Starts to bring one backward step's tokens into the L2 cache."""
        plgpu.async_prefetch(array.at[self.row, pl.ds(lax.max(first, 0), _AHEAD_BACKWARD), self.groups, channels])

    def reach(self, token: Array) -> Array:
        return self._reach[self.row, token]

    def total(self, seen: list[Array]) -> Array:
        return sum((x * tap for x, tap in zip(seen[:-1], self.taps[:-1], strict=True)), seen[-1] * self.taps[-1])

    def with_own_part(self, parts: Sequence[Ref], body: Callable[[Ref, Any], None]) -> None:
        """Calls `body` with the one of q, k and v that holds these channels, and their place in it."""
        first = 0
        for part in parts:
            count = part.shape[3] // _CHANNELS
            column = self.column - first
            pl.when((column >= 0) & (column < count))(partial(body, part, span(column, _CHANNELS)))
            first += count


def _load(tile: Ref) -> Array:
    return plgpu.load(tile, layout=_LAYOUT, optimized=False)


def _within(reach: Array, window: list[Array]) -> list[Array]:
    """`window`, oldest first and in FP32, with zeros for the tokens beyond `reach`."""
    *earlier, own = (x.astype(jnp.float32) for x in window)
    return [*(jnp.where(reach >= len(earlier) - age, x, 0.0) for age, x in enumerate(earlier)), own]


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * lax.tanh(0.5 * x)


def _forward_kernel(x: Ref, taps: Ref, reach: Ref, tail: Ref | None, *parts: Ref) -> None:
    block = _Block(x, taps, reach, tail)
    size = len(block.taps)

    def walk(part: Ref, channels: Any) -> None:
        def advance(step: Array, window: list[Array]) -> list[Array]:
            tokens = [block.start + step * _AHEAD + n for n in range(_AHEAD)]
            window = [*window, *map(block.input, tokens)]
            reaches = [block.reach(token) for token in tokens]
            for n, token in enumerate(tokens):
                total = block.total(_within(reaches[n], window[n : n + size]))
                part[block.row, token, block.groups, channels] = (total * _sigmoid(total)).astype(part.dtype)
            return window[_AHEAD:]

        before = [block.input(block.start + n, may_be_tail=True) for n in range(1 - size, 0)]
        lax.fori_loop(0, _TOKENS // _AHEAD, advance, before)

    block.with_own_part(parts, walk)


def _backward_kernel(x: Ref, taps: Ref, reach: Ref, tail: Ref | None, *refs: Ref) -> None:
    """Walks backwards. `pending` is what later tokens have passed to each token of the window."""
    *grads, x_grad, tap_grads, tail_grad = refs
    block = _Block(x, taps, reach, tail)
    history = len(block.taps) - 1
    zero = plgpu.layout_cast(jnp.zeros((_GROUPS, _CHANNELS), jnp.float32), _LAYOUT)

    def walk(grad: Ref, channels: Any) -> None:
        def retreat(
            first: Array, count: int, carried: tuple[list[Array], ...], *, own: bool
        ) -> tuple[list[Array], ...]:
            window, pending, sums = carried
            tokens = [first + n for n in range(count)]
            window = [*(block.input(tokens[n] - history, may_be_tail=n < history) for n in range(count)), *window]
            incoming = [(block.read(grad, token, channels), block.reach(token)) for token in tokens]
            if own:

                @pl.when(first > block.start)
                def _() -> None:
                    block.prefetch(x, first - count - history, block.channels)
                    block.prefetch(grad, first - count, channels)

            for n in reversed(range(count)):
                seen = _within(incoming[n][1], window[n : n + history + 1])
                total = block.total(seen)
                gate = _sigmoid(total)
                slope = incoming[n][0].astype(jnp.float32) * gate * (1 + total * (1 - gate))
                passed = _within(incoming[n][1], [slope] * (history + 1))
                *pending, done = (
                    p * tap + earlier for p, tap, earlier in zip(passed, block.taps, [zero, *pending], strict=True)
                )
                if own:
                    x_grad[block.row, tokens[n], block.groups, block.channels] = done.astype(x_grad.dtype)
                    sums = [total + slope * value for total, value in zip(sums, seen, strict=True)]
            return window[:history], pending, sums

        end = block.start + _TOKENS
        carried = [block.input(end + n) for n in range(history)], [zero] * history, [zero] * (history + 1)
        _, pending, sums = lax.fori_loop(
            1,
            _TOKENS // _AHEAD_BACKWARD + 1,
            lambda step, carried: retreat(end - step * _AHEAD_BACKWARD, _AHEAD_BACKWARD, carried, own=True),
            retreat(end, history, carried, own=False),
        )
        for tap, total in enumerate(sums):
            tap_grads[block.row, block.tile, tap, block.groups, block.channels] = total
        if tail is not None:

            @pl.when(block.tile == 0)
            def _() -> None:
                for token, total in enumerate(pending):
                    tail_grad[block.row, token, block.groups, block.channels] = total.astype(tail_grad.dtype)

    block.with_own_part(grads, walk)
