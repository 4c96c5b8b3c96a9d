"""The optimiser: AdamW as the settings describe it, or any optax transformation, and how its state is stored."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from maxqwen.config.schema import OptimizerConfig
from maxqwen.errors import UserError
from maxqwen.layers.weight import MATRICES, map_weights, named_weights
from maxqwen.model import Model


class Optimizer(NamedTuple):
    """An update adds `transformation`'s result to the weights, times minus the learning rate if there is one here."""

    transformation: optax.GradientTransformation
    max_grad_norm: float
    # The peak is an argument of the compiled update, so that another rate needs no new program.
    peak_rate: float | None = None
    schedule: optax.Schedule = optax.constant_schedule(1.0)


def checked_optimizer(given: Any) -> optax.GradientTransformation | None:
    """Refuses what is neither None nor an optax optimiser."""
    if given is not None and not (hasattr(given, "init") and hasattr(given, "update")):
        raise UserError(f"optimizer must be an optax optimiser, such as optax.lion(1e-5), not {given!r}")
    return given


def state_copies(given: optax.GradientTransformation, trained: Model) -> float:
    """The size of the optimiser's state, as a multiple of that of the FP32 weights which train."""
    weights = {name: jax.ShapeDtypeStruct(x.shape, jnp.float32) for name, x in named_weights(trained).items()}
    state = jax.tree.leaves(jax.eval_shape(given.init, weights))
    return sum(x.size * x.dtype.itemsize for x in state) / sum(4 * x.size for x in weights.values())


def make_optimizer(
    config: OptimizerConfig, shapes: Model, updates: int, given: optax.GradientTransformation | None = None
) -> Optimizer:
    """The optimiser for a run of that many updates. One that is `given` takes only the clipping from `config`."""
    if given is not None:
        return Optimizer(given, config.max_grad_norm)
    decays = named_weights(map_weights(lambda _, weight: weight.kind in MATRICES, shapes))
    adamw = optax.chain(
        optax.scale_by_adam(config.beta1, config.beta2),
        optax.add_decayed_weights(config.weight_decay, lambda weights: {name: decays[name] for name in weights}),
    )
    return Optimizer(adamw, config.max_grad_norm, config.learning_rate, rate_schedule(config, updates))


def rate_schedule(config: OptimizerConfig, updates: int) -> optax.Schedule:
    """The share of the peak rate, by the number of updates made. It starts above 0, which would waste a step."""
    warmup = int(config.warmup_fraction * updates)
    rest = optax.constant_schedule(1.0)
    if config.schedule == "cosine":
        rest = optax.cosine_decay_schedule(1.0, max(1, updates - warmup))
    if not warmup:
        return rest
    return optax.join_schedules([optax.linear_schedule(1 / warmup, 1.0, warmup - 1), rest], [warmup])


def stored_state(optimizer: Optimizer, state: optax.OptState) -> dict[str, Any]:
    """The state as plain dictionaries of 32-bit arrays, so that checkpoints do not follow optax's classes."""
    if optimizer.peak_rate is not None:
        return {"mu": state[0].mu, "nu": state[0].nu}
    leaves = {_name(path): _widened(leaf) for path, leaf in jax.tree.leaves_with_path(state)}
    return {"optimizer": leaves} if leaves else {}


def restored_state(optimizer: Optimizer, shapes: optax.OptState, stored: dict[str, Any]) -> optax.OptState:
    """Undoes `stored_state`. `stored` also has the `weights` and the `count` of updates."""
    if optimizer.peak_rate is not None:
        return optax.ScaleByAdamState(stored["count"], stored["mu"], stored["nu"]), *shapes[1:]

    # `optax.inject_hyperparams` keeps settings such as the rate in its state, where the stored ones would win.
    def settings_in(state: optax.OptState) -> dict[str, Any]:
        named = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
        return {name: leaf for name, leaf in named.items() if "hyperparams" in name.split(".")}

    leaves = dict(stored.get("optimizer", {}))
    if layout := {name: shape.sharding for name, shape in settings_in(shapes).items()}:
        first = jax.jit(lambda weights: settings_in(optimizer.transformation.init(weights)), out_shardings=layout)
        leaves |= first(stored["weights"])
    return jax.tree.map_with_path(lambda path, shape: _narrowed(leaves[_name(path)], shape), shapes)


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "state"


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _widened(array: jax.Array) -> jax.Array:
    if _is_key(array):
        return jax.random.key_data(array)
    return array if array.dtype.itemsize == 4 else array.astype(jnp.float32)


def _narrowed(array: jax.Array, shape: jax.ShapeDtypeStruct) -> jax.Array:
    if _is_key(shape):
        return jax.random.wrap_key_data(array, dtype=shape.dtype)
    return array if array.dtype == shape.dtype else array.astype(shape.dtype)
