"""FP32 master weights and AdamW. Gradients are summed over any number of batches and divided once."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Lowered

from maxqwen.config.schema import OptimizerConfig
from maxqwen.distributed.mesh import lower, put
from maxqwen.errors import RunError
from maxqwen.layers import lora
from maxqwen.layers.weight import MATRICES, map_weights, named_weights, shardings_of, with_weights
from maxqwen.model import Model

# (model, batch) -> (the batch's summed loss, (more sums by name, anything that the caller wants back))
Loss = Callable[[Model, Any], tuple[jax.Array, tuple[dict[str, jax.Array], Any]]]

# Programs take these, since the device would wait while Python walks a model's modules.
Weights = dict[str, jax.Array]


class Gradient(NamedTuple):
    total: Weights
    sums: dict[str, np.ndarray]  # over all batches, "loss" among them
    outputs: list[Any]  # one for each batch


class Learner:
    def __init__(self, shapes: Model, mesh: Mesh, loss: Loss, config: OptimizerConfig, total_updates: int) -> None:
        self.mesh = mesh
        self._trained_shapes, self._frozen_shapes = shapes, _ = lora.split(shapes)
        self._shapes = named = named_weights(shapes)
        self.frozen: Model | None = None  # under LoRA, the model with its adapters off
        self._rate = partial(learning_rate, config, total_updates)
        layout, scalar = named_weights(shardings_of(shapes)), NamedSharding(mesh, P())
        moments_layout = optax.ScaleByAdamState(scalar, layout, layout)
        self._zeros = jax.jit(lambda: jax.tree.map(jnp.zeros_like, named), out_shardings=layout)
        self.accumulate_program = jax.jit(
            partial(_accumulate, loss, shapes), donate_argnums=2, out_shardings=(layout, scalar, None)
        )
        self.update_program = jax.jit(
            partial(_update, config, shapes), donate_argnums=(0, 1), out_shardings=(layout, moments_layout, scalar)
        )
        self._count_shape = jax.ShapeDtypeStruct((), jnp.int32, sharding=scalar)

    def lower(self, batch: Any) -> Iterator[tuple[str, Lowered]]:
        """The programs, from shapes alone."""
        shapes, state, number = self._shapes, self.state_shapes(), np.float32(1)
        moments = optax.ScaleByAdamState(state["count"], state["mu"], state["nu"])
        yield "gradient", lower(self.accumulate_program, self.mesh, shapes, self._frozen_shapes, shapes, batch)
        yield "update", lower(self.update_program, self.mesh, shapes, moments, shapes, number, number)

    def start(self, model: Model) -> None:
        """Takes the model over: its buffers are donated to the first update."""
        with jax.set_mesh(self.mesh):
            count = put(np.zeros((), np.int32), NamedSharding(self.mesh, P()))
            self.moments = optax.ScaleByAdamState(count, self._zeros(), self._zeros())
        trained, self.frozen = lora.split(model)
        self._trained = named_weights(trained)

    @property
    def model(self) -> Model:
        return lora.join(with_weights(self._trained_shapes, self._trained), self.frozen)

    def accumulate(self, batches: Iterable[Any]) -> Gradient:
        sums, outputs = [], []
        with jax.set_mesh(self.mesh):
            total = self._zeros()
            for batch in batches:
                total, batch_sums, output = self.accumulate_program(self._trained, self.frozen, total, batch)
                sums.append(batch_sums)
                outputs.append(output)
        self.moments.count.copy_to_host_async()  # for `update`
        # Waiting here raises a failed pass's error before an update can consume the weights.
        added = jax.tree.map(lambda *parts: np.sum(parts, axis=0, dtype=np.float64), *jax.device_get(sums))
        return Gradient(total, added, outputs)

    def update(self, gradient: Gradient, count: float) -> dict[str, float]:
        """One step on the summed loss over `count`."""
        rate = self._rate(int(self.moments.count))
        with jax.set_mesh(self.mesh):
            self._trained, self.moments, norm = self.update_program(
                self._trained, self.moments, gradient.total, np.float32(count), np.float32(rate)
            )
        if not np.isfinite(norm):
            raise RunError(
                f"the gradient's norm is {norm}, so the run stops without this update. Lower "
                "optimizer.learning_rate; if the weights have already diverged, also move the newest checkpoint away"
            )
        return {"loss": float(gradient.sums["loss"] / count), "grad_norm": float(norm), "learning_rate": rate}

    # What a checkpoint holds: plain dictionaries, so that the format does not follow optax's or flax's classes.
    def state_shapes(self) -> dict[str, Any]:
        return {"weights": self._shapes, "mu": self._shapes, "nu": self._shapes, "count": self._count_shape}

    def state(self) -> dict[str, Any]:
        return {"weights": self._trained, **self.moments._asdict()}

    def restore(self, state: dict[str, Any], first: Model | None = None) -> None:
        """A checkpoint holds only what trains. Under LoRA, the rest comes from the `first` model."""
        self.frozen = lora.split(first)[1]
        self._trained = state["weights"]
        self.moments = optax.ScaleByAdamState(state["count"], state["mu"], state["nu"])


def learning_rate(config: OptimizerConfig, total_updates: int, done: int) -> float:
    """The rate of the update that follows `done` others. It is never 0, which would waste a step's samples."""
    warmup = int(config.warmup_fraction * total_updates)
    if done < warmup:
        return config.learning_rate * (done + 1) / warmup
    if config.schedule == "constant":
        return config.learning_rate
    return float(config.learning_rate * (1 + np.cos(np.pi * (done - warmup) / (total_updates - warmup))) / 2)


def _accumulate(
    loss: Loss, shapes: Model, trained: Weights, frozen: Model | None, total: Weights, batch: Any
) -> tuple[Weights, dict[str, jax.Array], Any]:
    def of_trained(trained: Weights) -> Any:
        return loss(lora.join(with_weights(shapes, trained), frozen), batch)

    (value, (sums, output)), gradient = jax.value_and_grad(of_trained, has_aux=True)(trained)
    return jax.tree.map(jnp.add, total, gradient), sums | {"loss": value}, output


def _update(
    config: OptimizerConfig,
    shapes: Model,
    trained: Weights,
    moments: optax.ScaleByAdamState,
    total: Weights,
    count: jax.Array,
    rate: jax.Array,
) -> tuple[Weights, optax.OptState, jax.Array]:
    norm = optax.tree.norm(total) / count
    gradient = optax.tree.scale(jnp.minimum(1, config.max_grad_norm / norm) / count, total)
    direction, new_moments = optax.scale_by_adam(config.beta1, config.beta2).update(gradient, moments)

    def step(name: str, weight: nnx.Param) -> jax.Array:
        decay = config.weight_decay if weight.kind in MATRICES else 0
        return trained[name] - rate * (direction[name] + decay * trained[name])

    # A gradient that is not finite changes nothing, so that the state before it can still be saved.
    updated = named_weights(map_weights(step, shapes)), new_moments
    return *jax.tree.map(partial(jnp.where, jnp.isfinite(norm)), updated, (trained, moments)), norm
