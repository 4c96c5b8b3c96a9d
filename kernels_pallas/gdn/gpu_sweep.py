"""The sequential part of the delta rule: the state's way through the chunks, and its gradient's way back.

A warpgroup holds 64 value channels of the transposed state in its registers. Transposed, every product of a step takes
its left operand from the registers that the one before it filled, so the chain never passes through shared memory.
One more warpgroup only fetches.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas.gdn import gpu_tiles as t
from kernels_pallas.gdn.gpu_tiles import CHUNK, HEAD, Factor, Ref
from kernels_pallas.hopper import core_count

_CHANNELS = 64
_FACTORS = Factor.K_SCALE + 1  # The sweeps read the table's first rows only.
_ELEMENTWISE = plgpu.Layout._WGMMA_ACC_32BIT  # MATRIX without paired accesses, which a transposed array lacks.


class _Inputs(NamedTuple):
    q: Ref
    k: Ref
    values: Ref  # v on the way forward, the outputs' gradient on the way back.
    mixers: Ref
    table: Ref


class Results(NamedTuple):
    values: Ref  # [tokens, Hv * V]: the outputs on the way forward, v's gradient on the way back.
    states: Ref = None  # [chunks * Hv * V, K]: the carry as each step found it, transposed.
    errors: Ref = None  # [chunks * Hv * V, 64]: E, transposed.


type _Emit = Callable[..., None]


def _forward_step(state: Array, chunk: _Inputs, emit: _Emit) -> Array:
    inverse, reader, table = chunk.mixers.at[:CHUNK], chunk.mixers.at[CHUNK:], chunk.table
    rounded = state.astype(jnp.bfloat16)
    recalled, output = t.start_product(rounded, chunk.k.T), t.start_product(rounded, chunk.q.T)
    emit(states=rounded)
    v, read_k = chunk.values.T[...].astype(jnp.float32), t.per_column(table.at[Factor.READ_K])
    residual = (v - t.finish(recalled, later=1) * read_k).astype(jnp.bfloat16)
    errors = t.start_product(residual, inverse.T)
    output = t.finish(output, later=1) * t.per_column(table.at[Factor.READ_Q])
    state *= table[Factor.KEEP, CHUNK - 1]
    output = t.start_product(residual, reader.T, t.accumulator(output))
    errors = t.finish(errors, later=1)
    high, low = t.split(errors * t.per_column(table.at[Factor.WRITE]))
    state = t.start_product(low, chunk.k, t.start_product(high, chunk.k, t.accumulator(state)))
    emit(values=t.finish(output, later=2).astype(jnp.bfloat16), errors=errors.astype(jnp.bfloat16))
    return t.finish(state)


def _backward_step(d_state: Array, chunk: _Inputs, emit: _Emit) -> Array:
    inverse, reader, table = chunk.mixers.at[:CHUNK], chunk.mixers.at[CHUNK:], chunk.table
    rounded = d_state.astype(jnp.bfloat16)
    d_written = t.start_product(rounded, chunk.k.T)
    d_output = chunk.values.T[...]
    d_v = t.start_product(d_output, reader)
    emit(states=rounded)
    d_read = (d_output.astype(jnp.float32) * t.per_column(table.at[Factor.READ_Q])).astype(jnp.bfloat16)
    d_errors = (t.finish(d_written, later=1) * t.per_column(table.at[Factor.WRITE])).astype(jnp.bfloat16)
    d_v = t.start_product(d_errors, inverse, d_v)
    d_state = t.start_product(d_read, chunk.q, t.accumulator(d_state * table[Factor.KEEP, CHUNK - 1]))
    d_v = t.finish(d_v, later=1)
    d_recalled = (-d_v * t.per_column(table.at[Factor.READ_K])).astype(jnp.bfloat16)
    d_state = t.start_product(d_recalled, chunk.k, d_state)
    emit(values=d_v.astype(jnp.bfloat16))
    return t.finish(d_state)


def sweep(
    q: Float[Array, "tokens Hk*128"],
    k: Float[Array, "tokens Hk*128"],
    values: Float[Array, "tokens Hv*128"],
    mixers: Array,
    tables: Array,
    carry: Float[Array, "B*Hv 128 128"] | None,
    *,
    batch: int,
    reverse: bool,
    for_gradients: bool,
) -> tuple[Results, Float[Array, "B*Hv 128 128"]]:
    """Takes `carry` (None is zero) through every chunk. `for_gradients` also keeps what `input_gradients` reads."""
    sequences, rows = batch * values.shape[1] // HEAD, len(tables) * HEAD
    # Two warpgroups in a block share its loads; with few sequences it pays more to spread them over the cores.
    workers = 1 if 2 * sequences <= core_count() else 2
    results = Results(
        values=jax.ShapeDtypeStruct(values.shape, jnp.bfloat16),
        states=jax.ShapeDtypeStruct((rows, HEAD), jnp.bfloat16) if for_gradients else None,
        errors=jax.ShapeDtypeStruct((rows, CHUNK), jnp.bfloat16) if for_gradients and not reverse else None,
    )
    staging = Results(
        values=t.tiles(workers, CHUNK, _CHANNELS),
        states=results.states and t.tiles(workers, _CHANNELS, HEAD),
        errors=results.errors and t.tiles(workers, _CHANNELS, CHUNK),
    )
    stages = 2 if workers == 2 and for_gradients else 3  # As many as fit.
    ring = _Inputs(
        q=t.tiles(stages, CHUNK, HEAD),
        k=t.tiles(stages, CHUNK, HEAD),
        values=t.tiles(stages, CHUNK, workers * _CHANNELS),
        mixers=t.tiles(stages, 2 * CHUNK, CHUNK),
        table=plgpu.SMEM((stages, _FACTORS, CHUNK), jnp.float32),
    )
    barriers = (
        plgpu.Barrier(num_arrivals=len(ring), num_barriers=stages),
        plgpu.Barrier(num_arrivals=workers, num_barriers=stages),
        plgpu.Barrier(num_arrivals=workers),
    )
    return t.launch(
        partial(_kernel, batch=batch, reverse=reverse),
        "gdn_sweep_backward" if reverse else "gdn_sweep_forward",
        (results, jax.ShapeDtypeStruct((sequences, HEAD, HEAD), jnp.float32)),
        (ring, staging, *barriers),
        blocks=sequences * 2 // workers,
        warpgroups=workers + 1,
        auto_barriers=False,
    )(_Inputs(q, k, values, mixers, tables), carry)


def _kernel(
    inputs: _Inputs,
    first_carry: Ref | None,
    results: Results,
    last_carry: Ref,
    ring: _Inputs,
    staging: Results,
    loaded: Ref,
    released: Ref,
    cleared: Ref,
    *,
    batch: int,
    reverse: bool,
) -> None:
    stages, workers = ring.q.shape[0], staging.values.shape[0]
    steps, heads = inputs.q.shape[0] // (batch * CHUNK), inputs.values.shape[1] // HEAD
    ratio = inputs.values.shape[1] // inputs.q.shape[1]
    block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
    sequence, part = lax.div(block, 2 // workers), lax.rem(block, 2 // workers)
    row, head = lax.div(sequence, heads), lax.rem(sequence, heads)

    def chunk_at(step: Array) -> Array:
        return row * steps + (steps - 1 - step if reverse else step)

    def fetch(step: Array) -> None:
        slot, chunk = lax.rem(step, stages), chunk_at(step)
        tokens, key_head = t.span(chunk, CHUNK), t.span(lax.div(head, ratio), HEAD)
        sources = _Inputs(
            q=inputs.q.at[tokens, key_head],
            k=inputs.k.at[tokens, key_head],
            values=inputs.values.at[tokens, t.span(head * (2 // workers) + part, workers * _CHANNELS)],
            mixers=inputs.mixers.at[t.span(chunk * heads + head, 2 * CHUNK)],
            table=inputs.table.at[chunk * heads + head, :_FACTORS],
        )
        pl.when(step >= stages)(partial(plgpu.barrier_wait, released.at[slot]))
        for source, slots in zip(sources, ring, strict=True):
            plgpu.copy_gmem_to_smem(source, slots.at[slot], loaded.at[slot])

    def emit(step: Array, **values: Array) -> None:
        """Sends off those of `values` that the caller wants."""
        values = {name: value for name, value in values.items() if getattr(results, name) is not None}
        if not values:
            return
        half, chunk = head * 2 + part + warpgroup, chunk_at(step)
        # A step that keeps its states emits twice, and the other call's copies use other buffers.
        plgpu.wait_smem_to_gmem(0 if results.states is None else 1, wait_read_only=True)
        for name, value in values.items():
            buffer = getattr(staging, name).at[warpgroup]
            (buffer.T if name == "values" else buffer)[...] = value
        plgpu.commit_smem()
        for last, name in zip([*[False] * (len(values) - 1), True], values, strict=True):
            by_token = t.span(chunk, CHUNK), t.span(half, _CHANNELS)
            window = by_token if name == "values" else t.span(chunk * heads * 2 + half, _CHANNELS)
            source, target = getattr(staging, name).at[warpgroup], getattr(results, name).at[window]
            plgpu.copy_smem_to_gmem(source, target, commit_group=last)

    def advance(step: Array, carry: Array) -> Array:
        slot = lax.rem(step, stages)
        chunk = _Inputs(*(slots.at[slot] for slots in ring))
        chunk = chunk._replace(values=chunk.values.at[:, t.span(warpgroup, _CHANNELS)])
        plgpu.barrier_wait(loaded.at[slot])

        @pl.when(chunk.table[Factor.PADDED, 0] != 0)
        def _() -> None:
            share = t.span(warpgroup, HEAD // workers)
            t.clear_padding(chunk.table.at[Factor.K_SCALE], chunk.q.at[:, share], chunk.k.at[:, share], chunk.values)
            t.meet(cleared)

        carry = (_backward_step if reverse else _forward_step)(carry, chunk, partial(emit, step))
        plgpu.barrier_arrive(released.at[slot], predicate=step + stages < steps)
        return carry

    @pl.when(warpgroup == workers)
    def _() -> None:
        if workers == 2:
            plgpu.set_max_registers(40, action="decrease")
        pl.loop(0, steps)(fetch)

    @pl.when(warpgroup < workers)
    def _() -> None:
        if workers == 2:
            plgpu.set_max_registers(232, action="increase")
        window = sequence, slice(None), t.span(part + warpgroup, _CHANNELS)
        if first_carry is None:
            carry = jnp.zeros((_CHANNELS, HEAD), jnp.float32)
        else:
            carry = plgpu.load(first_carry.at[window].T, layout=_ELEMENTWISE, optimized=False)
        carry = lax.fori_loop(0, steps, advance, plgpu.layout_cast(carry, t.MATRIX))
        last_carry.at[window].T[...] = plgpu.layout_cast(carry, _ELEMENTWISE)
        plgpu.wait_smem_to_gmem(0)
