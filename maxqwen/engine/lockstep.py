"""One engine for many hosts. Those with its devices all run the same schedule, over every host's requests."""

from collections.abc import Sequence

import jax

from maxqwen.distributed import hosts
from maxqwen.engine import Completion, Engine, Request


class LockstepEngine:
    """Every host must call `step` equally often. Request ids must equal the host's index, modulo their count."""

    def __init__(self, engine: Engine) -> None:
        self.mesh, self.shapes = engine.mesh, engine.shapes
        self._engine, self._samples_here = engine, hosts.holds(engine.mesh)
        self._new: list[Request] = []
        self.lower, self.unload, self.load = engine.lower, engine.unload, engine.load
        self.checksums = engine.checksums
        self.metrics, self.close = engine.metrics, engine.close

    def submit(self, requests: Sequence[Request]) -> None:
        self._new += requests

    def step(self) -> list[Completion]:
        requests = [request for share in hosts.gather(self._new, "rollout") for request in share]
        self._new, finished = [], []
        if self._samples_here:
            self._engine.submit(sorted(requests, key=lambda request: request.id))
            finished = self._engine.step()
        if self.mesh.size < jax.device_count():
            finished = hosts.from_leader(finished, "rollout", self.mesh)
        return [completion for completion in finished if completion.request_id % hosts.count() == hosts.index()]
