"""Whether a run fits a TPU slice or a set of GPUs, from `config.json` alone and with no accelerator."""

from dataclasses import replace

from maxqwen.errors import UserError
from maxqwen.plan import compiler
from maxqwen.plan.activations import estimate_working_bytes
from maxqwen.plan.footprint import KINDS, Footprint, footprints
from maxqwen.plan.layout import RunLayout, lay_out
from maxqwen.plan.remedies import find_remedies
from maxqwen.plan.report import Plan
from maxqwen.plan.roofline import active_parameters, step_phases
from maxqwen.plan.targets import Target
from maxqwen.train.memory import parameter_count, total_bytes
from maxqwen.train.placement import configured_model
from maxqwen.train.starting_point import starting_point
from maxqwen.train.workload import Workload


def make_plan(
    workload: Workload, target: Target, *, use_compiler: bool = False, price_per_chip_hour: float | None = None
) -> Plan:
    """The memory and the roofline on the target and, if the workload does not fit, settings with which it does."""
    if use_compiler:
        compiler.check_can_compile(target)
    architecture = starting_point(workload.config).architecture
    model = configured_model(workload.config, architecture, target.platform, drafts=workload.makes_drafts)
    needs = total_bytes(model, workload)
    even = {"shared": Footprint("update", {kind: needs[kind] // target.chips for kind in KINDS})}
    sizes = parameter_count(model), active_parameters(model)
    plan = Plan(workload, target, *sizes, {}, even, "lower bound", {}, price_per_chip_hour)
    margin = 1.0
    try:
        layout = lay_out(workload, model, target)
    except UserError as error:
        if plan.fits:  # Then the mesh is the only thing wrong.
            raise
        plan = replace(plan, refusal=f"Also, {error}.")
    else:
        plan = replace(
            plan,
            meshes={role: dict(mesh.shape) for role, mesh in layout.meshes._asdict().items() if mesh is not None},
            memory=footprints(layout, estimate_working_bytes(layout)),
            memory_source="estimate",
            phases=step_phases(layout, target.chip) if target.chip.flops else {},
        )
        if use_compiler:
            estimated_peak = plan.peak_bytes_per_chip
            plan = _by_the_compiler(plan, layout)
            # What the estimate missed here, it would miss in a suggestion too.
            peak = max(plan.peak_bytes_per_chip, target.chip.hbm_bytes if plan.refusal else 0)
            margin = max(1, peak / estimated_peak)
    if plan.fits:
        return plan
    return replace(plan, suggestions=tuple(find_remedies(workload, model, target, margin)))


def _by_the_compiler(plan: Plan, layout: RunLayout) -> Plan:
    try:
        working = compiler.compiled_working_bytes(layout, compiler.compile_programs(layout, plan.target))
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return replace(plan, refusal=f"The compiler refused it: {str(error).splitlines()[0]}")
    return replace(plan, memory=footprints(layout, working), memory_source="compiler")
