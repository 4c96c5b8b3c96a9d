"""The native engine's device side: prefill, fork and decode, each one program of one shape."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Lowered
from jaxtyping import Array, Float, Int

from kernels_pallas.arrays import round_up
from kernels_pallas.gdn.deferred import WRITE_EVERY
from maxqwen.data.batch import Layout
from maxqwen.distributed.mesh import batch_shards, lower, put, row_sharding, shaped_rows
from maxqwen.engine import Capacity
from maxqwen.engine.sampling import sample
from maxqwen.engine.scheduler import SlotTable
from maxqwen.layers.cache import NativeCache, as_written, cache_specs, deferring, empty_cache, fork, slot_length
from maxqwen.layers.moe import Routing
from maxqwen.model import Model

# Tokens decoded between visits to the host, which is when stop strings are found and free slots refilled.
BURST = 4 * WRITE_EVERY
FORK_WIDTH = 32
# A model's leaves. Given the model itself, each call would keep the device waiting while Python walks its modules.
Arrays = list[Array]


class Burst(NamedTuple):
    """What one call of the decode program sampled. Only the first `counts` entries of a slot are valid."""

    tokens: Int[Any, "slots BURST"]
    logprobs: Float[Any, "slots BURST"]
    counts: Int[Any, " slots"]
    experts: Int[Any, "slots BURST layers k"] | None  # of each step's input


def prefill_rows(slots: int, shards: int) -> int:
    """How many prompts are prefilled at once: an eighth of the slots, from 1 to 16, rounded up to the shards."""
    return round_up(min(max(slots // 8, 1), 16), shards)


class Runner:
    """Holds the slots' cache on the devices, and runs the programs that fill and extend it."""

    def __init__(self, shapes: Model, mesh: Mesh, capacity: Capacity, stop_ids: tuple[int, ...]) -> None:
        self.mesh = mesh
        self.prefill_rows = prefill_rows(capacity.slots, batch_shards(mesh))
        self._chunk = min(capacity.prefill_chunk, capacity.max_prompt_tokens)
        architecture = shapes.architecture
        dtype = shapes.execution.dtype
        layouts = jax.tree.map(partial(NamedSharding, mesh), cache_specs(architecture))

        def allocator(rows: int, length: int) -> Any:
            return jax.jit(partial(empty_cache, architecture, rows, length, dtype), out_shardings=layouts)

        length = slot_length(capacity.max_prompt_tokens + capacity.max_new_tokens)
        self.new_slots = allocator(capacity.slots, length)
        self.new_staging = allocator(self.prefill_rows, capacity.max_prompt_tokens)

        def on_arrays(program: Callable[..., Any]) -> Any:
            def call(arrays: Arrays, *arguments: Any) -> Any:
                return program(jax.tree.unflatten(structure, arrays), *arguments)

            return jax.jit(call, donate_argnums=1, out_shardings=(layouts, NamedSharding(mesh, P())))

        self._shapes, structure = jax.tree.flatten(shapes)
        self.prefill_program = on_arrays(_prefill)
        self.fork_program = jax.jit(fork, donate_argnums=2, out_shardings=layouts)
        self.decode_program = on_arrays(partial(_decode, stop_ids))
        self._slots = capacity.slots
        self._kernels = shapes.execution.kernels

    @cached_property
    def cache(self) -> NativeCache:
        """The slots' cache, which is allocated on first use."""
        with jax.set_mesh(self.mesh):
            return self.new_slots()

    def lower(self, table: SlotTable) -> Iterator[tuple[str, Lowered]]:
        """The programs, from shapes alone."""
        ids = np.zeros((self.prefill_rows, self._chunk), np.int32)
        pairs = np.zeros(FORK_WIDTH, np.int32)
        chunk, table = shaped_rows(((ids, Layout(ids, ids)), table), self.mesh)
        slots, staging = (lower(program, self.mesh).out_info for program in (self.new_slots, self.new_staging))
        yield "decode", lower(self.decode_program, self.mesh, self._shapes, slots, table)
        yield "prefill", lower(self.prefill_program, self.mesh, self._shapes, staging, *chunk)
        yield "fork", lower(self.fork_program, self.mesh, staging, pairs, slots, pairs)

    def prefill(self, weights: Arrays, prompts: list[np.ndarray], slots: list[list[int]]) -> np.ndarray | None:
        """Reads each prompt once, in chunks, and forks its cache into its slots. Returns an MoE's experts."""
        lengths = np.zeros(self.prefill_rows, np.int32)
        lengths[: len(prompts)] = [len(prompt) for prompt in prompts]
        # At least one chunk, so that the first call compiles the program whatever its prompts.
        tokens = np.zeros((self.prefill_rows, round_up(max(int(lengths.max()), 1), self._chunk)), np.int32)
        for row, prompt in enumerate(prompts):
            tokens[row, : len(prompt)] = prompt
        positions = np.broadcast_to(np.arange(tokens.shape[1], dtype=np.int32), tokens.shape)
        segment_ids = (positions < lengths[:, None]).astype(np.int32)
        pairs = [(row, slot) for row, group in enumerate(slots) for slot in group]
        pairs += [(0, self._slots + spare) for spare in range(-len(pairs) % FORK_WIDTH)]
        with jax.set_mesh(self.mesh):
            staging = self.new_staging()
            routed = []
            for start in range(0, tokens.shape[1], self._chunk):
                span = np.s_[:, start : start + self._chunk]
                chunk = self._put((tokens[span], Layout(segment_ids[span], positions[span])))
                staging, experts = self.prefill_program(weights, staging, *chunk)
                routed.append(experts)
            for part in np.array(pairs, np.int32).reshape(-1, FORK_WIDTH, 2):
                self.cache = self.fork_program(staging, part[:, 0], self.cache, part[:, 1])
        return None if routed[0] is None else np.concatenate(jax.device_get(routed), axis=1)

    def decode(self, weights: Arrays, table: SlotTable, most_tokens: int) -> Burst:
        """Samples up to `most_tokens` for each occupied slot, in one call of the decode program."""
        with jax.set_mesh(self.mesh):
            if any(layer.can_defer(self._kernels) for layer in self.cache):
                # A sequence that goes on must pause just after a write of its state.
                most_tokens = round_up(most_tokens, WRITE_EVERY)
            table = table._replace(budgets=np.minimum(table.budgets, most_tokens))
            self.cache, burst = self.decode_program(weights, self.cache, self._put(table))
        return jax.device_get(burst)

    def _put(self, rows: Any) -> Any:
        return put(rows, row_sharding(self.mesh))


