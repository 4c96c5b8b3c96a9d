"""Direct weight sync: cast, unstack and reshard the trainer's weights, then hand them to the engine."""

import jax
from jax.sharding import Mesh, NamedSharding

from maxqwen import hosts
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
        self._engine, self._staging = engine, staging
        staged = jax.tree.map(lambda shape: NamedSharding(staging, shape.sharding.spec), engine.shapes)
        self.program = jax.jit(lambda model: to_compute_dtype(model.unrolled()), out_shardings=staged)

    def __call__(self, model: Model, version: int) -> None:
        # First, so that the two copies never coexist and a failure cannot leave the old one serving.
        self._engine.unload()
        self._engine.load(self.prepare(model), version)

    def prepare(self, model: Model | None) -> Model:
        """The weights as the engine takes them. A host that only samples has no model to give."""
        shapes, mesh = self._engine.shapes, self._engine.mesh
        weights = shapes if model is None else self.program(model)
        if hosts.count() > 1 and mesh.size < jax.device_count():
            # A receive that is posted early would hold up the sampler's devices.
            hosts.gather(jax.block_until_ready(weights) is None)
            weights = self._to_other_hosts(weights)
        elif self._staging != mesh:
            weights = jax.device_put(weights, shardings_of(shapes))
        return jax.block_until_ready(weights)

    def _to_other_hosts(self, staged: Model) -> Model:
        """Between hosts, jax moves only between meshes of one shape. So each takes as many replicas as both have."""
        shapes, sources, targets = self._engine.shapes, self._staging.devices, self._engine.mesh.devices
        parts = []
        for first in range(0, len(targets), len(sources)):
            target = Mesh(targets[first : first + len(sources)], AXES)
            source = Mesh(sources[: len(target.devices)], AXES)
            sent = jax.tree.map(lambda shape, x, mesh=source: _on(mesh, shape, x), shapes, staged)
            layout = jax.tree.map(lambda shape, mesh=target: NamedSharding(mesh, shape.sharding.spec), shapes)
            parts.append(jax.device_put(sent, layout))
        return jax.tree.map(lambda shape, *arrays: _on(self._engine.mesh, shape, *arrays), shapes, *parts)


def _on(mesh: Mesh, shape: jax.ShapeDtypeStruct, *arrays: jax.Array) -> jax.Array:
    """The array on `mesh` that is made of the shards which these arrays already have there."""
    shards = {s.device: s.data for array in arrays for s in getattr(array, "addressable_shards", ())}
    here = [shards[device] for device in mesh.local_devices]
    sharding = NamedSharding(mesh, shape.sharding.spec)  # type: ignore[attr-defined]
    return jax.make_array_from_single_device_arrays(shape.shape, sharding, here, dtype=shape.dtype)
