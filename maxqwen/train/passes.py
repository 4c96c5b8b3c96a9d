"""Chooses the settings of a training pass that the user has left open: the fastest that fit the device's memory."""

import math
from dataclasses import replace
from typing import Any

from jax.stages import Compiled

from maxqwen.model import Model
from maxqwen.train.activations import estimate_gradient_bytes, estimate_teacher_bytes
from maxqwen.train.memory import bytes_free_for_passes
from maxqwen.train.placement import Placement
from maxqwen.train.workload import Passes, Workload

LEANEST = Passes(rows_per_device=1, remat="full", unroll_layers=False)
# The tokens of a pass on one device. A larger pass is no faster by the token, and the last of a step has more padding.
_DENSE_TOKENS = 8192
_MOE_TOKENS = 16_384  # An expert sees few of them.
_SHARED_TOKENS = 16_384  # Each pass computes again the prefixes that it needs.
# A pass with fewer tokens loses more time than it saves by keeping its activations.
_FEWEST_KEPT_TOKENS = 4096


class PassChooser:
    """Holds the workload with the fastest passes that should fit. An estimate decides, until the compiler corrects it.

    `device` is the memory that jax may use on one device. A CPU always gets the defaults of `Passes`.
    """

    def __init__(self, workload: Workload, model: Model, placement: Placement, platform: str, device: float) -> None:
        self.free_bytes = bytes_free_for_passes(model, workload, placement, platform, device)
        options = [Passes()] if platform == "cpu" else _fastest_first(workload, model, placement, platform)
        workloads = [replace(workload, chosen=passes) for passes in options]
        distinct = {each.passes: each for each in workloads}.values()  # The user's settings make some alike.
        estimates = estimate_gradient_bytes, estimate_teacher_bytes
        self._left = [(each, max(bytes_of(model, each, placement) for bytes_of in estimates)) for each in distinct]
        self._drop_too_large(margin=1)

    @property
    def workload(self) -> Workload:
        """The workload with the current choice."""
        return self._left[0][0]

    @property
    def has_leaner(self) -> bool:
        """Whether there is a choice to fall back to."""
        return len(self._left) > 1

    def falls_back(self, needed: float) -> bool:
        """Takes the working bytes of the compiled pass. If they do not fit, it moves to a leaner choice, if any."""
        if needed <= self.free_bytes or not self.has_leaner:
            return False
        _, estimate = self._left.pop(0)
        # Compiling takes minutes, so the next choice must fit even if its estimate is as far off as this one was.
        self._drop_too_large(margin=needed / estimate)
        return True

    def _drop_too_large(self, margin: float) -> None:
        while self.has_leaner and margin * self._left[0][1] > self.free_bytes:
            del self._left[0]


def working_bytes(program: Compiled) -> int:
    """What a program needs beside its arguments, as the compiler reports it. It is 0 if there is no report."""
    sizes: Any = program.memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes if sizes else 0


def _fastest_first(workload: Workload, model: Model, placement: Placement, platform: str) -> list[Passes]:
    row_tokens = workload.row_length / placement.trainer.shape["context"]
    most_rows = math.ceil((_MOE_TOKENS if model.architecture.moe else _DENSE_TOKENS) / row_tokens)
    shared = Passes(rows_per_device=math.ceil(_SHARED_TOKENS / row_tokens))
    if replace(workload, chosen=shared).shares_prefixes(model.architecture, placement.trainer.abstract_mesh):
        most_rows = shared.rows_per_device
    rows = [most_rows >> halvings for halvings in range(most_rows.bit_length())]
    # On a GPU the loop copies the activations that it keeps. Under LoRA, on any device, it copies the frozen weights.
    has_frozen = model.execution.lora is not None
    unroll = platform == "gpu" or has_frozen
    kept = [Passes(count, "elementwise", unroll) for count in rows if count * row_tokens >= _FEWEST_KEPT_TOKENS]
    return [*kept, *(Passes(count, "full", unroll) for count in rows), LEANEST._replace(unroll_layers=has_frozen)]
