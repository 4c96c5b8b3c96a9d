"""Log-probs and entropy from hidden states, a tile of tokens at a time, so that the logits' memory has a bound."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import softmax_terms
from kernels_pallas.backends import resolve
from maxqwen.distributed.mesh import TOKENS, axis_size, per_shard
from maxqwen.ops import einsum

# Each tile reads the whole head and adds to its whole gradient, so much smaller tiles are bound by memory traffic.
TILE_TOKENS = 1024
KEPT_TILES = 8  # 4 GB at Qwen3.5's vocabulary
_FURTHEST_SHIFT = 50  # from the peak logit: e^50 leaves 16 powers of ten before FP32 or bf16 runs out


def token_logprobs(
    hidden: Float[Array, "B T H"],
    head: Float[Array, "V H"],
    targets: Int[Array, "B T"],
    wanted: Bool[Array, "B T"],
    temperature: float,
    remat: str = "full",
    backend: str = "auto",
) -> tuple[Float[Array, "B T"], Float[Array, "B T"]]:
    """Each wanted target's log-prob, and the entropy, which has no gradient. Other tokens get 0 and take no matmul.

    With a `remat` of "elementwise", the first tiles keep their softmax, which spares the backward pass a matmul.
    """
    backend = resolve(backend, softmax_terms.default_backend(hidden.dtype))

    def local(hidden: Array, head: Array, targets: Array, wanted: Array) -> tuple[Array, Array]:
        tile = min(TILE_TOKENS, wanted.size)
        tiles = -(-wanted.size // tile)
        # Wanted tokens move to the front, so that the loop over tiles can stop early.
        places = jnp.where(wanted, wanted.cumsum().reshape(wanted.shape) - 1, tiles * tile)

        def compact(x: Array) -> Array:
            packed = jnp.zeros((tiles * tile, *x.shape[2:]), x.dtype).at[places].set(x, mode="drop")
            return packed.reshape(tiles, tile, *x.shape[2:])

        split = axis_size("tensor") > 1
        if split:
            targets = targets - len(head) * jax.lax.axis_index("tensor")
        live_tiles = -(-wanted.sum() // tile)
        kept_tiles = min(tiles, KEPT_TILES) if remat == "elementwise" else 0
        parts = _reduce_logits(compact(hidden), head, compact(targets), live_tiles, temperature, kept_tiles, backend)
        target_logit, log_sum, mean_logit = (x.reshape(-1).at[places].get(mode="fill", fill_value=0) for x in parts)
        if split:
            own_log_sum = log_sum
            log_sum = jax.nn.logsumexp(jax.lax.all_gather(log_sum, "tensor"), axis=0)
            target_logit = jax.lax.psum(target_logit, "tensor")
            # Subtracted first, or the shares' rounding would be multiplied by a large logit.
            entropy = jax.lax.psum((log_sum - mean_logit) * jnp.exp(own_log_sum - log_sum), "tensor")
        else:
            entropy = log_sum - mean_logit
        return jnp.where(wanted, target_logit - log_sum, 0), jnp.where(wanted, jax.lax.stop_gradient(entropy), 0)

    tokens = P(*TOKENS)
    sharded = per_shard(local, (tokens, P("tensor"), tokens, tokens), (tokens, tokens))
    return sharded(hidden, head.astype(hidden.dtype), targets, wanted)


def _reduce_tile(
    hidden: Array, head: Array, targets: Array, temperature: float, keep: bool, backend: str
) -> tuple[Array, Any]:
    """The three results and the softmax's shift; and, to `keep`, its numerators, with 0 for the target's.

    Shifting by the target's logit spares a pass to find the peak, unless the two prove to be far apart.
    """
    target_logit, terms = softmax_terms.prepare(hidden, head, targets, temperature, backend=backend)

    def shifted_by(shift: Array) -> tuple[Array, Array, Any]:
        peak, total, weighted, numerators = terms(shift)
        results = jnp.stack([target_logit, shift + jnp.log(total), weighted / total, shift])
        return peak, results, numerators if keep else None

    def too_far(attempt: tuple[Array, Array, Any]) -> Array:
        peak, (*_, shift), _ = attempt
        return (jnp.abs(peak - shift) > _FURTHEST_SHIFT).any()

    # At most one turn. A `cond` would need room for the numerators twice.
    return jax.lax.while_loop(too_far, lambda attempt: shifted_by(attempt[0]), shifted_by(target_logit))[1:]


class _Span(NamedTuple):
    """Whole tiles that go through the head together."""

    first: Array
    tiles: int

    def of(self, x: Array, axis: int = 0) -> Array:
        """Its tokens, in one axis."""
        return jax.lax.collapse(jax.lax.dynamic_slice_in_dim(x, self.first, self.tiles, axis), axis, axis + 2)

    def into(self, x: Array, tokens: Array, axis: int = 0) -> Array:
        tiles = tokens.reshape(*x.shape[:axis], self.tiles, *x.shape[axis + 1 :])
        return jax.lax.dynamic_update_slice_in_dim(x, tiles.astype(x.dtype), self.first, axis)


def _kept_spans(live_tiles: Array, kept_tiles: int, backend: str) -> Iterator[tuple[_Span, Array]]:
    """Spans, and whether each is used. Those that are cover the first live tiles exactly, up to `kept_tiles` of them.

    Longer spans add to the head's gradient less often, but only the kernel can afford their logits.
    """
    first = jnp.int32(0)
    while kept_tiles:
        tiles = max(1, kept_tiles // 2) if backend == "gpu" else 1
        used = first + tiles <= live_tiles
        yield _Span(first, tiles), used
        first = first + tiles * used
        kept_tiles = kept_tiles - tiles


@partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def _reduce_logits(
    hidden: Float[Array, "tiles N H"],
    head: Float[Array, "V H"],
    targets: Int[Array, "tiles N"],
    live_tiles: Array,
    temperature: float,
    kept_tiles: int,
    backend: str,
) -> tuple[Array, Array, Array]:
    """Over this part of the vocabulary: the target's logit (0 if elsewhere), the log-sum-exp, the expected logit."""
    return _forward(hidden, head, targets, live_tiles, temperature, 0, backend)[0]


