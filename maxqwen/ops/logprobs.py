"""Log-probs and entropy from hidden states, a tile of tokens at a time, so that the logits' memory has a bound."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from maxqwen.mesh import TOKENS, axis_size, per_shard
from maxqwen.ops import einsum

# Each tile reads the whole head and adds to its whole gradient, so much smaller tiles are bound by memory traffic.
TILE_TOKENS = 1024
KEPT_TILES = 8  # 4 GB at Qwen3.5's vocabulary


def token_logprobs(
    hidden: Float[Array, "B T H"],
    head: Float[Array, "V H"],
    targets: Int[Array, "B T"],
    wanted: Bool[Array, "B T"],
    temperature: float,
    remat: str = "full",
) -> tuple[Float[Array, "B T"], Float[Array, "B T"]]:
    """Each wanted target's log-prob, and the entropy, which has no gradient. Other tokens get 0 and take no matmul.

    With a `remat` of "elementwise", the first tiles keep their softmax, which spares the backward pass a matmul.
    """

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
        parts = _reduce_logits(compact(hidden), head, compact(targets), live_tiles, temperature, kept_tiles)
        target_logit, log_sum, mean_logit = (x.reshape(-1).at[places].get(mode="fill", fill_value=0) for x in parts)
        if split:
            own_log_sum, log_sum = log_sum, jax.nn.logsumexp(jax.lax.all_gather(log_sum, "tensor"), axis=0)
            target_logit = jax.lax.psum(target_logit, "tensor")
            mean_logit = jax.lax.psum(mean_logit * jnp.exp(own_log_sum - log_sum), "tensor")
        entropy = jax.lax.stop_gradient(log_sum - mean_logit)
        return jnp.where(wanted, target_logit - log_sum, 0), jnp.where(wanted, entropy, 0)

    tokens = P(*TOKENS)
    sharded = per_shard(local, (tokens, P("tensor"), tokens, tokens), (tokens, tokens))
    return sharded(hidden, head.astype(hidden.dtype), targets, wanted)


def _logits(hidden: Array, head: Array, temperature: float) -> Array:
    return einsum("nh,vh->nv", hidden, head, jnp.float32) / temperature


def _reduce_tile(hidden: Array, head: Array, targets: Array, temperature: float) -> tuple[Array, Array]:
    """The three results and the peak logit; and the softmax's numerators, of which the peak's is exactly 1."""
    logits = _logits(hidden, head, temperature)
    own = logits.at[jnp.arange(len(logits)), targets]
    target_logit = own.get(mode="fill", fill_value=0, wrap_negative_indices=False)
    peak = logits.max(-1)
    weights = jnp.exp(logits - peak[:, None])
    total = weights.sum(-1)
    results = [target_logit, peak + jnp.log(total), (weights * logits).sum(-1) / total, peak]
    return jnp.stack(results), weights.astype(head.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _reduce_logits(
    hidden: Float[Array, "tiles N H"],
    head: Float[Array, "V H"],
    targets: Int[Array, "tiles N"],
    live_tiles: Array,
    temperature: float,
    kept_tiles: int,
) -> tuple[Array, Array, Array]:
    """Over this part of the vocabulary: the target's logit (0 if elsewhere), the log-sum-exp, the expected logit."""
    return _forward(hidden, head, targets, live_tiles, temperature, 0)[0]


def _forward(
    hidden: Array, head: Array, targets: Array, live_tiles: Array, temperature: float, kept_tiles: int
) -> tuple[tuple[Array, Array, Array], tuple[Any, ...]]:
    def fill(index: Array | int, results: Array) -> tuple[Array, Array]:
        tile, weights = _reduce_tile(hidden[index], head, targets[index], temperature)
        return results.at[:, index].set(tile), weights

    def skip(results: Array) -> tuple[Array, Array]:
        return results, jnp.zeros((targets.shape[1], len(head)), head.dtype)

    results, kept = jnp.zeros((4, *targets.shape), jnp.float32), []
    # Not in the loop, which would copy each kept tile into a stack and out again.
    for index in range(kept_tiles):
        results, weights = jax.lax.cond(index < live_tiles, partial(fill, index), skip, results)
        kept.append(weights)
    if kept_tiles < len(hidden):
        results = jax.lax.fori_loop(kept_tiles, live_tiles, lambda *carried: fill(*carried)[0], results)
    target_logit, log_sum, mean_logit, peak = results
    return (target_logit, log_sum, mean_logit), (hidden, head, targets, live_tiles, log_sum, peak, kept)


def _backward(
    temperature: float, kept_tiles: int, saved: tuple[Any, ...], grads: tuple[Array, ...]
) -> tuple[Array | None, ...]:
    hidden, head, targets, live_tiles, log_sum, peak, kept = saved
    target_grad, log_sum_grad, _ = grads

    def add_tile(index: Array | int, sums: tuple[Array, Array], weights: Array | None = None) -> tuple[Array, Array]:
        hidden_grad, head_grad = sums
        if weights is None:
            softmax = jnp.exp(_logits(hidden[index], head, temperature) - log_sum[index, :, None])
        else:
            softmax = weights * jnp.exp(peak - log_sum)[index, :, None]
        at_target = jnp.where(jnp.arange(len(head)) == targets[index, :, None], target_grad[index, :, None], 0)
        grad = ((softmax * log_sum_grad[index, :, None] + at_target) / temperature).astype(head.dtype)
        hidden_grad = hidden_grad.at[index].set(einsum("nv,vh->nh", grad, head))
        return hidden_grad, head_grad + einsum("nv,nh->vh", grad, hidden[index], jnp.float32)

    sums = jnp.zeros_like(hidden), jnp.zeros(head.shape, jnp.float32)
    for index, weights in enumerate(kept):
        sums = jax.lax.cond(index < live_tiles, partial(add_tile, index, weights=weights), lambda sums: sums, sums)
    if kept_tiles < len(hidden):
        sums = jax.lax.fori_loop(kept_tiles, live_tiles, add_tile, sums)
    return sums[0], sums[1].astype(head.dtype), None, None


_reduce_logits.defvjp(_forward, _backward)
