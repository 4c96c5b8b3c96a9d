"""The gated delta rule, q/k norm included, against flash-linear-attention, FlashQLA and our own XLA version."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Case, Row, Side, relative_error
from benchmarks.peers import with_fla

_KEY_HEADS = 16
_SIZE = 128
_CHECKED = 96  # Outputs and gradients are checked on this many last tokens of the last row's last key head.
_STEPS = 8  # of decoding: as many as lie between two writes of a deferred state


@dataclass(frozen=True)
class _Work:
    batch: int
    length: int
    heads: int
    backward: bool = True
    mean_segment: int | None = None

    def inputs(self) -> tuple[list[np.ndarray], np.ndarray]:
        """q, k, v, g, beta and the outputs' gradient, in FP32; and whether each token starts a segment."""
        random = np.random.default_rng(0)
        tokens = (self.batch, self.length)
        shapes = [(*tokens, heads, _SIZE) for heads in (_KEY_HEADS, _KEY_HEADS, self.heads, self.heads)]
        q, k, v, d_output = (random.standard_normal(shape, np.float32) for shape in shapes)
        g, beta = random.random((2, *tokens, self.heads), np.float32)
        starts = random.random(tokens) * (self.mean_segment or np.inf) < 1
        starts[:, 0] = True
        return [q, k, v, -(10 ** (3 * g - 4)), beta, d_output], starts


def _recurrence(inputs: Sequence[Any], starts: Any, state: Any, exp: Callable[[Any], Any]) -> tuple[Any, Any]:
    """One key head, token by token, in operators that NumPy, JAX and torch share."""
    q, k, v, g, beta = inputs
    q, k = ((x / ((x * x).sum(-1)[..., None] + 1e-6) ** 0.5)[..., None] for x in (q, k))
    outputs = []
    for t, start in enumerate(starts):
        state = state * exp(g[t])[:, None, None] * ~start
        state = state + k[t] * (beta[t][:, None] * (v[t] - (state * k[t]).sum(1)))[:, None]
        outputs.append((state * q[t]).sum(1) * _SIZE**-0.5)
    return outputs, state


