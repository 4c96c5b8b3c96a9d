"""Causal attention and paged prefill at the 35B's head shape, and paged decoding at the 0.8B's."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Case, Row, Side, relative_error

_BATCH = 4
_LENGTH = 4096
_HEADS = 16
_KV_HEADS = 2
_SIZE = 256
_SEQUENCES = 256
_CAPACITY = 2048
_PAGE = 128
_DECODE_HEADS = 8
_LAYERS = 6  # in one call, as in the 0.8B: a single layer is too short to hide the host's dispatch


def _random(*shapes: tuple[int, ...]) -> list[Any]:
    import jax

    return [jax.random.normal(jax.random.key(i), shape, "bfloat16") for i, shape in enumerate(shapes)]


def _causal(segments: int, through_jax: bool = False) -> Case:
    import jax
    import jax.numpy as jnp

    from kernels_pallas.attention import causal_attention

    inputs = _random(*((_BATCH, _LENGTH, heads, _SIZE) for heads in (_HEADS, _KV_HEADS, _KV_HEADS, _HEADS)))
    length = _LENGTH // segments
    ids = jnp.tile(1 + jnp.arange(_LENGTH) // length, (_BATCH, 1))
    plain = partial(jax.nn.dot_product_attention, is_causal=True)

    @partial(jax.jit, static_argnums=0)
    def step(attention: Any, q: jax.Array, k: jax.Array, v: jax.Array, grad: jax.Array, *rest: jax.Array) -> Any:
        out, pull_back = jax.vjp(lambda *qkv: attention(*qkv, *rest), q, k, v)
        return out, *pull_back(grad)

    def error(results: tuple[jax.Array, ...]) -> float:
        """On the batch's last segment, against jax's unfused attention in FP32."""
        with jax.default_matmul_precision("highest"):
            expected = step(plain, *(x[-1:, -length:].astype(jnp.float32) for x in inputs))
        return relative_error([x[-1:, -length:] for x in results], expected)

    if through_jax:
        return Case(partial(step, partial(plain, implementation="cudnn"), *inputs), error)
    return Case(partial(step, partial(causal_attention, max_segments=segments), *inputs, ids), error)


def _paged(starts: np.ndarray, length: int, heads: int) -> Case:
    import jax

    from kernels_pallas.paged_attention import paged_attention

    rows = len(starts)
    width = -(-(int(starts.max()) + length) // _PAGE)
    pool_shape = rows * width, _KV_HEADS, _PAGE, _SIZE
    *queries, keys, values = _random(*[(rows, length, heads, _SIZE)] * _LAYERS, pool_shape, pool_shape)
    table = np.random.default_rng(0).permutation(rows * width).reshape(rows, width).astype(np.int32)
    indices = jax.device_put((table, starts, np.full(rows, length, np.int32)))
    step = jax.jit(lambda queries, *cache: [paged_attention(q, *cache) for q in queries])

    def error(results: list[jax.Array]) -> float:
        """On the last layer's last few sequences, at a few of their tokens, in FP32 on the host."""
        tokens = np.arange(length)[:: -max(1, length // 8)]
        out, q = (np.asarray(x[-8:, tokens]).astype(np.float32) for x in (results[-1], queries[-1]))
        k, v = (np.asarray(x[table[-8:]]).astype(np.float32).swapaxes(1, 2) for x in (keys, values))
        k, v = (x.reshape(len(q), 1, _KV_HEADS, -1, _SIZE) for x in (k, v))
        scores = q.reshape(*q.shape[:2], _KV_HEADS, -1, _SIZE) @ k.swapaxes(3, 4) * _SIZE**-0.5
        weights = np.exp(scores) * (np.arange(width * _PAGE) <= (starts[-8:, None] + tokens)[..., None, None, None])
        return relative_error(out, (weights @ v / weights.sum(4, keepdims=True)).reshape(out.shape))

    return Case(lambda: step(queries, keys, values, *indices), error)


def _causal_row(segments: int, **peers: Side) -> Row:
    return Row(
        f"{_BATCH} × {_LENGTH:,} in segments of {_LENGTH // segments:,}, 16/2 heads of 256, forward and backward",
        Side(partial(_causal, segments)),
        peers,
        # Two products forward and five backward, over half of each segment's square.
        flops=7 * _BATCH * _HEADS * _LENGTH**2 // segments * _SIZE,
    )


def _decode_row(shortest: int, longest: int) -> Row:
    lengths = np.random.default_rng(0).integers(shortest, longest + 1, _SEQUENCES, np.int32)
    return Row(
        f"{_LAYERS} layers of {_SEQUENCES} sequences of {shortest} to {longest:,}, 8/2 heads of 256",
        Side(partial(_paged, lengths - 1, 1, _DECODE_HEADS)),
        bytes_moved=_LAYERS * 2 * int(lengths.sum()) * _KV_HEADS * _SIZE * 2,
    )


def _prefill_row(cached: int, length: int) -> Row:
    return Row(
        f"{_LAYERS} layers of {_BATCH} × {length:,} tokens after {cached:,} cached ones, 16/2 heads of 256",
        Side(partial(_paged, np.full(_BATCH, cached, np.int32), length, _HEADS)),
        # Two products, over the cached keys and half of the new tokens' square.
        flops=_LAYERS * 4 * _BATCH * _HEADS * length * (cached + length // 2) * _SIZE,
    )


ROWS = {
    "causal": _causal_row(1, unpacked_cudnn=Side(partial(_causal, 1, through_jax=True))),
    "packed": _causal_row(32),
    "decode": _decode_row(64, _CAPACITY),
    "decode_short": _decode_row(128, 384),
    "prefill": _prefill_row(1000, 2048),
}
