"""Whether a run fits a TPU slice or a set of GPUs, from `config.json` alone and with no accelerator."""

import math
from collections.abc import Mapping
from dataclasses import replace

from maxqwen.config.architecture import Architecture
from maxqwen.errors import UserError
from maxqwen.model import Model
from maxqwen.plan import compiler
from maxqwen.plan.activations import estimate_working_bytes
from maxqwen.plan.devices import check_can_compile
from maxqwen.plan.footprint import KINDS, SAMPLER_PROGRAMS, Footprint, footprints
from maxqwen.plan.layout import RunLayout, lay_out, place_on
from maxqwen.plan.remedies import find_remedies
from maxqwen.plan.report import Plan
from maxqwen.plan.roofline import active_parameters, step_phases
from maxqwen.plan.targets import Target
from maxqwen.train.memory import parameter_count, total_bytes
from maxqwen.train.passes import PassChooser, working_bytes
from maxqwen.train.placement import workload_model
from maxqwen.train.workload import Workload


def make_plan(
    workload: Workload,
    architecture: Architecture,
    target: Target,
    *,
    use_compiler: bool = False,
    price_per_chip_hour: float | None = None,
) -> Plan:
    """The memory and the roofline on the target and, if the workload does not fit, settings with which it does."""
    if use_compiler:
        check_can_compile(target)
    model = workload_model(workload, architecture, target.platform)
    needs = total_bytes(model, workload)
    even = {"shared": Footprint("update", {kind: needs[kind] // target.chips for kind in KINDS})}
    sizes = parameter_count(model), active_parameters(model)
    plan = Plan(workload, target, *sizes, {}, even, "lower bound", {}, price_per_chip_hour)
    margin = 1.0
    try:
        meshes = place_on(workload, model, target)
    except UserError as error:
        if plan.fits:  # Then the mesh is the only thing wrong.
            raise
        plan = replace(plan, refusal=f"Also, {error}.")
    else:
        chooser = PassChooser(workload, model, meshes, target.platform, target.chip.jax_bytes)
        if use_compiler:
            plan, margin = _by_the_compiler(plan, model, chooser)
        else:
            plan = _by_the_estimate(plan, lay_out(chooser.workload, model, target))
    if plan.fits:
        return plan
    return replace(plan, suggestions=tuple(find_remedies(workload, model, target, margin)))


def _by_the_estimate(plan: Plan, layout: RunLayout) -> Plan:
    chip = plan.target.chip
    return replace(
        _with_memory(plan, layout, estimate_working_bytes(layout), "estimate"),
        workload=layout.workload,
        meshes={role: dict(mesh.shape) for role, mesh in layout.meshes._asdict().items() if mesh is not None},
        phases=step_phases(layout, chip) if chip.flops else {},
    )


def _with_memory(plan: Plan, layout: RunLayout, working: Mapping[str, int], source: str) -> Plan:
    """Chips that both train and sample hold other things for each, so each gets a footprint of its own too."""
    by_activity = {}
    if layout.workload.sampler and layout.workload.shares_devices:
        for activity, samples in (("training", False), ("sampling", True)):
            own = {name: size for name, size in working.items() if (name in SAMPLER_PROGRAMS) == samples}
            by_activity[activity] = footprints(layout, own)["shared"]
    return replace(plan, memory=footprints(layout, working), memory_source=source, by_activity=by_activity)


def _by_the_compiler(plan: Plan, model: Model, chooser: PassChooser) -> tuple[Plan, float]:
    """Falls back to leaner passes as a run does. Also returns the factor by which the estimate was too low."""
    layout = lay_out(chooser.workload, model, plan.target)
    estimated = _by_the_estimate(plan, layout)
    try:
        programs = list(compiler.compile_programs(layout, plan.target))
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        needed = math.inf
        compiled = replace(estimated, refusal=f"The compiler refused it: {str(error).splitlines()[0]}")
    else:
        needed = max(working_bytes(program) for name, program in programs if name in ("gradient", "teacher"))
        compiled = _with_memory(estimated, layout, compiler.compiled_working_bytes(layout, programs), "compiler")
    if chooser.falls_back(needed):
        return _by_the_compiler(plan, model, chooser)
    # What the estimate missed here, it would miss in a suggestion too.
    peak = max(compiled.peak_bytes_per_chip, plan.target.chip.hbm_bytes if compiled.refusal else 0)
    return compiled, max(1, peak / estimated.peak_bytes_per_chip)