def _prefill(
    model: Model, cache: NativeCache, tokens: Int[Array, "B T"], layout: Layout
) -> tuple[NativeCache, Array | None]:
    _, advanced, routing = model(tokens, layout, cache)
    return advanced, None if routing is None else _by_token(routing)


def _by_token(routing: Routing) -> Int[Array, "B T layers k"]:
    return jnp.moveaxis(routing.experts, 0, 2).astype(jnp.int16)


def _decode(stop_ids: tuple[int, ...], model: Model, cache: NativeCache, table: SlotTable) -> tuple[NativeCache, Burst]:
    seeds = jax.random.wrap_key_data(jnp.asarray(table.seeds))

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        step, active, last, cache, burst = state
        positions = table.positions + step
        hidden, cache, routing = model(
            last[:, None], Layout(active[:, None].astype(jnp.int32), positions[:, None]), cache
        )
        keys = jax.vmap(jax.random.fold_in)(seeds, positions)
        tokens, logprobs = sample(model.project(hidden)[:, 0], keys, table.temperature, table.top_k, table.top_p)
        burst = Burst(
            burst.tokens.at[:, step].set(tokens),
            burst.logprobs.at[:, step].set(logprobs),
            burst.counts + active,
            None if routing is None else burst.experts.at[:, step].set(_by_token(routing)[:, 0]),
        )
        active &= (burst.counts < table.budgets) & ~jnp.isin(tokens, jnp.array(stop_ids, jnp.int32))
        return step + 1, active, tokens, cache, burst

    shape = (len(table.budgets), BURST)
    moe = model.architecture.moe
    experts = jnp.zeros((*shape, len(cache), moe.top_k), jnp.int16) if moe else None
    burst = Burst(jnp.zeros(shape, jnp.int32), jnp.zeros(shape), jnp.zeros(shape[0], jnp.int32), experts)
    start = (0, table.budgets > 0, table.tokens, deferring(cache, model.execution.kernels), burst)
    *_, cache, burst = jax.lax.while_loop(lambda state: (state[0] < BURST) & state[1].any(), advance, start)
    return as_written(cache), burst
