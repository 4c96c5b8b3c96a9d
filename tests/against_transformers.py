"""Comparisons with what transformers computed, for the stored goldens and for freshly made ones."""

import jax
import numpy as np
import optax

import maxqwen
from maxqwen.layers.weight import named_weights
from maxqwen.weights.names import name_table
from tests.models import error, golden


def check_logits(root, name):
    model, expected = maxqwen.load_model(root / name), golden(name, root)
    assert error(model.logits(expected["tokens"]), expected["logits"]) < 1e-4
    if "positions" in expected:
        assert error(expected["logits"], expected["logits_at_positions"]) > 1e-2
        logits = model.logits(expected["tokens"], positions=expected["positions"])
        assert error(logits, expected["logits_at_positions"]) < 1e-4


def check_gradients(root, name):
    model, expected = maxqwen.load_model(root / name), golden(name, root)
    tokens = expected["tokens"]

    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model.logits(tokens)[0, :-1], tokens[0, 1:]).mean()

    gradient = named_weights(jax.device_get(jax.jit(jax.grad(loss))(model)))
    wanted = {key.removeprefix("grad."): value for key, value in expected.items() if key.startswith("grad.")}
    ours = {}
    for entry in name_table(model, wanted):
        ours |= entry.split(gradient[entry.weight] if entry.period is None else gradient[entry.weight][entry.period])
    assert ours.keys() == wanted.keys()
    for key, value in wanted.items():
        assert np.abs(ours[key] - value).max() <= 1e-4 * np.abs(value).max(), key
