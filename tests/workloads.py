"""The parts of a run, built from a config as a trainer builds them."""

from dataclasses import replace

from maxqwen.dpo import train as dpo
from maxqwen.plan import make_plan
from maxqwen.rl import train as rl
from maxqwen.sft.workload import SFTWorkload
from maxqwen.train.placement import configured_model
from maxqwen.train.wiring import run_origin, workload_fields


def rl_workload(config, loss=None, **fields):
    return replace(rl.new_workload(config, loss), **fields)


def sft_workload(config, **fields):
    """Unlike a trainer's, it does not read the model's config.json."""
    return SFTWorkload(**workload_fields(config), sft=config.sft, **fields)


dpo_workload = dpo.new_workload


def model_of(config, architecture, platform, drafts=False):
    return configured_model(config.model, config.lora, architecture, platform, mtp=drafts or config.sft.mtp_weight > 0)


def plan_of(config, target, workload=None, **options):
    """By default the plan is RL's."""
    return make_plan(workload or rl_workload(config), run_origin(config).architecture, target, **options)
