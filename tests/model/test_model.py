from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maxqwen
from maxqwen.config.architecture import GDN
from maxqwen.data.batch import Layout
from maxqwen.layers.cache import GDNCache
from maxqwen.ops.attention import attend
from tests.against_transformers import check_gradients, check_logits
from tests.models import GOLDENS, MODELS, VOCAB, assert_weights_close, error, golden, load


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_transformers(name):
    check_logits(GOLDENS, name)


@pytest.mark.parametrize("name", ["dense", "moe"])
def test_gradients_equal_transformers(name):
    check_gradients(GOLDENS, name)


class Past(NamedTuple):
    """An attention cache that keeps every token's q, k and v, and attends over all of them again."""

    arrays: tuple = ()
    shares_row = False

    def attend(self, q, k, v, layout, backend):
        arrays = jax.tree.map(lambda *parts: jnp.hstack(parts), self.arrays, (q, k, v)) if self.arrays else (q, k, v)
        return attend(*arrays, jnp.ones(arrays[0].shape[:2], int), 1, backend)[:, -q.shape[1] :], Past(arrays)


@jax.jit
def advance(model, tokens, start, cache):
    layout = Layout(jnp.ones_like(tokens), start + jnp.arange(tokens.shape[1])[None])
    hidden, cache, _ = model(tokens, layout, cache)
    return model.project(hidden), cache


@pytest.mark.parametrize("form", [pytest.param("scanned", marks=pytest.mark.slow), "unrolled"])
def test_the_cache_carries_the_sequence_and_its_state_matters(form):
    model, expected = load("moe"), golden("moe")
    model = model.unrolled() if form == "unrolled" else model
    tokens = expected["tokens"]
    shape = model.architecture
    empty = tuple(GDNCache.empty(shape, 1, "float32") if kind == GDN else Past() for kind in shape.layer_types)
    _, cache = advance(model, tokens[:, :100], 0, empty)
    assert error(advance(model, tokens[:, 100:], 100, cache)[0], expected["logits"][:, 100:]) < 1e-4
    forgetful = tuple(c._replace(state=0 * c.state) if isinstance(c, GDNCache) else c for c in cache)
    # Far past the convolution's reach, so only the recurrent state can make the difference.
    assert error(advance(model, tokens[:, 100:], 100, forgetful)[0][:, 50:], expected["logits"][:, 150:]) > 1e-2


def test_packed_equals_separate_in_outputs_and_gradients():
    model, rng = load("moe"), np.random.default_rng(0)
    lengths = [1, 2, 3, 57, 1, 1, 63, 30]  # edges at 63, 64, 65 and 128
    segments = np.repeat(np.arange(len(lengths)) + 1, lengths)[None]
    tokens, weights = rng.integers(VOCAB, size=segments.shape), rng.normal(size=(*segments.shape, VOCAB))
    live = np.arange(max(lengths)) < np.array(lengths)[:, None]

    def as_rows(packed):
        rows = np.zeros((*live.shape, *packed.shape[2:]), packed.dtype)
        rows[live] = packed[0]
        return rows

    @jax.jit
    def run(model, tokens, segments, weights):
        logits, pull_back = jax.vjp(lambda model: model.logits(tokens, segment_ids=segments), model)
        return logits, pull_back(weights)[0]

    packed, packed_gradient = run(model, tokens, segments, weights)
    separate, separate_gradient = run(model, as_rows(tokens), live.astype(int), as_rows(weights))
    assert error(packed[0], separate[live]) < 1e-4
    assert_weights_close(packed_gradient, separate_gradient)


def test_padding_on_either_side_changes_nothing():
    model, expected = load("moe"), golden("moe")
    pads = [0, 1, 3, 64, 136, 197, 199, 200]
    tokens, segments = np.random.default_rng(0).integers(VOCAB, size=(len(pads), 400)), np.zeros((len(pads), 400), int)
    for row, left in enumerate(pads):
        tokens[row, left : left + 200], segments[row, left : left + 200] = expected["tokens"][0], 7
    logits = np.asarray(model.logits(tokens, segment_ids=segments))
    assert np.isfinite(logits).all()
    assert error(logits[segments > 0].reshape(len(pads), 200, -1), expected["logits"].repeat(len(pads), 0)) < 1e-4


def test_bfloat16_rounds_only_the_matrices():
    model, expected = maxqwen.load_model(GOLDENS / "dense", dtype="bfloat16"), golden("dense")
    mixer = model.layers[0].linear_attn
    assert (mixer.in_proj_qkv.weight.dtype, mixer.A_log.dtype) == (jnp.bfloat16, jnp.float32)
    logits = model.logits(expected["tokens"])
    assert logits.dtype == jnp.float32
    assert 1e-4 < np.linalg.norm(logits - expected["logits"]) / np.linalg.norm(expected["logits"]) < 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": [1, 2]}, r"shape \[B, T\]"),
        ({"tokens": [[1.0]]}, "integers"),
        ({"tokens": [[1, VOCAB]]}, "vocabulary has 96"),
        ({"tokens": [[-1]]}, "vocabulary has 96"),
        ({"tokens": [[1, 2]], "segment_ids": [[1]]}, "segment_ids has shape"),
        ({"tokens": [[1, 2, 3]], "segment_ids": [[1, 0, 1]]}, "must be one run"),
        ({"tokens": [[1, 2]], "positions": [[[0, 1]]] * 2}, "positions has shape"),
    ],
)
def test_bad_inputs_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        load("qwen3").logits(**arguments)
