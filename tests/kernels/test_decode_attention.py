"""Every backend against float64 attention over each sequence's live positions."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from kernels_pallas.decode_attention import decode_attention
from tests.kernels import backends
from tests.kernels.backends import INTERPRETED_GPU, ON_CARD, ON_CHIP, shaped, slow
from tests.tpu_topology import CHIPS, compile_for, tpu_mesh

TOLERANCE = {"float32": 1e-5, "bfloat16": 1e-2}
DEVICES = [*ON_CARD, *ON_CHIP]
BACKENDS = [("xla", "float32"), ("xla", "bfloat16"), ("tpu", "float32"), ("tpu", "bfloat16"), INTERPRETED_GPU, *DEVICES]
ONE_DTYPE_EACH = [("xla", "float32"), ("tpu", "bfloat16"), slow(*INTERPRETED_GPU), *DEVICES]
EDGES = [0, 1, 63, 64, 65, 256, 257, 0, 328]


@cache
def compiled(backend):
    return jax.jit(partial(decode_attention, backend=backend))


def oracle(q, keys, values, lengths):
    out = np.zeros_like(q)
    for b, head in np.ndindex(q.shape[:2]):
        if lengths[b]:
            live = b, head * keys.shape[1] // q.shape[1], slice(lengths[b])
            scores = keys[live] @ q[b, head] / np.sqrt(q.shape[2])
            weights = np.exp(scores - scores.max())
            out[b, head] = weights @ values[live] / weights.sum()
    return out


def check(run, dtype, lengths, capacity, heads=(8, 2), size=256, sharpness=1):
    """Dead positions hold NaN. Each sequence is judged alone, because a long one's output is far smaller."""
    cache_shape = len(lengths), heads[1], capacity, size
    q, keys, values = backends.random_arrays(dtype, (len(lengths), heads[0], size), cache_shape, cache_shape)
    q *= sharpness
    for b, length in enumerate(lengths):
        keys[b, :, length:] = values[b, :, length:] = np.nan
    actual = run(*(jnp.asarray(x, dtype) for x in (q, keys, values)), np.asarray(lengths, np.int32))
    backends.assert_close(np.asarray(actual), oracle(q, keys, values, lengths), dtype, TOLERANCE)


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
def test_lengths_at_block_edges(backend, dtype):
    check(compiled(backend), dtype, EDGES, 328)


@pytest.mark.parametrize(("backend", "dtype"), ONE_DTYPE_EACH)
def test_scores_whose_exponentials_overflow(backend, dtype):
    check(compiled(backend), dtype, EDGES, 328, sharpness=32 if dtype == "float32" else 64)


@pytest.mark.parametrize(("backend", "dtype"), ONE_DTYPE_EACH)
def test_all_sequences_empty(backend, dtype):
    check(compiled(backend), dtype, [0] * len(EDGES), 328)


@pytest.mark.parametrize(("backend", "dtype"), ONE_DTYPE_EACH)
@pytest.mark.parametrize(("capacity", "heads", "size"), [(5, (4, 2), 32), (77, (9, 3), 64), (90, (12, 1), 24)])
def test_odd_sizes(capacity, heads, size, backend, dtype):
    check(compiled(backend), dtype, [capacity, 2, 0], capacity, heads, size)


@pytest.mark.parametrize(("backend", "dtype"), [slow("tpu", "bfloat16"), slow(*INTERPRETED_GPU), ON_CARD[0], *ON_CHIP])
@pytest.mark.parametrize(("heads", "size"), [((16, 8), 128), ((16, 2), 256), ((24, 4), 256), ((4, 1), 256)])
def test_released_head_shapes(heads, size, backend, dtype):
    check(compiled(backend), dtype, [1000, 130], 1024, heads, size)


@pytest.mark.parametrize(("backend", "dtype"), [ON_CARD[0], *ON_CHIP])
def test_a_full_batch(backend, dtype):
    check(compiled(backend), dtype, np.random.default_rng(0).integers(0, 321, 256), 320)


@pytest.mark.parametrize(
    ("backend", "interpreter"),
    [
        ("gpu", partial(plgpu.force_gpu_interpret_mode, plgpu.InterpretGPUParams(detect_races=True))),
        ("tpu", partial(pltpu.force_tpu_interpret_mode, pltpu.InterpretParams(detect_races=True))),
    ],
    ids=["gpu", "tpu"],
)
def test_a_few_long_sequences_without_races(backend, interpreter, capsys):
    """Hopper splits each between several blocks of threads. Unwritten memory holds NaN here."""
    with interpreter():
        check(compiled(backend), "bfloat16", [790, 3, 0], 800, heads=(4, 1))
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.mark.parametrize(("backend", "dtype"), [("xla", "float32"), ("tpu", "bfloat16"), *DEVICES])
def test_inside_shard_map_checkpoint_and_scan(backend, dtype):
    check(jax.jit(backends.as_in_a_model(partial(decode_attention, backend=backend))), dtype, [70, 3], 72, size=64)


def model_shapes(batch, capacity, heads=(16, 2), size=256, dtype="bfloat16"):
    cache_shape = shaped(batch, heads[1], capacity, size, dtype=dtype)
    return shaped(batch, heads[0], size, dtype=dtype), cache_shape, cache_shape, shaped(batch, dtype="int32")


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "shapes",
    [(256, 2048), slow((256, 2048, (16, 2), 256, "float32")), slow((64, 1000, (4, 1))), slow((64, 1024, (16, 8), 128))],
    ids=str,
)
def test_compiles_for_tpu_without_copying_the_cache(shapes, chip):
    program = compile_for(tpu_mesh(chip), decode_attention, *model_shapes(*shapes))
    memory = program.memory_analysis()
    assert "tpu_custom_call" in program.as_text()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 10


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("shapes", [(3, 5, (4, 2), 32), (3, 777, (9, 3), 64)], ids=str)
def test_odd_sizes_compile_for_tpu(shapes, chip):
    assert "tpu_custom_call" in compile_for(tpu_mesh(chip), decode_attention, *model_shapes(*shapes)).as_text()


@pytest.mark.parametrize("shapes", [(256, 2048), (1, 32_768), (3, 5, (4, 2), 32)], ids=str)
def test_lowers_for_hopper(shapes):
    assert "custom_call @mosaic_gpu" in backends.lower_for_hopper(decode_attention, *model_shapes(*shapes))


@pytest.mark.gpu
def test_the_card_does_not_copy_the_cache():
    memory = compiled("auto").lower(*model_shapes(256, 2048)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 100


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": jnp.ones((1, 1, 4, 8))}, r"\[B, Hq, D\]"),
        ({"q": jnp.ones((1, 3, 8))}, "3 query heads"),
        ({"values": jnp.ones((1, 2, 4, 8))}, "do not fit"),
        ({"lengths": jnp.ones(2, int)}, "do not fit"),
        ({"q": jnp.ones((1, 4, 8), jnp.bfloat16)}, "share a dtype"),
        ({"backend": "cuda"}, "unknown backend"),
        ({"backend": "gpu"}, "takes bfloat16"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    stored = jnp.ones((1, 2, 5, 8))
    arguments = {"q": jnp.ones((1, 4, 8)), "keys": stored, "values": stored, "lengths": jnp.ones(1, int)}
    with pytest.raises(ValueError, match=message):
        decode_attention(**(arguments | change))
