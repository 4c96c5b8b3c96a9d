"""Whether a run fits a TPU slice or a set of GPUs, from `config.json` alone and with no accelerator."""

from dataclasses import replace

from maxqwen.config.schema import Config
from maxqwen.errors import UserError
from maxqwen.model import configured_model
from maxqwen.plan import compiler
from maxqwen.plan.activations import estimate_working_bytes
from maxqwen.plan.footprint import KINDS, Footprint, footprints
from maxqwen.plan.layout import RunLayout, lay_out
from maxqwen.plan.remedies import find_remedies
from maxqwen.plan.report import Plan
from maxqwen.plan.roofline import active_parameters, step_phases
from maxqwen.plan.targets import Target
from maxqwen.train.memory import parameter_count, total_bytes
from maxqwen.train.starting_point import starting_point


def make_plan(
    config: Config,
    target: Target,
    *,
    use_compiler: bool = False,
    price_per_chip_hour: float | None = None,
    prompt_tokens: float | None = None,
) -> Plan:
    """Prompts are taken to average half their limit, unless `prompt_tokens` gives their mean."""
    if use_compiler:
        compiler.check_can_compile(target)
    model = configured_model(config, starting_point(config).architecture, target.platform)
    prompt_tokens = prompt_tokens or config.data.max_prompt_tokens / 2
    needs = total_bytes(model, config)
    even = {"shared": Footprint("update", {kind: needs[kind] // target.chips for kind in KINDS})}
    sizes = parameter_count(model), active_parameters(model), prompt_tokens
    plan = Plan(config, target, *sizes, {}, even, "lower bound", {}, price_per_chip_hour)
    margin = 1.0
    try:
        layout = lay_out(config, model, target.chips, prompt_tokens)
    except UserError as error:
        if plan.fits:  # Then the mesh is the only thing wrong.
            raise
        plan = replace(plan, refusal=f"Also, {error}.")
    else:
        estimate = plan = replace(
            plan,
            meshes={"trainer": dict(layout.trainer.shape), "sampler": dict(layout.sampler.shape)},
            memory=footprints(layout, estimate_working_bytes(layout)),
            memory_source="estimate",
            phases=step_phases(layout, target.chip) if target.chip.flops else {},
        )
        if use_compiler:
            plan = _by_the_compiler(plan, layout)
            # What the estimate missed here, it would miss in a suggestion too.
            peak = max(plan.peak_bytes_per_chip, target.chip.hbm_bytes if plan.refusal else 0)
            margin = max(1, peak / estimate.peak_bytes_per_chip)
    if plan.fits:
        return plan
    return replace(plan, suggestions=tuple(find_remedies(config, model, target, prompt_tokens, margin)))


def _by_the_compiler(plan: Plan, layout: RunLayout) -> Plan:
    try:
        working = compiler.compiled_working_bytes(layout, compiler.compile_programs(layout, plan.target))
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return replace(plan, refusal=f"The compiler refused it: {str(error).splitlines()[0]}")
    return replace(plan, memory=footprints(layout, working), memory_source="compiler")
