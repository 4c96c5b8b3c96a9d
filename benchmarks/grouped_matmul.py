"""The 35B's first expert product (gate and up together) against torch._grouped_mm."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Case, Row, Side, relative_error

_GROUPS = 256
_K = 2048
_N = 1024


def _group_sizes(rows: int, skew: float) -> np.ndarray:
    """Tokens routed at random, the r-th most popular expert having weight r^-skew."""
    random = np.random.default_rng(0)
    weights = random.permutation(np.arange(1.0, _GROUPS + 1) ** -skew)
    return random.multinomial(rows, weights / weights.sum()).astype(np.int32)


def _error(results: Any, inputs: list[Any], sizes: np.ndarray, to_numpy: Any) -> float:
    """Against FP32 products on the host, for the first, last, smallest and largest groups."""
    lhs, rhs, grad = inputs
    ends = np.cumsum(sizes)
    errors = []
    live = np.flatnonzero(sizes)
    for group in {live[0], live[-1], live[sizes[live].argmin()], sizes.argmax()}:
        rows = slice(ends[group] - sizes[group], ends[group])
        x = to_numpy(lhs, rows)
        w = to_numpy(rhs, int(group))
        g = to_numpy(grad, rows)
        got = [to_numpy(result, index) for result, index in zip(results, (rows, rows, int(group)), strict=False)]
        errors.append(relative_error(got, [x @ w, g @ w.T, x.T @ g][: len(got)]))
    return float(np.max(errors))


def _ours(sizes: np.ndarray, backward: bool) -> Case:
    import jax
    import jax.numpy as jnp

    from kernels_pallas.grouped_matmul import grouped_matmul

    shapes = (int(sizes.sum()), _K), (_GROUPS, _K, _N), (int(sizes.sum()), _N)
    inputs = [jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i, shape in enumerate(shapes)]
    on_device = jnp.asarray(sizes)

    @jax.jit
    def step(lhs: jax.Array, rhs: jax.Array, grad: jax.Array, sizes: jax.Array) -> tuple[jax.Array, ...]:
        out, pull_back = jax.vjp(partial(grouped_matmul, group_sizes=sizes), lhs, rhs)
        return (out, *pull_back(grad)) if backward else (out,)

    def to_numpy(x: jax.Array, index: Any) -> np.ndarray:
        return np.asarray(x)[index].astype(np.float32)

    return Case(lambda: step(*inputs, on_device), lambda results: _error(results, inputs, sizes, to_numpy))


def _torch(sizes: np.ndarray, backward: bool) -> Case:
    import torch

    torch.manual_seed(0)
    shapes = (int(sizes.sum()), _K), (_GROUPS, _K, _N), (int(sizes.sum()), _N)
    lhs, rhs, grad = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
    ends = torch.tensor(np.cumsum(sizes), dtype=torch.int32, device="cuda")
    lhs.requires_grad_(backward)
    rhs.requires_grad_(backward)

    def step() -> tuple[torch.Tensor, ...]:
        out = torch._grouped_mm(lhs, rhs, offs=ends)
        return (out, *torch.autograd.grad(out, (lhs, rhs), grad)) if backward else (out,)

    def to_numpy(x: torch.Tensor, index: Any) -> np.ndarray:
        return x[index].detach().float().cpu().numpy()

    return Case(step, lambda results: _error(results, [lhs, rhs, grad], sizes, to_numpy))


def _row(title: str, sizes: np.ndarray, *, backward: bool) -> Row:
    rows = int(sizes.sum())
    products = 3 if backward else 1
    return Row(
        f"{rows:,} × {_K:,} × {_N:,} in {_GROUPS} groups, {title}",
        Side(partial(_ours, sizes, backward)),
        {"torch": Side(partial(_torch, sizes, backward), ("torch",), "pip install torch")},
        flops=products * 2 * rows * _K * _N,
        bytes_moved=products * 2 * (rows * (_K + _N) + int(np.count_nonzero(sizes)) * _K * _N),
    )


ROWS = {
    "even": _row("all equal, forward and backward", np.full(_GROUPS, 512, np.int32), backward=True),
    "skewed": _row("sized by Zipf's law, forward and backward", _group_sizes(131_072, skew=1), backward=True),
    "decode": _row("routed at random, forward", _group_sizes(2048, skew=0), backward=False),
}
