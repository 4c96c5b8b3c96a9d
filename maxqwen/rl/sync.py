"""Direct weight sync: cast, unstack and reshard the trainer's weights, then hand them to the engine."""

import jax
from jax.sharding import Mesh, NamedSharding

from maxqwen.engine import Engine
from maxqwen.layers.weight import map_weights, shardings_of, storage_dtype
from maxqwen.mesh import AXES, check_replica_divides
from maxqwen.model import Model


def to_compute_dtype(model: Model) -> Model:
    return map_weights(lambda _, weight: weight[...].astype(storage_dtype(weight, model.execution.dtype)), model)


def staging_mesh(trainer: Mesh, sampler: Mesh) -> Mesh:
    """The sampler's layout on the trainer's devices.

    `jax.device_put` goes through the host unless every shard that it needs exists somewhere in just that shape.
    So the resharding happens here, and whole shards then move from device to device.
    """
    if set(trainer.devices.flat) == set(sampler.devices.flat):
        return Mesh(trainer.devices.reshape(sampler.devices.shape), AXES)
    check_replica_divides(trainer, sampler)
    return Mesh(trainer.devices.reshape(-1, *sampler.devices.shape[1:]), AXES)


class WeightSync:
    def __init__(self, staging: Mesh, engine: Engine) -> None:
        self._engine = engine
        self._layout = shardings_of(engine.shapes)
        self._moves = staging != engine.mesh
        staged = jax.tree.map(lambda sharding: NamedSharding(staging, sharding.spec), self._layout)
        self.program = jax.jit(lambda model: to_compute_dtype(model.unrolled()), out_shardings=staged)

    def __call__(self, model: Model, version: int) -> None:
        # First, so that the two copies never coexist and a failure cannot leave the old one serving.
        self._engine.unload()
        weights = self.program(model)
        if self._moves:
            weights = jax.device_put(weights, self._layout)
        self._engine.load(jax.block_until_ready(weights), version)
