"""Every backend against float64 attention over each sequence's own keys, which know nothing of pages."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from kernels_pallas.paged_attention import paged_attention
from tests.kernels import backends
from tests.kernels.backends import INTERPRETED_GPU, ON_CARD, ON_CHIP, shaped, slow
from tests.tpu_topology import CHIPS, compile_for, tpu_mesh

TOLERANCE = {"float32": 1e-5, "bfloat16": 1e-2}
DEVICES = [*ON_CARD, *ON_CHIP]
XLA = ("xla", "float32")
BACKENDS = [XLA, slow("xla", "bfloat16"), slow("tpu", "float32"), ("tpu", "bfloat16"), INTERPRETED_GPU, *DEVICES]
ONE_DTYPE_EACH = [XLA, slow("tpu", "bfloat16"), slow(*INTERPRETED_GPU), *DEVICES]
KERNELS = [slow("tpu", "bfloat16"), slow(*INTERPRETED_GPU), ON_CARD[0], *ON_CHIP]
# The tokens in a row, and each row's (start, count).
REGIMES = {
    "decode": (1, [(0, 1), (-1, 1), (62, 1), (63, 1), (64, 1), (200, 0), (127, 1), (128, 1), (0, 0), (383, 1)]),
    "verify": (5, [(-1, 5), (61, 5), (300, 0), (126, 3), (0, 1), (255, 2)]),
    "prefill": (40, [(-1, 40), (250, 0), (107, 33), (344, 40)]),
}
# (query heads, key heads, head size)
MODELS = {"0.8B": (8, 2, 256), "4B": (16, 4, 256), "35B": (16, 2, 256)}
OTHER_HEADS = [(24, 4, 256), (16, 1, 256), (16, 8, 128), (3, 3, 128)]


@cache
def compiled(backend):
    return jax.jit(partial(paged_attention, backend=backend))


def oracle(q, keys, values, start, count):
    """For one sequence: q is [T, Hq, D], and keys and values are [positions, Hkv, D]."""
    out = np.zeros_like(q)
    for token, head in np.ndindex(count, q.shape[1]):
        if start + token >= 0:
            seen = slice(start + token + 1), head * keys.shape[1] // q.shape[1]
            scores = keys[seen] @ q[token, head] / np.sqrt(q.shape[2])
            weights = np.exp(scores - scores.max())
            out[token, head] = weights @ values[seen] / weights.sum()
    return out


def into_pages(sequences, ends, page_size, shared):
    """Scatters [2, B, positions, Hkv, D] over a pool that is NaN elsewhere. All rows have the same first pages."""
    _, batch, capacity, heads, size = sequences.shape
    width = capacity // page_size
    table = np.random.default_rng(1).permutation(batch * width).reshape(batch, width)
    table[:, :shared] = table[0, :shared]
    pool = np.full((2, batch * width, heads, page_size, size), np.nan, np.float32)
    for row, end in enumerate(ends):
        for position in range(end):
            pool[:, table[row, position // page_size], :, position % page_size] = sequences[:, row, position]
    return *pool, table


def check(run, dtype, length, rows, heads=(8, 2, 128), page_size=128, width=None, shared=0, sharp=False):
    """Dead places and dead queries hold NaN. Each token is judged alone, because a late one's output is far smaller."""
    starts, counts = np.array(rows, np.int32).T
    ends = np.where(counts > 0, starts + counts, 0)
    capacity = page_size * (width or max(1, -(-ends.max() // page_size)))
    shapes = (len(rows), length, heads[0], heads[2]), (2, len(rows), capacity, *heads[1:])
    q, sequences = backends.random_arrays(dtype, *shapes)
    sequences[:, :, : shared * page_size] = sequences[:, :1, : shared * page_size]
    if sharp:  # Whole numbers, so that FP32 holds such large scores exactly.
        q = 64 * q.round()
        sequences[0] = sequences[0].round()
    q[np.arange(length) >= counts[:, None]] = np.nan
    keys, values, table = into_pages(sequences, ends, page_size, shared)
    actual = np.asarray(run(*(jnp.asarray(x, dtype) for x in (q, keys, values)), table, starts, counts))
    assert actual.shape == q.shape
    for row, (start, count) in enumerate(rows):
        expected = oracle(q[row], *sequences[:, row], start, count)
        backends.assert_close(actual[row], expected, dtype, TOLERANCE)
        assert not actual[row][expected == 0].any()


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
@pytest.mark.parametrize("regime", REGIMES)
def test_rows_at_the_edges_of_pages(regime, backend, dtype):
    check(compiled(backend), dtype, *REGIMES[regime])


@pytest.mark.parametrize(("backend", "dtype"), ONE_DTYPE_EACH)
@pytest.mark.parametrize("regime", REGIMES)
def test_rows_that_share_pages(regime, backend, dtype):
    check(compiled(backend), dtype, *REGIMES[regime], shared=1)


@pytest.mark.parametrize(("backend", "dtype"), ONE_DTYPE_EACH)
@pytest.mark.parametrize("regime", REGIMES)
def test_scores_whose_exponentials_overflow(regime, backend, dtype):
    check(compiled(backend), dtype, *REGIMES[regime], MODELS["0.8B"], sharp=True)


@pytest.mark.parametrize(("backend", "dtype"), ONE_DTYPE_EACH)
@pytest.mark.parametrize("regime", ["decode", "prefill"])
def test_all_rows_empty(regime, backend, dtype):
    length, rows = REGIMES[regime]
    check(compiled(backend), dtype, length, [(start, 0) for start, _ in rows], width=3)


@pytest.mark.parametrize(("page_size", "heads"), [(8, (4, 2, 32)), slow(16, (9, 3, 24))], ids=str)
def test_small_pages_and_heads(page_size, heads):
    check(compiled("auto"), "float32", 11, [(-1, 11), (5, 0), (13, 4), (32, 1)], heads, page_size, shared=1)


@pytest.mark.parametrize(("backend", "dtype"), KERNELS)
@pytest.mark.parametrize("length", [1, 4, 70])
@pytest.mark.parametrize("heads", [*MODELS.values(), *OTHER_HEADS], ids=str)
def test_released_head_shapes(heads, length, backend, dtype):
    check(compiled(backend), dtype, length, [(509, length), (130, 1)], heads, width=6)


@pytest.mark.parametrize(("backend", "dtype"), [slow(*INTERPRETED_GPU), ON_CARD[0]])
@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize(("size", "page_size"), [(64, 128), (128, 64), (192, 256)])
def test_other_sizes_on_hopper(size, page_size, length, backend, dtype):
    check(compiled(backend), dtype, length, [(250, length), (3, 1)], (4, 1, size), page_size)


@pytest.mark.parametrize(("backend", "dtype"), [ON_CARD[0], *ON_CHIP])
@pytest.mark.parametrize(("batch", "length"), [(256, 1), (8, 1), (16, 4), (16, 32), (2, 1024)])
def test_a_full_batch(batch, length, backend, dtype):
    random = np.random.default_rng(0)
    rows = list(zip(random.integers(-1, 320, batch), random.integers(0, length + 1, batch), strict=True))
    check(compiled(backend), dtype, length, rows, MODELS["35B"])


RACE_DETECTORS = {
    "gpu": partial(plgpu.force_gpu_interpret_mode, plgpu.InterpretGPUParams(detect_races=True)),
    "tpu": partial(pltpu.force_tpu_interpret_mode, pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)),
}


@pytest.mark.parametrize("backend", RACE_DETECTORS)
@pytest.mark.parametrize(
    ("length", "rows"),
    [(3, [(638, 3), (-1, 2), (9, 0)]), slow(20, [(630, 20)]), slow(150, [(-1, 150), (0, 0), (500, 20), (400, 150)])],
    ids=["verify", "short-prefill", "prefill"],
)
def test_long_rows_without_races(length, rows, backend, capsys):
    """Hopper splits few tiles between several blocks of threads. Unwritten memory holds NaN here."""
    with RACE_DETECTORS[backend]():
        check(compiled(backend), "bfloat16", length, rows, (4, 1, 256), width=8)
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.mark.parametrize(("backend", "dtype"), [XLA, slow("tpu", "bfloat16"), *DEVICES])
def test_inside_shard_map_checkpoint_and_scan(backend, dtype):
    check(jax.jit(backends.as_in_a_model(partial(paged_attention, backend=backend))), dtype, 2, [(127, 2), (3, 1)])


def model_shapes(batch, length, heads=MODELS["35B"], dtype="bfloat16", page_size=128, pages=2048):
    pool = shaped(pages, heads[1], page_size, heads[2], dtype=dtype)
    indices = (shaped(*shape, dtype="int32") for shape in ((batch, 256), (batch,), (batch,)))
    return shaped(batch, length, heads[0], heads[2], dtype=dtype), pool, pool, *indices


def lower(platform, kind, *shapes):
    with backends.targeting(platform, kind):
        return jax.jit(paged_attention).trace(*shapes).lower(lowering_platforms=(platform,)).as_text()


STEPS = [(256, 1), (8, 1), (8, 4), (16, 5), (16, 32), (1, 2048)]  # (rows, tokens in a row)
FAST_CASES = [("0.8B", (8, 1)), ("35B", (1, 2048))]
REAL_SHAPES = [
    (pytest.param if (model, step) in FAST_CASES else slow)(*step, heads, id=f"{model}-{step}")
    for model, heads in MODELS.items()
    for step in STEPS
]


@pytest.mark.parametrize(("batch", "length", "heads"), REAL_SHAPES)
@pytest.mark.parametrize(
    ("platform", "kind", "call"), [("cuda", "NVIDIA H200", "mosaic_gpu"), ("tpu", "TPU v5", "tpu_custom_call")]
)
def test_lowers_with_a_pool_of_gigabytes(platform, kind, call, batch, length, heads):
    """Nothing but a reshape, which moves no byte, may touch the pool on its way to the kernel."""
    pages = 70_000
    text = lower(platform, kind, *model_shapes(batch, length, heads, pages=pages))
    assert f"custom_call @{call}" in text
    users = [line for line in text.splitlines() if f"<{pages}x" in line or f"<{pages * heads[1]}x" in line]
    assert [
        line for line in users if "stablehlo." in line and "custom_call" not in line and "reshape" not in line
    ] == []


@pytest.mark.parametrize(
    ("platform", "kind", "size", "page_size"),
    [("cuda", "NVIDIA H200", 96, 128), ("cuda", "NVIDIA H200", 128, 16), ("tpu", "TPU v5", 64, 128)],
)
def test_auto_takes_xla_for_pages_that_no_kernel_reads_in_place(platform, kind, size, page_size):
    assert "custom_call" not in lower(platform, kind, *model_shapes(8, 1, (4, 2, size), page_size=page_size))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "shapes",
    [
        (256, 1),
        (1, 2048),
        *map(slow, [(256, 1, MODELS["35B"], "float32"), (8, 5, MODELS["0.8B"]), (3, 37, MODELS["4B"])]),
        *map(slow, [(64, 1, (4, 1, 256)), (64, 1, (16, 8, 128)), (4, 512, (16, 8, 128))]),
    ],
    ids=str,
)
def test_compiles_for_tpu_without_copying_the_pool(shapes, chip):
    program = compile_for(tpu_mesh(chip), paged_attention, *model_shapes(*shapes))
    memory = program.memory_analysis()
    assert "tpu_custom_call" in program.as_text()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 10


@pytest.mark.gpu
@pytest.mark.parametrize("step", STEPS, ids=str)
def test_the_card_does_not_copy_the_pool(step):
    memory = compiled("auto").lower(*model_shapes(*step, pages=32_768)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 100


def of_sizes(size, page_size):
    pool = np.ones((3, 2, page_size, size), np.float32)
    return {"q": np.ones((1, 2, 4, size), np.float32), "keys": pool, "values": pool}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones((1, 4, 64))}, r"\[B, T, Hq, D\]"),
        ({"table": np.ones((1, 0), int)}, "none empty"),
        ({"q": np.ones((1, 2, 3, 64))}, "3 query heads"),
        ({"values": np.ones((3, 2, 8, 64))}, "do not fit"),
        ({"table": np.ones((2, 2), int)}, "do not fit"),
        ({"counts": np.ones(2, int)}, "do not fit"),
        ({"starts": np.ones(1)}, "must be integers"),
        ({"q": np.ones((1, 2, 4, 64), jnp.bfloat16)}, "share a dtype"),
        ({"backend": "cuda"}, "unknown backend"),
        ({"backend": "gpu"}, "takes bfloat16"),
        ({"backend": "tpu"}, "multiples of 128; got heads of 64"),
        ({"backend": "gpu", **of_sizes(64, 16)}, "multiples of 64.*pages of 16"),
        ({"backend": "gpu", **of_sizes(320, 64)}, "at most 256; got heads of 320"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    indices = {"table": np.ones((1, 2), int), "starts": np.ones(1, int), "counts": np.ones(1, int)}
    with pytest.raises(ValueError, match=message):
        paged_attention(**(of_sizes(64, 64) | indices | change))
