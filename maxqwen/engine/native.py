"""The native rollout engine: continuous batching over a fixed number of slots."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from jax.sharding import Mesh
from jax.stages import Lowered

from maxqwen.config.architecture import Architecture
from maxqwen.distributed.mesh import SAMPLER_RULES, pad_to_batch_shards
from maxqwen.engine import Capacity, Completion, Request
from maxqwen.engine.checks import WeightCheck, check_finite, check_request
from maxqwen.engine.checksums import Checksummer, Checksums
from maxqwen.engine.runner import BURST, Arrays, Runner
from maxqwen.engine.scheduler import Scheduler
from maxqwen.errors import RunError
from maxqwen.layers.weight import named_weights, place
from maxqwen.model import Execution, Model


def sampler_shapes(architecture: Architecture, execution: Execution, mesh: Mesh) -> Model:
    """The shapes of the model that an engine samples from: unrolled, on `mesh`, and in the compute dtype."""
    return place(Model(architecture, execution, scanned=False), mesh, SAMPLER_RULES, execution.dtype)


class NativeEngine:
    """maxqwen's own `Engine`: a scheduler on the host, and a runner on the devices."""

    loads_midway = False

    def __init__(
        self,
        architecture: Architecture,
        execution: Execution,
        mesh: Mesh,
        capacity: Capacity,
        stop_ids: tuple[int, ...],
        decode: Callable[[Sequence[int]], str],
    ) -> None:
        self.shapes = sampler_shapes(architecture, execution, mesh)
        self.mesh = mesh
        self.capacity = replace(capacity, slots=pad_to_batch_shards(capacity.slots, mesh, "rollout.slots"))
        self.runner = Runner(self.shapes, mesh, self.capacity, stop_ids)
        self._scheduler = Scheduler(self.capacity.slots, stop_ids, decode)
        self._check = WeightCheck(self.shapes)
        self._checksummer = Checksummer(lambda arrays: dict(zip(named_weights(self.shapes), arrays, strict=True)))
        self._weights: Model | None = None
        self._arrays: Arrays = []
        self._version = -1

    @property
    def loaded(self) -> tuple[Model, int]:
        """The weights and their version."""
        if self._weights is None:
            raise RunError("the sampler has no weights: a sync was skipped or failed")
        return self._weights, self._version

    def lower(self) -> Iterator[tuple[str, Lowered]]:
        """The decode, prefill and fork programs, ready to compile."""
        return self.runner.lower(self._scheduler.table())

    def unload(self) -> None:
        """Frees the weights. It is an error while a sequence is running."""
        if self._scheduler.running:
            raise RunError("the sampler's weights cannot change while it holds caches that the old ones filled")
        self._weights = None
        self._arrays = []

    def load(self, weights: Model, version: int) -> None:
        """Checks the weights against `shapes`, and samples from them from now on."""
        self.unload()
        self._arrays = self._check(weights)
        self._weights = weights
        self._version = version

    def checksums(self) -> list[Checksums]:
        """The checksums of the loaded weights, once for each of this host's devices in the mesh."""
        return self._checksummer(self._arrays) if self.mesh.local_devices else []

    def submit(self, requests: Sequence[Request]) -> None:
        """Queues the requests, or none of them if one is invalid."""
        for request in requests:
            check_request(request, self.capacity, self.shapes.architecture.vocab_size)
        for request in requests:
            self._scheduler.submit(request)

    def cancel(self, request_id: int) -> None:
        """Frees the request's slots. What had not finished is never returned."""
        self._scheduler.cancel(request_id)

    def running(self) -> list[Completion]:
        """The unfinished completions, which the next step extends in place."""
        return [completion for _, completion in self._scheduler.running.values()]

    def step(self, most_tokens: int = BURST) -> list[Completion]:
        """Prefills the requests that fit, decodes up to `most_tokens` for each slot, and returns what finished.

        A lower `most_tokens` shows the same tokens sooner, with more visits to the host. It may be rounded up.
        """
        _, version = self.loaded
        while admitted := self._scheduler.admit(self.runner.prefill_rows, version):
            # A prompt's last token is the first input of decoding, so that prefill needs no logits.
            prompts = [np.asarray(request.prompt[:-1]) for request, _ in admitted]
            slots = [slots for _, slots in admitted]
            if (experts := self.runner.prefill(self._arrays, prompts, slots)) is not None:
                for row, prompt in enumerate(prompts):
                    self._scheduler.record_prompt(slots[row], experts[row, : len(prompt)])
        if not self._scheduler.running:
            return []
        finished = self._scheduler.record(*self.runner.decode(self._arrays, self._scheduler.table(), most_tokens))
        check_finite(finished, version)
        return finished

    def metrics(self) -> dict[str, float]:
        """It has no metrics of its own."""
        return {}

    def close(self) -> None:
        """Does nothing, since the engine holds only arrays."""
