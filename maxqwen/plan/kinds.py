"""The kinds of training, for the commands that serve them all."""

from collections.abc import Callable
from typing import NamedTuple

from maxqwen.config.schema import Config, DPOConfig, RLConfig, RolloutConfig, SFTConfig
from maxqwen.dpo import train as dpo
from maxqwen.rl import train as rl
from maxqwen.sft import train as sft
from maxqwen.train.trainer import Trainer
from maxqwen.train.workload import Workload


class Kind(NamedTuple):
    """What the commands need of one kind of training."""

    trainer: Callable[..., Trainer]
    workload: Callable[[Config], Workload]  # of a new run, without reading its data
    preview: Callable[[Config], tuple[str, Workload]]  # reads the data, and shows its first row as the model gets it


KINDS = {
    "rl": Kind(rl.RLTrainer, rl.new_workload, rl.preview),
    "sft": Kind(sft.SFTTrainer, sft.new_workload, sft.preview),
    "dpo": Kind(dpo.DPOTrainer, dpo.new_workload, dpo.preview),
}


def kind_of(config: Config) -> str:
    """A config is DPO's if it changes `dpo`, and SFT's if it changes a setting of SFT's and none of RL's."""
    if config.dpo != DPOConfig():
        return "dpo"
    sets_sft = config.sft != SFTConfig() or config.model.quantization
    sets_rl = config.rl != RLConfig() or config.rollout != RolloutConfig()
    has_rewards = config.environment.name or config.tasks or config.teacher.is_given
    return "sft" if sets_sft and not (sets_rl or has_rewards) else "rl"
