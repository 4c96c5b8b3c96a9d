"""Direct weight sync: cast, unstack and reshard the trainer's weights, into the form that the engine takes."""

from functools import lru_cache, partial
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from maxqwen.distributed import hosts
from maxqwen.distributed.mesh import AXES, check_replica_divides, view_on
from maxqwen.engine import Engine
from maxqwen.engine.checksums import Checksummer, Checksums, check_same_weights
from maxqwen.layers import lora
from maxqwen.layers.weight import map_weights, named_weights, shardings_of, storage_dtype
from maxqwen.model import Model


def to_compute_dtype(model: Model) -> Model:
    """The weights, rounded as the sampler stores them."""
    return map_weights(lambda _, weight: weight[...].astype(storage_dtype(weight, model.execution.dtype)), model)


def snapshot(model: Model) -> Model:
    """A rounded copy of what trains, which outlasts updates. It shares the frozen weights."""
    trained, frozen = lora.split(model)
    shardings, structure = jax.tree.flatten(shardings_of(trained))
    return lora.join(_rounding_program(structure, tuple(shardings))(trained), frozen)


@lru_cache(maxsize=4)
def _rounding_program(structure: Any, shardings: tuple[NamedSharding, ...]) -> Any:
    return jax.jit(to_compute_dtype, out_shardings=structure.unflatten(shardings))


def _as_sampled(model: Model) -> dict[str, jax.Array]:
    return named_weights(to_compute_dtype(model.unrolled()))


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
    """Moves weights from the trainer's layout to an engine's, by way of the `staging` mesh."""

    def __init__(self, staging: Mesh, engine: Engine, *, is_remote: bool = False) -> None:
        self._is_remote = is_remote
        self._engine = engine
        self._staging = staging
        self._shapes, self._frozen_shapes = lora.split(engine.shapes)
        self._frozen: Model | None = None
        self.program = self._program_for(self._shapes)
        self._trainers_checksums = Checksummer(_as_sampled)
        self._prepared_checksums = Checksummer(named_weights)
        self._frozen_checksums: Checksums | None = None

    def _program_for(self, shapes: Model) -> Any:
        staged = jax.tree.map(lambda shape: NamedSharding(self._staging, shape.sharding.spec), shapes)
        return jax.jit(lambda model: to_compute_dtype(model.unrolled()), out_shardings=staged)

    def reload(self, model: Model, version: int) -> None:
        """For a loop without `Rollouts`, such as Tunix's: replaces the engine's weights, and checks them."""
        # First, so that the two copies never coexist and a failure cannot leave the old one serving.
        self._engine.unload()
        self._engine.load(self.prepare(model), version)
        check_same_weights(self._engine.checksums(), self.checksums(model), version)

    def checksums(self, model: Model | None) -> Checksums:
        """What the sampler's weights must give. They come from the trainer's own, and not from `prepare`'s copy."""
        if model is None:
            return hosts.from_leader(None)
        trained, frozen = lora.split(model)
        if self._frozen_checksums is None:
            self._frozen_checksums = {} if frozen is None else Checksummer(_as_sampled)(frozen)[0]
        return hosts.from_leader(self._frozen_checksums | self._trainers_checksums(trained)[0])

    def prepare_with_checksums(self, model: Model | None, version: int) -> tuple[Model, Checksums]:
        """The weights for the engine, and what they must give there. A server's are checked now, before they leave."""
        weights = self.prepare(model)
        checksums = self.checksums(model)
        if self._is_remote:
            check_same_weights(self._prepared_checksums(weights), checksums, version)
        return weights, checksums

    def prepare(self, model: Model | None) -> Model:
        """The weights as the engine takes them. A host that only samples has no model to give.

        Under LoRA only the adapters move. Frozen weights move once, and on a shared mesh not at all.
        """
        trained, frozen = (None, None) if model is None else lora.split(model)
        if self._frozen_shapes is not None and self._frozen is None:
            shared = frozen is not None and self._engine.mesh == frozen.head.sharding.mesh  # type: ignore[attr-defined]
            program = self._program_for(self._frozen_shapes)
            self._frozen = frozen if shared else self._move(program, frozen, self._frozen_shapes)
        return lora.join(self._move(self.program, trained, self._shapes), self._frozen)

    def _move(self, program: Any, model: Model | None, shapes: Model) -> Model:
        mesh = self._engine.mesh
        weights = shapes if model is None else program(model)
        if hosts.count() > 1 and mesh.size < jax.device_count():
            # A receive that is posted early would hold up the sampler's devices.
            hosts.gather(jax.block_until_ready(weights) is None)
            weights = self._to_other_hosts(weights, shapes)
        elif self._staging != mesh:
            # Meshes on the same chips may order them differently, and the staged copy must not stay beside the new.
            same_devices = set(mesh.devices.flat) == set(self._staging.devices.flat)
            weights = jax.device_put(weights, shardings_of(shapes), donate=same_devices)
        return jax.block_until_ready(weights)

    def _to_other_hosts(self, staged: Model, shapes: Model) -> Model:
        """Between hosts, jax moves only between meshes of one shape. So each takes as many replicas as both have."""
        sources = self._staging.devices
        targets = self._engine.mesh.devices
        parts = []
        for first in range(0, len(targets), len(sources)):
            target = Mesh(targets[first : first + len(sources)], AXES)
            source = Mesh(sources[: len(target.devices)], AXES)
            sent = jax.tree.map(partial(view_on, source), shapes, staged)
            layout = jax.tree.map(lambda shape, mesh=target: NamedSharding(mesh, shape.sharding.spec), shapes)
            parts.append(jax.device_put(sent, layout))
        return jax.tree.map(partial(view_on, self._engine.mesh), shapes, *parts)
