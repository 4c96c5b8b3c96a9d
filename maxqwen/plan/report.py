"""A plan, and how it is shown."""

from dataclasses import asdict, dataclass, field
from typing import Any

from maxqwen.distributed.devices import GIB
from maxqwen.plan.footprint import KINDS, Footprint
from maxqwen.plan.roofline import Phase, assumptions
from maxqwen.plan.targets import Target
from maxqwen.train.memory import USABLE_FRACTION
from maxqwen.train.workload import Workload


@dataclass(frozen=True)
class Plan:
    """What a run would need on a target, and whether it fits."""

    workload: Workload
    target: Target
    parameters: int
    active_parameters: int
    meshes: dict[str, dict[str, int]]  # empty if the config's cannot be laid over the chips
    memory: dict[str, Footprint]  # by the chips' role
    memory_source: str  # "estimate", "compiler" or "lower bound"
    phases: dict[str, Phase]
    price_per_chip_hour: float | None = None
    refusal: str | None = None  # why the meshes or the compiler would not take the run
    suggestions: tuple[str, ...] = ()
    by_activity: dict[str, Footprint] = field(default_factory=dict)  # of chips that both train and sample

    @property
    def peak_bytes_per_chip(self) -> int:
        """On the fullest chip."""
        return max(footprint.total for footprint in self.memory.values())

    @property
    def fits(self) -> bool:
        """Whether the peak leaves the runtime its share of the memory."""
        return not self.refusal and self.peak_bytes_per_chip <= USABLE_FRACTION * self.target.chip.hbm_bytes

    def roofline(self) -> dict[str, Any] | None:
        """The time and the cost at published peaks; None for a chip that has none."""
        if not self.phases:
            return None
        seconds = sum(phase.seconds for phase in self.phases.values())
        hours = seconds * self.workload.steps / 3600
        chip_hours = hours * self.target.chips
        price = self.price_per_chip_hour
        return {
            "phases": {name: asdict(phase) for name, phase in self.phases.items()},
            "flops_per_step": sum(phase.flops for phase in self.phases.values()),
            "seconds_per_step": seconds,
            "hours": hours,
            "chip_hours": chip_hours,
            "cost": None if price is None else price * chip_hours,
            "assumptions": assumptions(self.workload),
        }

    def as_json(self) -> dict[str, Any]:
        """What `maxqwen plan --json` prints."""
        return {
            "fits": self.fits,
            "training": self.workload.name.lower(),
            "target": self.target.name,
            "chips": self.target.chips,
            "parameters": self.parameters,
            "active_parameters": self.active_parameters,
            "peak_bytes_per_chip": self.peak_bytes_per_chip,
            "hbm_bytes_per_chip": self.target.chip.hbm_bytes,
            "meshes": self.meshes,
            "passes": self.workload.passes._asdict() if self.meshes else None,
            "memory_source": self.memory_source,
            "memory": {role: asdict(footprint) for role, footprint in self.memory.items()},
            "memory_by_activity": {name: asdict(footprint) for name, footprint in self.by_activity.items()},
            "roofline": self.roofline(),
            "refusal": self.refusal,
            "suggestions": list(self.suggestions),
        }

    def __str__(self) -> str:
        sections = (self._heading(), self._memory(), self._time(), self._verdict())
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _heading(self) -> list[str]:
        chip = self.target.chip
        active = f", {self.active_parameters:,} active" if self.active_parameters < self.parameters else ""
        lines = [
            f"Training {self.workload.name}",
            f"Model    {self.workload.model.path}: {self.parameters:,} parameters{active}",
            f"Target   {self.target.name}: {self.target.chips} × {chip.name}, {chip.hbm_bytes / GIB:,.0f} GiB each",
        ]
        for role, sizes in self.meshes.items():
            axes = " × ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1)
            lines.append(f"{role.capitalize():9}{axes or 'one chip'}")
        if self.meshes:
            lines.append(f"Passes   {self.workload.passes}")
        return lines

    def _memory(self) -> list[str]:
        columns = self.by_activity or self.memory
        roles = columns.values()
        hbm = self.target.chip.hbm_bytes
        rows = {f"GiB a chip ({self.memory_source})": list(columns)}
        has_teacher = any(each.by_kind["teacher"] for each in roles)
        kinds = [kind for kind in KINDS if kind != "teacher" or has_teacher]
        rows |= {f"  {kind}": [f"{each.by_kind[kind] / GIB:,.2f}" for each in roles] for kind in kinds}
        rows["  peak"] = [f"{each.total / GIB:,.2f}" for each in roles]
        rows["  of the chip's memory"] = [f"{each.total / hbm:.0%}" for each in roles]
        rows["  reached in"] = [each.program for each in roles]
        return [f"{name:26}" + "".join(f"{cell:>10}" for cell in cells) for name, cells in rows.items()]

    def _time(self) -> list[str]:
        if not (roofline := self.roofline()):
            return []
        chip = self.target.chip
        price = self.price_per_chip_hour
        cost = "; --price-per-chip-hour gives the cost"
        if price is not None:
            cost = f", which cost {roofline['cost']:,.2f} at {price:g} each"
        return [
            "Roofline: worked out from published peaks, not a measurement. Real chips fall well short of their peaks.",
            *(
                f"  {name:9}{phase.flops / 1e12:10,.1f} TFLOP {phase.seconds:9.3f} s   bound by {phase.bound}"
                for name, phase in self.phases.items()
            ),
            f"  {'a step':9}{roofline['flops_per_step'] / 1e12:10,.1f} TFLOP {roofline['seconds_per_step']:9.3f} s",
            f"  {self.workload.steps:,} steps: {roofline['hours']:,.2f} hours, "
            f"{roofline['chip_hours']:,.1f} chip-hours{cost}",
            f"  Published peaks of one {chip.name}: {chip.flops / 1e12:,.0f} TFLOP/s in bf16, "
            f"memory {chip.hbm_bandwidth / 1e9:,.0f} GB/s, links {chip.link_bandwidth / 1e9:,.0f} GB/s each way",
            *(f"  Assumes that {assumption}" for assumption in roofline["assumptions"]),
        ]

    def _verdict(self) -> list[str]:
        limit = USABLE_FRACTION * self.target.chip.hbm_bytes / GIB
        sizes = f"{self.peak_bytes_per_chip / GIB:,.1f} GiB a chip; the limit is {limit:,.1f} ({USABLE_FRACTION:.0%})"
        if self.fits:
            return [f"Fits: {sizes}."]
        lines = [f"Does not fit: {sizes}.", *([self.refusal] if self.refusal else [])]
        if not self.suggestions:
            return [*lines, "No settings were found with which it does."]
        return [*lines, "By the estimate, it fits with:", *(f"  {suggestion}" for suggestion in self.suggestions)]
