"""Every backend against a float64 loop over the groups, outputs and gradients."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas.grouped_matmul import default_backend, grouped_matmul
from kernels_pallas.grouped_matmul.tiles import row_tiles
from tests.kernels import backends
from tests.kernels.backends import INTERPRETED_GPU, ON_CARD, ON_CHIP, shaped, slow
from tests.tpu_topology import CHIPS, compile_for, tpu_mesh

TOLERANCE = {"float32": 2e-6, "bfloat16": 2**-8}  # sums are FP32, so bf16 results are rounded just once
BACKENDS = [("xla", "float32"), ("xla", "bfloat16"), ("tpu", "float32"), ("tpu", "bfloat16"), *ON_CARD, *ON_CHIP]
ROWS = 400
SIZES = {
    "ragged": [3, 0, 170, 30, 1, 61],
    "full": [70, 61, 77, 59, 66, 67],
    "tile_edges": [63, 1, 64, 128, 129, 7],
    "all_in_one": [0, 0, 0, ROWS, 0, 0],
    "single_rows": [1, 1, 0, 1, 1, 1],
    "empty": [0, 0, 0, 0, 0, 0],
}
# (K, N): between them, every tiling of the three Hopper kernels.
HOPPER_TILINGS = [(512, 512), (256, 128), (72, 256), (72, 40)]


def with_gradients(product):
    def run(lhs, rhs, grad, sizes):
        out, pull_back = jax.vjp(lambda lhs, rhs: product(lhs, rhs, sizes), lhs, rhs)
        return out, *pull_back(grad)

    return run


@cache
def compiled(backend):
    return jax.jit(with_gradients(partial(grouped_matmul, backend=backend)))


def oracle(lhs, rhs, grad, sizes):
    out, d_lhs, d_rhs = np.zeros_like(grad), np.zeros_like(lhs), np.zeros_like(rhs)
    for group, end in enumerate(np.cumsum(sizes)):
        rows = slice(end - sizes[group], end)
        out[rows], d_lhs[rows] = lhs[rows] @ rhs[group], grad[rows] @ rhs[group].T
        d_rhs[group] = lhs[rows].T @ grad[rows]
    return out, d_lhs, d_rhs


def check(run, dtype, sizes, rows=ROWS, inner=72, columns=40):
    """The rows past the last group, and the matrices of empty groups, hold NaN."""
    lhs, rhs, grad = backends.random_arrays(dtype, (rows, inner), (len(sizes), inner, columns), (rows, columns))
    sizes = np.asarray(sizes, np.int32)
    lhs[sizes.sum() :] = grad[sizes.sum() :] = rhs[sizes == 0] = np.nan
    actual = run(*(jnp.asarray(x, dtype) for x in (lhs, rhs, grad)), sizes)
    backends.assert_close(actual, oracle(lhs, rhs, grad, sizes), dtype, TOLERANCE)
    out, d_lhs, d_rhs = map(np.asarray, actual)
    assert not any(x.any() for x in (out[sizes.sum() :], d_lhs[sizes.sum() :], d_rhs[sizes == 0]))


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
def test_hard_group_sizes(backend, dtype):
    for sizes in SIZES.values():
        check(compiled(backend), dtype, sizes)


@pytest.mark.parametrize(
    ("backend", "dtype"), [BACKENDS[0], slow(*BACKENDS[3]), slow(*INTERPRETED_GPU), *ON_CARD, *ON_CHIP]
)
@pytest.mark.parametrize("sizes", [[0, 1, 0], [2, 0, 1], [1, 3, 3]], ids=sum)
def test_a_few_rows(sizes, backend, dtype):
    check(compiled(backend), dtype, sizes, rows=sum(sizes))


@pytest.mark.parametrize(("backend", "dtype"), [BACKENDS[0], slow("tpu", "bfloat16"), *ON_CARD, *ON_CHIP])
def test_many_skewed_groups_in_a_half_empty_buffer(backend, dtype):
    random = np.random.default_rng(1)
    sizes = random.multinomial(9000, random.dirichlet(np.full(64, 0.3)))
    check(compiled(backend), dtype, sizes, rows=16_000, inner=256, columns=1024 if dtype == "bfloat16" else 64)


@pytest.mark.gpu
@pytest.mark.parametrize(("inner", "columns"), HOPPER_TILINGS)
def test_every_hopper_tiling_on_the_card(inner, columns):
    for sizes in SIZES.values():
        check(compiled("gpu"), "bfloat16", sizes, inner=inner, columns=columns)


@pytest.mark.parametrize(
    ("name", "inner", "columns"),
    [
        ("ragged", 256, 128),
        *(slow("tile_edges", *tiling) for tiling in HOPPER_TILINGS),
        *(slow(name, 72, 40) for name in ("full", "all_in_one", "single_rows", "empty")),
    ],
)
def test_hopper_kernels_interpreted_have_no_races(name, inner, columns, capsys):
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        check(compiled("gpu"), "bfloat16", SIZES[name], inner=inner, columns=columns)
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.mark.parametrize(("backend", "dtype"), [BACKENDS[0], slow("tpu", "bfloat16"), *ON_CARD, *ON_CHIP])
def test_inside_shard_map_checkpoint_and_scan(backend, dtype):
    product = backends.as_in_a_model(partial(grouped_matmul, backend=backend))
    check(jax.jit(with_gradients(product)), dtype, SIZES["ragged"])


def test_sizes_out_of_range_are_cut_at_the_last_row():
    def run(lhs, rhs, grad, _):
        return compiled("xla")(lhs, rhs, grad, np.array([100, -5, 0, 900, 0, 7], np.int32))

    check(run, "float32", [100, 0, 0, ROWS - 100, 0, 0])


@settings(deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 40), min_size=5, max_size=5), st.sampled_from([1, 8]))
def test_tiles_cover_each_row_once(sizes, align):
    used, *columns = map(
        np.asarray, jax.jit(row_tiles, static_argnums=(1, 2, 3))(np.cumsum([0, *sizes]), 200, 16, align)
    )
    tiles = list(zip(*(column[:used] for column in columns), strict=True))
    assert [(group, row) for group, start, stop in tiles for row in range(start, stop)] == [
        (group, row) for row, group in enumerate(np.repeat(range(5), sizes))
    ]
    assert all(start < stop <= start // align * align + 16 for _, start, stop in tiles)


def model_shapes(rows, groups, inner, columns, dtype="bfloat16"):
    arrays = (rows, inner), (groups, inner, columns), (rows, columns)
    return *(shaped(*shape, dtype=dtype) for shape in arrays), shaped(groups, dtype="int32")


def test_xla_memory_is_not_dense_in_the_groups():
    shapes = model_shapes(65_536, 256, 128, 128, "float32")
    memory = compiled("xla").lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "shapes",
    [
        slow((131_072, 256, 2048, 1024)),
        slow((131_072, 256, 512, 2048)),
        slow((131_072, 256, 2048, 1024, "float32")),
        (2048, 256, 2048, 1024),
        slow((65_536, 64, 4096, 2048)),
        slow((7, 4, 72, 40)),
    ],
    ids=str,
)
def test_compiles_for_tpu(shapes, chip):
    text = compile_for(tpu_mesh(chip), with_gradients(grouped_matmul), *model_shapes(*shapes)).as_text()
    assert text.count('custom_call_target="tpu_custom_call"') == 3


@pytest.mark.parametrize("tiling", [(2048, 1024), *map(slow, HOPPER_TILINGS[1:])], ids=str)
def test_lowers_for_hopper(tiling):
    text = backends.lower_for_hopper(with_gradients(grouped_matmul), *model_shapes(131_072, 256, *tiling))
    assert text.count("custom_call @mosaic_gpu") == 3


def test_default_backend():
    for (*target, dtype), expected in zip(backends.TARGETS, ["gpu", "xla", "xla", "tpu", "tpu", "xla"], strict=True):
        with backends.targeting(*target):
            assert default_backend(jnp.dtype(dtype)) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lhs": jnp.ones((4, 7))}, r"\[M, K\]"),
        ({"lhs": jnp.ones((0, 8))}, "none empty"),
        ({"lhs": jnp.ones((4, 8), jnp.bfloat16)}, "bfloat16 but rhs is float32"),
        ({"group_sizes": jnp.ones(3, int)}, "2 integers"),
        ({"group_sizes": jnp.ones(2)}, "2 integers"),
        ({"backend": "cuda"}, "unknown backend"),
        ({"backend": "gpu"}, "takes bfloat16"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    arguments = {"lhs": jnp.ones((4, 8)), "rhs": jnp.ones((2, 8, 8)), "group_sizes": jnp.ones(2, int)}
    with pytest.raises(ValueError, match=message):
        grouped_matmul(**(arguments | change))