def _forward(
    hidden: Array, head: Array, targets: Array, live_tiles: Array, temperature: float, kept_tiles: int, backend: str
) -> tuple[tuple[Array, Array, Array], tuple[Any, ...]]:
    def fill(span: _Span, results: Array, keep: bool = False) -> tuple[Array, Any]:
        part, weights = _reduce_tile(span.of(hidden), head, span.of(targets), temperature, keep, backend)
        return span.into(results, part, axis=1), weights

    def skip(span: _Span, results: Array) -> tuple[Array, Array]:
        return results, jnp.zeros((span.tiles * targets.shape[1], len(head)), head.dtype)

    results = jnp.zeros((4, *targets.shape), jnp.float32)
    kept = []
    # Not in the loop, which would copy each kept tile into a stack and out again.
    for span, used in _kept_spans(live_tiles, kept_tiles, backend):
        results, weights = jax.lax.cond(used, partial(fill, span, keep=True), partial(skip, span), results)
        kept.append(weights)
    if kept_tiles < len(hidden):
        results = jax.lax.fori_loop(kept_tiles, live_tiles, lambda n, results: fill(_Span(n, 1), results)[0], results)
    target_logit, log_sum, mean_logit, _ = results
    return (target_logit, log_sum, mean_logit), (hidden, head, targets, live_tiles, results, kept)


def _backward(
    temperature: float, kept_tiles: int, backend: str, saved: tuple[Any, ...], grads: tuple[Array, ...]
) -> tuple[Array | None, ...]:
    hidden, head, targets, live_tiles, (target_logit, log_sum, _, shift), kept = saved
    target_grad, log_sum_grad, _ = grads

    def add_tile(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        hidden_grad, head_grad = sums
        logits = einsum("nh,vh->nv", hidden[index], head, jnp.float32) / temperature
        softmax = jnp.exp(logits - log_sum[index, :, None])
        at_target = jnp.where(jnp.arange(len(head)) == targets[index, :, None], target_grad[index, :, None], 0)
        grad = ((softmax * log_sum_grad[index, :, None] + at_target) / temperature).astype(head.dtype)
        hidden_grad = hidden_grad.at[index].set(einsum("nv,vh->nh", grad, head))
        return hidden_grad, head_grad + einsum("nv,nh->vh", grad, hidden[index], jnp.float32)

    def add_kept(span: _Span, weights: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        """Scales the matmuls' small sides, which spares a pass over the numerators.

        The target's term goes apart, in FP32: for a nearly certain token it is a small difference.
        """
        hidden_grad, head_grad = sums
        states = span.of(hidden)
        rows = span.of(targets).clip(0, len(head) - 1)
        own = target_grad + log_sum_grad * jnp.exp(target_logit - log_sum)
        own = span.of(jnp.where((targets >= 0) & (targets < len(head)), own, 0))[:, None] / temperature
        others = span.of(log_sum_grad * jnp.exp(shift - log_sum))[:, None] / temperature
        grad = others * einsum("nv,vh->nh", weights, head, jnp.float32) + own * head[rows]
        head_grad += einsum("nv,nh->vh", weights, (others * states).astype(head.dtype), jnp.float32)
        return span.into(hidden_grad, grad), head_grad.at[rows].add(own * states)

    sums = jnp.zeros_like(hidden), jnp.zeros(head.shape, jnp.float32)
    for (span, used), weights in zip(_kept_spans(live_tiles, kept_tiles, backend), kept, strict=True):
        sums = jax.lax.cond(used, partial(add_kept, span, weights), lambda sums: sums, sums)
    if kept_tiles < len(hidden):
        sums = jax.lax.fori_loop(kept_tiles, live_tiles, add_tile, sums)
    return sums[0], sums[1].astype(head.dtype), None, None


_reduce_logits.defvjp(_forward, _backward)
