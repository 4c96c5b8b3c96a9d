import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from maxqwen.config.schema import OptimizerConfig
from maxqwen.errors import RunError
from maxqwen.layers.weight import map_weights, named_weights, with_weights
from maxqwen.train.checkpoints import Checkpoints
from maxqwen.train.learner import Learner
from maxqwen.train.optimizer import make_optimizer
from tests.models import assert_weights_close, load, mesh_of, shapes_of


def quadratic(model, target):
    return sum(jnp.square(weight - target).sum() for weight in jax.tree.leaves(model)), ({}, None)


def learner_for(config, updates, loss=quadratic, given=None, mesh=None, **execution):
    mesh = mesh or mesh_of()
    shapes = shapes_of("qwen3", mesh, **execution)
    learner = Learner(shapes, mesh, loss, make_optimizer(config, shapes, updates, given))
    learner.start(load("qwen3", mesh, **execution))
    return learner


def test_updates_equal_optax_adamw_with_clipping():
    config = OptimizerConfig(learning_rate=0.01, beta1=0.8, beta2=0.95, weight_decay=0.3, max_grad_norm=100)
    learner, model = learner_for(config, 4), load("qwen3")
    decays = map_weights(lambda name, _: "norm" not in name, model)
    oracle = optax.chain(
        optax.clip_by_global_norm(100), optax.adamw(0.01, 0.8, 0.95, weight_decay=0.3, mask=lambda _: decays)
    )
    state, norms = jax.jit(oracle.init)(model), []

    @jax.jit
    def oracle_step(model, state, target):
        gradient = jax.grad(lambda model: quadratic(model, target)[0])(model)
        updates, state = oracle.update(gradient, state, model)
        return optax.apply_updates(model, updates), state, optax.tree.norm(gradient)

    for target in (0.1, 5.0, -0.2, -3.0):
        model, state, norm = oracle_step(model, state, target)
        norms.append(learner.update(learner.accumulate([target] * 3), count=3)["grad_norm"])
        assert norms[-1] == pytest.approx(float(norm), rel=1e-5)
    assert min(norms) < 100 < max(norms)
    assert_weights_close(learner.model, model, 1e-5)


def test_small_updates_add_up_under_bfloat16_compute():
    """The goldens' weights are bf16 values, most of whose neighbours are a thousand such steps away."""
    learner = learner_for(OptimizerConfig(learning_rate=1e-6), 100, dtype="bfloat16")
    for _ in range(100):
        learner.update(learner.accumulate([10.0]), count=1)
    moved = learner.model.head - load("qwen3").head
    np.testing.assert_allclose(moved, 1e-4, rtol=0.05)
    assert {array.dtype.name for array in named_weights(learner.model).values()} == {"float32"}


def test_the_schedule_warms_up_then_follows_a_cosine():
    config = OptimizerConfig(learning_rate=2.0, schedule="cosine", warmup_fraction=0.1)
    learner = learner_for(config, 40)
    rates = [learner.update(learner.accumulate([0.0]), count=1)["learning_rate"] for _ in range(40)]
    np.testing.assert_allclose(rates[:4], [0.5, 1, 1.5, 2])
    np.testing.assert_allclose(rates[4:], 1 + np.cos(np.pi * np.arange(36) / 36), atol=1e-6)


def test_a_gradient_that_is_not_finite_stops_the_run():
    learner = learner_for(OptimizerConfig(), 1)
    with pytest.raises(RunError, match="norm is nan"):
        learner.update(learner.accumulate([np.nan]), count=1)


def test_a_pass_that_fails_on_the_device_leaves_the_weights_to_be_saved():
    """jax reports such a failure only when a result is awaited. By then no update may have consumed the weights."""

    def failing(model, target):
        petabyte = jnp.full((2**24, 2**24), target) + jnp.arange(2**24)
        return quadratic(model, jnp.sort(petabyte).sum())

    learner = learner_for(OptimizerConfig(), 1, failing)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory"):
        learner.update(learner.accumulate([1.0]), count=1)
    assert_weights_close(learner.model, load("qwen3"), 1e-9)


OPTIMISERS = {
    "no state": optax.sgd(0.01),
    "a bf16 state": optax.lion(0.01, mu_dtype=jnp.bfloat16),
    "a factored state": optax.adafactor(0.01, min_dim_size_to_factor=8),
    "a schedule and a random key": optax.chain(
        optax.add_noise(1, 0.5, key=0), optax.adam(optax.linear_schedule(1, 0, 9))
    ),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_any_optax_optimiser_gives_its_own_updates_across_a_checkpoint_and_a_new_mesh(tmp_path, name):
    oracle, config = OPTIMISERS[name], OptimizerConfig(max_grad_norm=1e9)
    weights = named_weights(load("qwen3"))

    @jax.jit
    def two_steps(weights):
        state = oracle.init(weights)
        for target in (0.1, -3.0):
            updates, state = oracle.update({n: 2 * (w - target) for n, w in weights.items()}, state, weights)
            weights = optax.apply_updates(weights, updates)
        return weights

    first = learner_for(config, 2, given=oracle)
    assert "learning_rate" not in first.update(first.accumulate([0.1]), count=1)
    Checkpoints(tmp_path).save(1, first.state(), {}, keep=1)
    second = learner_for(config, 2, given=oracle, mesh=mesh_of(fsdp=2))
    second.restore(Checkpoints(tmp_path).restore(1, second.state_shapes()))
    second.update(second.accumulate([-3.0]), count=1)
    assert_weights_close(second.model, with_weights(second.model, two_steps(weights)), 1e-5)
    as_large_as_the_head = [x for x in jax.tree.leaves(second.optimizer_state) if x.shape == second.model.head.shape]
    assert all(x.sharding == second.model.head.sharding for x in as_large_as_the_head)


def test_an_injected_rate_is_the_new_one_after_a_restore():
    def injected(rate):
        return learner_for(OptimizerConfig(), 2, given=optax.inject_hyperparams(optax.adam)(rate))

    first, second = injected(1e-2), injected(1e-4)
    first.update(first.accumulate([10.0]), count=1)
    second.restore(first.state())
    before = np.asarray(second.model.head).copy()
    second.update(second.accumulate([10.0]), count=1)
    np.testing.assert_allclose(second.model.head - before, 1e-4, rtol=0.01)