def _scan_error(results: Any, work: _Work, to_numpy: Callable[[Any], np.ndarray], window: Callable[..., Any]) -> float:
    """`window(inputs, starts, state, d_output)` gives the recurrence's outputs and, by autodiff, its gradients."""

    def last_head(x: np.ndarray) -> np.ndarray:
        x = x.reshape(work.batch, work.length, -1, *x.shape[3:])[-1]
        return x[:, -(x.shape[1] // _KEY_HEADS) :]

    inputs, starts = work.inputs()
    *inputs, d_output = map(last_head, inputs)
    zeros = np.zeros((work.heads // _KEY_HEADS, _SIZE, _SIZE), np.float32)
    _, state = _recurrence([x[:-_CHECKED] for x in inputs], starts[-1, :-_CHECKED], zeros, np.exp)
    expected = window([x[-_CHECKED:] for x in inputs], starts[-1, -_CHECKED:], state, d_output[-_CHECKED:])
    got = [last_head(to_numpy(x))[-_CHECKED:] for x in results]
    return relative_error(got, [to_numpy(x) for x in expected[: len(got)]])


def _jax_scan(work: _Work, backend: str) -> Case:
    import jax
    import jax.numpy as jnp

    from kernels_pallas.gdn import normalized_delta_rule

    arrays, starts = work.inputs()
    inputs = jax.device_put([x.astype(jnp.bfloat16) if x.ndim == 4 else x for x in arrays])
    segment_ids = jax.device_put(starts.cumsum(1, np.int32)) if work.mean_segment else None

    @jax.jit
    def run(inputs: list[jax.Array], segment_ids: jax.Array | None) -> tuple[jax.Array, ...]:
        def rule(*inputs: jax.Array) -> jax.Array:
            return normalized_delta_rule(*inputs, segment_ids=segment_ids, backend=backend)[0]

        if not work.backward:
            return (rule(*inputs[:5]),)
        output, pull_back = jax.vjp(rule, *inputs[:5])
        return output, *pull_back(inputs[5])

    def window(inputs: list[np.ndarray], starts: np.ndarray, state: np.ndarray, d_output: np.ndarray) -> Any:
        def token(state: Any, inputs: Sequence[Any]) -> tuple[Any, jax.Array]:
            *inputs, start = (x[None] for x in inputs)
            (output,), state = _recurrence(inputs, start, state, jnp.exp)
            return state, output

        outputs, pull_back = jax.vjp(lambda *x: jax.lax.scan(token, state, (*x, starts))[1], *inputs)
        return outputs, *pull_back(d_output)

    to_numpy = partial(np.asarray, dtype=np.float32)
    return Case(lambda: run(inputs, segment_ids), lambda results: _scan_error(results, work, to_numpy, window))


def _to_torch(x: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(x).to("cuda", torch.bfloat16 if x.ndim == 4 else torch.float32)


def _from_torch(x: Any) -> np.ndarray:
    return x.detach().float().cpu().numpy()


def _fla_scan(work: _Work) -> Case:
    import torch
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    arrays, starts = work.inputs()
    options: dict[str, Any] = {"use_qk_l2norm_in_kernel": True}
    if work.mean_segment:  # fla takes packed segments as one row.
        arrays = [x.reshape(1, -1, *x.shape[2:]) for x in arrays]
        edges = torch.from_numpy(np.append(np.flatnonzero(starts), starts.size))
        options |= {"cu_seqlens": edges.cuda(), "cu_seqlens_cpu": edges}
    *inputs, d_output = (_to_torch(x).requires_grad_(work.backward) for x in arrays)

    def run() -> tuple[torch.Tensor, ...]:
        output, _ = chunk_gated_delta_rule(*inputs, **options)
        return (output, *torch.autograd.grad(output, inputs, d_output)) if work.backward else (output,)

    def window(arrays: list[np.ndarray], starts: np.ndarray, state: np.ndarray, d_output: np.ndarray) -> Any:
        inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
        output = torch.stack(_recurrence(inputs, torch.tensor(starts), torch.tensor(state), torch.exp)[0])
        return output, *torch.autograd.grad(output, inputs, torch.tensor(d_output))

    return Case(run, lambda results: _scan_error(results, work, _from_torch, window))


def _step_inputs(work: _Work) -> tuple[list[np.ndarray], np.ndarray]:
    shape = work.batch, work.heads, _SIZE, _SIZE
    return work.inputs()[0][:5], np.random.default_rng(1).standard_normal(shape, np.float32)


def _step_error(output: np.ndarray, new_state: np.ndarray, inputs: list[np.ndarray], state: np.ndarray) -> float:
    """For the last row."""
    ratio = len(state) // _KEY_HEADS
    inputs = [x[-1].repeat(ratio if i < 2 else 1, axis=1).repeat(_STEPS, axis=0) for i, x in enumerate(inputs)]
    (*_, expected), state = _recurrence(inputs, np.zeros(_STEPS, bool), state, np.exp)
    return relative_error([output, new_state], [expected, state])


def _jax_steps(work: _Work, backend: str) -> Case:
    import jax
    import jax.numpy as jnp

    from kernels_pallas.gdn import gated_delta_step, normalize_query_key

    arrays, first_state = _step_inputs(work)
    inputs = jax.device_put([x[:, 0].astype(jnp.bfloat16 if x.ndim == 4 else np.float32) for x in arrays])
    state: Any = jnp.array(first_state)

    @partial(jax.jit, donate_argnums=0)
    def advance(state: Any, q: jax.Array, k: jax.Array, *rest: jax.Array) -> tuple[jax.Array, Any]:
        v, g, beta = rest
        return gated_delta_step(*normalize_query_key(q, k), v, g, beta, state, backend=backend)

    def run() -> tuple[jax.Array, jax.Array]:
        nonlocal state
        for _ in range(_STEPS):
            output, state = advance(state, *inputs)
        return output, state

    return Case(run, lambda got: _step_error(np.asarray(got[0][-1]), np.asarray(got[1][-1]), arrays, first_state[-1]))


def _fla_steps(work: _Work) -> Case:
    import torch
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    arrays, first_state = _step_inputs(work)
    named = dict(zip(("q", "k", "v", "g", "beta"), map(_to_torch, arrays), strict=True))
    step = partial(fused_recurrent_gated_delta_rule, **named, use_qk_l2norm_in_kernel=True, output_final_state=True)
    state = torch.from_numpy(first_state).cuda()

    def run() -> tuple[torch.Tensor, torch.Tensor]:
        nonlocal state
        for _ in range(_STEPS):
            output, state = step(initial_state=state)
        return output, state

    return Case(
        run, lambda got: _step_error(_from_torch(got[0][-1, 0]), _from_torch(got[1][-1]), arrays, first_state[-1])
    )


def _scan_row(title: str, work: _Work) -> Row:
    return Row(
        f"{work.batch} × {work.length:,} tokens, {_KEY_HEADS}/{work.heads} heads, {title}",
        Side(partial(_jax_scan, work, "auto")),
        {
            "fla": with_fla(partial(_fla_scan, work)),
            "FlashQLA": with_fla(partial(_fla_scan, work), flash_qla=True),
            "xla": Side(partial(_jax_scan, work, "xla")),
        },
        tolerance=2e-2,
        tokens=work.batch * work.length,
    )


_STEP = _Work(256, 1, 32)

ROWS = {
    "rows": _scan_row("forward and backward", _Work(8, 2048, 32)),
    "long": _scan_row("forward and backward", _Work(1, 16_384, 32)),
    "packed": _scan_row("segments of about 300, forward and backward", _Work(8, 2048, 32, mean_segment=300)),
    "small": _scan_row("forward and backward", _Work(4, 2048, 16)),
    "forward": _scan_row("forward", _Work(8, 2048, 32, backward=False)),
    "decode": Row(
        f"{_STEPS} steps of {_STEP.batch} sequences, {_KEY_HEADS}/{_STEP.heads} heads, FP32 state",
        Side(partial(_jax_steps, _STEP, "auto")),
        {
            "fla": with_fla(partial(_fla_steps, _STEP)),
            "xla": Side(partial(_jax_steps, _STEP, "xla")),
        },
        bytes_moved=2 * _STEPS * 4 * _STEP.batch * _STEP.heads * _SIZE**2,
        tokens=_STEPS * _STEP.batch,
    ),
}
