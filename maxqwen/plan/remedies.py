"""Searches for settings, and for a larger slice, with which a run would fit. Each is checked by the estimate."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from maxqwen.errors import UserError
from maxqwen.model import Model
from maxqwen.plan.activations import estimate_working_bytes
from maxqwen.plan.footprint import footprints
from maxqwen.plan.layout import lay_out
from maxqwen.plan.targets import Target, sizes_of
from maxqwen.train.memory import USABLE_FRACTION, total_bytes
from maxqwen.train.passes import LEANEST
from maxqwen.train.workload import Workload

Settings = dict[str, Any]  # by dotted key


def find_remedies(workload: Workload, model: Model, target: Target, margin: float = 1) -> list[str]:
    """Arguments to add to the command. Estimates are multiplied by `margin`."""
    here = fitting_settings(workload, model, target, margin)
    remedies = [as_arguments(here)] if here else []
    for size in (size for size in sizes_of(target.chip) if size.chips > target.chips):
        if (there := fitting_settings(workload, model, size, margin)) is not None:
            return [*remedies, f"{as_arguments(there)} --target {size.name}".strip()]
    return remedies


def fitting_settings(workload: Workload, model: Model, target: Target, margin: float = 1) -> Settings | None:
    """Takes the change that helps most until the run fits. None of them changes what is learned."""
    limit = USABLE_FRACTION * target.chip.hbm_bytes
    needs = total_bytes(model, workload)
    if needs.total() - needs["caches"] > limit * target.chips:
        return None

    def changed(settings: Settings) -> Workload:
        return replace(_changed(workload, settings), chosen=LEANEST)

    def excess(settings: Settings) -> float:
        try:
            layout = lay_out(changed(settings), model, target)
        except UserError:
            return float("inf")
        roles = footprints(layout, estimate_working_bytes(layout))
        return sum(max(0, margin * footprint.total - limit) for footprint in roles.values())

    chosen: Settings = {}
    least = excess(chosen)
    while least:
        trials = [chosen | change for change in _changes(changed(chosen), model, target.chips)]
        # Of the trials that fit, the first is the mildest.
        lowest, index = min((excess(trial), index) for index, trial in enumerate(trials))
        if lowest >= least:
            return None
        chosen = trials[index]
        least = lowest
    for key in list(chosen):
        if not excess(without := {other: value for other, value in chosen.items() if other != key}):
            chosen = without
    return chosen


def as_arguments(settings: Settings) -> str:
    """The settings as they are typed on a command line."""
    return " ".join(f"{key}={str(value).lower()}" for key, value in settings.items())


def _changes(workload: Workload, model: Model, chips: int) -> Iterator[Settings]:
    def mesh(key: str, rest: str, **sizes: int) -> Settings:
        sizes = {"data": 1, "fsdp": 1, "expert": 1, "tensor": 1, rest: -1} | sizes
        return {f"{key}.{axis}": size for axis, size in sizes.items()}

    powers = [2**power for power in range(min(chips, 64).bit_length())]
    expert_sizes = powers if model.architecture.moe else [1]
    needs = workload.sampler
    yield {"trainer.rows_per_device": max(1, workload.passes.rows_per_device // 2)}
    yield {"trainer.remat": "full"}
    if not needs:
        yield from (mesh("mesh", "fsdp", expert=size) for size in expert_sizes)
        yield from (mesh("mesh", "fsdp", context=size) for size in powers)
        return
    yield {"rollout.slots": max(1, needs.capacity.slots // 2)}
    yield from (mesh("rollout.mesh", "data", tensor=size) for size in powers)
    yield from (mesh("rollout.mesh", "data", expert=size, tensor=needs.rollout.mesh.tensor) for size in expert_sizes)
    yield from (mesh("mesh", "fsdp", expert=size) for size in expert_sizes)
    yield {"rollout.device_fraction": 0}
    # These lie on any number of chips, and so give a start where the config's own meshes do not.
    yield {"rollout.device_fraction": 0} | mesh("mesh", "fsdp") | mesh("rollout.mesh", "data")


def _changed(workload: Workload, settings: Settings) -> Workload:
    """A workload's sections have the names that they have in the config."""
    for key, value in settings.items():
        name, _, rest = key.partition(".")
        workload = replace(workload, **{name: _with_setting(getattr(workload, name), rest, value)})
    return workload


def _with_setting(section: BaseModel, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    return section.model_copy(update={name: _with_setting(getattr(section, name), rest, value) if rest else value})
