"""The all-to-all that takes rows to the devices of their experts, and the one that brings them back."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.target import current_target

Move = Callable[[Array], Array]
Axis = tuple[str, ...]  # mesh axes, taken as one


def plan_exchange(
    sizes: Int[Array, " E"], rows: int, capacity: int, axis: Axis
) -> tuple[Move, Move, Int[Array, " local"]]:
    """Returns the move to the experts' devices, the move back, and how many rows each expert here receives.

    There are `rows` rows sorted by expert, `sizes` of each. They arrive sorted by expert too, in a buffer of
    `capacity`, which must hold the worst case.
    """
    devices = jax.lax.axis_size(axis)
    here = jax.lax.axis_index(axis)
    counts = jax.lax.all_gather(sizes, axis).reshape(devices, devices, -1)  # [source, destination, expert]
    # Where each such run of rows starts, at its source and at its destination.
    at_source = _starts(counts)
    at_destination = _starts(counts.transpose(1, 2, 0)).transpose(2, 0, 1)
    sent = counts[here]
    received = counts[:, here]
    outward = partial(_move, axis, capacity, (at_source[here], sent, at_destination[here], received))
    back = partial(_move, axis, rows, (at_destination[:, here], received, at_source[:, here], sent))
    return outward, back, received.sum(0)


def _starts(counts: Array) -> Array:
    flat = counts.reshape(len(counts), -1)
    return (flat.cumsum(1) - flat).reshape(counts.shape)


def _move(axis: Axis, capacity: int, runs: tuple[Array, ...], rows: Float[Array, "M H"]) -> Float[Array, "capacity H"]:
    collective = _ragged_all_to_all_on_cpu if current_target().platform == "cpu" else jax.lax.ragged_all_to_all
    output = jnp.zeros((capacity, rows.shape[1]), rows.dtype)
    return collective(rows, output, *(array.reshape(-1) for array in runs), axis_name=axis)


def _ragged_all_to_all_on_cpu(
    rows: Array, output: Array, starts: Array, sizes: Array, targets: Array, arriving: Array, *, axis_name: Axis
) -> Array:
    """XLA has no CPU version of this collective. Same arguments and result, by way of dense ones."""
    del sizes
    devices = jax.lax.axis_size(axis_name)
    starts, targets = (jax.lax.all_to_all(x, axis_name, 0, 0, tiled=True) for x in (starts, targets))
    offsets = jnp.arange(len(output))[:, None] - targets
    inside = (offsets >= 0) & (offsets < arriving)
    run = inside.argmax(1)
    row = starts[run] + jnp.arange(len(output)) - targets[run]
    everyones = jax.lax.all_gather(rows, axis_name)
    return jnp.where(inside.any(1, keepdims=True), everyones[run // (len(starts) // devices), row], output)
