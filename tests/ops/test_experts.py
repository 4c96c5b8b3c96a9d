import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from maxqwen.distributed.mesh import EXPERTS
from maxqwen.ops.experts import routed_experts
from tests.models import error, mesh_of

COUNT, TOP_K, HIDDEN, WIDTH = 16, 3, 12, 10
ROWS, LENGTH = 8, 5


def dense_loop(x, experts, weights, gate_up, down):
    total = 0
    for expert in range(COUNT):
        gate, up = x @ gate_up[expert, :, :WIDTH], x @ gate_up[expert, :, WIDTH:]
        total += (weights * (experts == expert)).sum(-1, keepdims=True) * ((jax.nn.silu(gate) * up) @ down[expert])
    return total


def with_gradients(function):
    def run(x, experts, weights, gate_up, down, cotangent):
        output, pull_back = jax.vjp(lambda x, *rest: function(x, experts, *rest), x, weights, gate_up, down)
        return output, *pull_back(cotangent)

    return jax.jit(run)


ours, oracle = (
    with_gradients(lambda *arguments: routed_experts(*arguments[:3], arguments[3:4], arguments[4:], "auto")),
    with_gradients(dense_loop),
)


def routings(rng):
    spread = rng.random((ROWS, LENGTH, COUNT)).argsort(-1)[..., :TOP_K]
    yield spread
    for tokens in (1, 3, 7):
        yield np.where(np.arange(ROWS * LENGTH).reshape(ROWS, LENGTH, 1) < tokens, spread, -1)
    yield np.broadcast_to([5, -1, -1], spread.shape)  # every token to one expert
    yield np.broadcast_to([15, 14, 13], spread.shape)  # and as many as can be to the last device


def inputs(rng):
    shapes = [(ROWS, LENGTH, HIDDEN), (ROWS, LENGTH, TOP_K), (COUNT, HIDDEN, 2 * WIDTH), (COUNT, WIDTH, HIDDEN)]
    return [rng.normal(size=shape).astype(np.float32) for shape in (*shapes, shapes[0])]


@pytest.mark.parametrize("axes", [{}, {"expert": 8}, {"fsdp": 2, "expert": 2, "tensor": 2}], ids=str)
def test_equals_a_dense_loop(axes):
    rng = np.random.default_rng(0)
    x, *rest = inputs(rng)
    for experts in routings(rng):
        with jax.set_mesh(mesh_of(**axes)):
            results = ours(x, experts, *rest)
        for got, want in zip(results, oracle(x, experts, *rest), strict=True):
            assert error(got, want) < 1e-5


def test_expert_weights_never_travel_along_the_expert_axis():
    mesh, rng = mesh_of(expert=8), np.random.default_rng(0)
    x, weights, *matrices, cotangent = inputs(rng)
    matrices = jax.device_put(matrices, NamedSharding(mesh, P(EXPERTS)))
    with jax.set_mesh(mesh):
        program = ours.lower(x, next(routings(rng)), weights, *matrices, cotangent).compile().as_text()
    # Leaves out those that name only other axes, which have one device here.
    pattern = r"= (.*) (?:all-gather|all-reduce|all-to-all|collective-permute)\((?!.*mesh\[.*?\] \{(?![^}]*expert))"
    collectives = re.findall(pattern, program)
    assert any(f"{HIDDEN}]" in shapes for shapes in collectives)  # tokens do
    assert not any(f"{HIDDEN},{2 * WIDTH}]" in shapes or f"{WIDTH},{HIDDEN}]" in shapes for shapes in collectives)


@pytest.mark.parametrize("tokens", [2, ROWS], ids=["row by row", "grouped"])
def test_adapters_equal_their_merged_matrices(tokens):
    rng = np.random.default_rng(0)
    x, weights, *matrices, _ = inputs(rng)
    thin = [
        [rng.normal(size=(COUNT, *s)).astype(np.float32) for s in ((m.shape[1], 2), (2, m.shape[2]))] for m in matrices
    ]
    adapted = [(matrix, a, b) for matrix, (a, b) in zip(matrices, thin, strict=True)]
    run, x, weights = jax.jit(routed_experts, static_argnums=5), x[:tokens], weights[:tokens]
    for experts in routings(rng):
        want = dense_loop(x, experts[:tokens], weights, *(matrix + a @ b for matrix, a, b in adapted))
        assert error(run(x, experts[:tokens], weights, *adapted, "auto"), want) < 1e-5
