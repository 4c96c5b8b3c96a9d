"""One layer of the 35B's routed experts in a decode step, against the path that training takes.

Each call runs several layers, one after another as in a model, and the rows count the bytes of all of them. The sides
whose names begin with `tiles` are the Hopper kernel with other values of its constants.
"""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Case, Row, Side, relative_error

_EXPERTS = 256
_TOP_K = 8
_HIDDEN = 2048
_WIDTH = 512
_LAYERS = 10  # enough that the host's time to start a call is hidden; they share weights, but not their routing
_SCALE = 4.0
# GATE_STRIPS, DOWN_STRIPS and STAGES of kernels_pallas/decode_experts/gpu.py.
_OTHER_TILES = ((1, 2, 2), (1, 4, 4), (2, 4, 3))


def _routing(tokens: int, live: int) -> np.ndarray:
    """Each layer's experts for each token, at random. The tokens after the first `live` are padding."""
    experts = np.random.default_rng(0).random((_LAYERS, tokens, _EXPERTS)).argsort(2)[..., :_TOP_K]
    return np.where(np.arange(tokens)[:, None] < live, experts, -1).astype(np.int32)


def _shapes(rank: int) -> list[list[tuple[int, int]]]:
    """One expert's matrices in each projection."""
    sizes = (_HIDDEN, 2 * _WIDTH), (_WIDTH, _HIDDEN)
    return [[(inputs, outputs), (inputs, rank), (rank, outputs)][: 3 if rank else 1] for inputs, outputs in sizes]


def _layers(routing: np.ndarray, rank: int, *, grouped: bool = False, tiles: tuple[int, ...] = ()) -> Case:
    import jax
    import jax.numpy as jnp

    from kernels_pallas.decode_experts.reference import reference_experts
    from maxqwen.ops import experts

    if grouped:
        experts.MOST_DECODE_TOKENS = 0
    if tiles:
        from kernels_pallas.decode_experts import gpu

        gpu.GATE_STRIPS, gpu.DOWN_STRIPS, gpu.STAGES = tiles
    keys = iter(jax.random.split(jax.random.key(0), 8))
    tokens = routing.shape[1]
    x = jax.random.normal(next(keys), (tokens, 1, _HIDDEN), jnp.bfloat16)
    weights = jax.nn.softmax(jax.random.normal(next(keys), (tokens, 1, _TOP_K)))
    projections = [
        tuple(0.02 * jax.random.normal(next(keys), (_EXPERTS, *shape), jnp.bfloat16) for shape in shapes)
        for shapes in _shapes(rank)
    ]
    choices = [jnp.asarray(layer[:, None]) for layer in routing]

    @jax.jit
    def step(x: jax.Array, choices: list[jax.Array], weights: jax.Array, *projections: Any) -> Any:
        for chosen in choices:
            # In a model, a layer's routing is not known until the layer before it has finished.
            x, chosen = jax.lax.optimization_barrier((x, chosen))
            output = experts.routed_experts(x, chosen, weights, projections[0], projections[1], "auto", scale=_SCALE)
            last = x, output
            x = x + output
        return last

    def error(last: tuple[jax.Array, jax.Array]) -> float:
        """Of the last layer, for at most 8 tokens spread over the batch."""
        sample = slice(None, None, -(-tokens // 8))
        x, output, own_weights = (np.asarray(array)[sample, 0] for array in (*last, weights))
        gate_up, down = jax.device_get(projections)
        return relative_error(output, reference_experts(x, routing[-1, sample], own_weights, gate_up, down, _SCALE))

    return Case(lambda: step(x, choices, weights, *projections), error)


def _row(tokens: int, *, live: int | None = None, rank: int = 0, tune: bool = False) -> Row:
    live = live or tokens
    routing = _routing(tokens, live)
    touched = sum(len(np.unique(layer[:live])) for layer in routing)
    expert_bytes = 2 * sum(rows * columns for shapes in _shapes(rank) for rows, columns in shapes)
    prepare = partial(_layers, routing, rank)
    peers = {"grouped_matmul": Side(partial(prepare, grouped=True))}
    if tune:
        peers |= {"tiles_{}_{}_{}".format(*tiles): Side(partial(prepare, tiles=tiles)) for tiles in _OTHER_TILES}
    adapters = f", with adapters of rank {rank}" if rank else ""
    title = f"{_LAYERS} layers of the 35B's experts, {live} live tokens of {tokens}{adapters}"
    return Row(title, Side(prepare), peers, bytes_moved=touched * expert_bytes)


ROWS = {
    "decode8": _row(8, tune=True),
    "decode8_padded": _row(32, live=8),
    "decode32": _row(32),
    "decode32_lora": _row(32, rank=8, tune=True),
    "decode256": _row(256),
    "decode256_lora": _row(256, rank=8),
}
