"""The settings of each task of a run: the shared sections, with what the task's entry in `tasks` replaces."""

from typing import NamedTuple

from maxqwen.config.schema import OWN_TEST_SPLIT, Config, DataConfig, EnvironmentConfig, RewardConfig, TaskConfig
from maxqwen.config.sources import GIVEN_PREFIX
from maxqwen.errors import UserError


class TaskSettings(NamedTuple):
    """The sections that a run of this task alone would have."""

    data: DataConfig
    environment: EnvironmentConfig
    reward: RewardConfig
    entry: TaskConfig | None = None  # None in a run without `tasks`

    @property
    def weight(self) -> float:
        """Its share of the prompts, beside the other tasks'."""
        return self.entry.weight if self.entry else 1

    @property
    def most_turns(self) -> int:
        """The most replies in an episode, as far as the settings tell."""
        return self.environment.max_turns if self.environment.name else 1


def task_settings(config: Config) -> dict[str, TaskSettings]:
    """Returns each task's settings by its name. Without `tasks`, the one task's name is empty."""
    if not config.tasks:
        return {"": TaskSettings(config.data, config.environment, config.reward)}
    for key in Config.replacements["tasks"]:
        section, _, setting = key.partition(".")
        values = getattr(config, section)
        if getattr(values, setting) != type(values).model_fields[setting].default:
            raise UserError(tasks_conflict(key))
    settings = {}
    for name, task in config.tasks.items():
        data = task.model_dump(include={"train", "eval", "revision", "eval_revision"})
        data |= task.model_dump(include={"answer_column", "instruction"}, exclude_none=True)
        if task.prompt or task.question_column:
            data |= task.model_dump(include={"prompt", "question_column"})
        if task.generator:
            data["train"] = f"{GIVEN_PREFIX}{name}/train"
            data["eval"] = f"{GIVEN_PREFIX}{name}/eval" if task.eval == OWN_TEST_SPLIT else task.eval
        max_turns = task.max_turns or config.environment.max_turns
        environment = config.environment.model_copy(update={"name": task.environment, "max_turns": max_turns})
        settings[name] = TaskSettings(config.data.model_copy(update=data), environment, config.reward, task)
    return settings


def tasks_conflict(key: str) -> str:
    """Returns the refusal of a setting that `tasks` replaces."""
    own = "environment" if key == "environment.name" else key.removeprefix("data.")
    return f"tasks and {key} are both given, and tasks replaces it. Remove {key}, and set tasks.NAME.{own} instead"
