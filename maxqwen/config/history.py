"""What a run remembers of its settings: those that each step trained with, and what its config files said."""

from pathlib import Path
from typing import Any, Self

import pydantic

from maxqwen.config.reader import settings_of
from maxqwen.config.schema import Config, ModelConfig
from maxqwen.errors import UserError
from maxqwen.storage import files

HISTORY_FILE = "settings_history.json"

type Settings = dict[str, Any]  # JSON, by dotted key


class Stretch(pydantic.BaseModel):
    """The settings of every step from `first_step` until the next stretch."""

    first_step: int
    settings: Settings


class History(pydantic.BaseModel):
    """The content of a run's `settings_history.json`."""

    stretches: list[Stretch] = pydantic.Field(min_length=1)
    files: dict[str, Settings] = {}  # what each config file said when it last started the run
    followed: Settings = {}  # the settings that the run has from a file, as they are written there
    has_saved: bool = False  # tells a run whose checkpoints were deleted from one that was killed before its first

    @pydantic.model_validator(mode="after")
    def _covers_every_step(self) -> Self:
        if self.stretches[0].first_step != 1:
            raise ValueError("the first stretch must begin at step 1")
        return self

    @classmethod
    def of(cls, config: Config) -> "History":
        """For a run that has had no other settings."""
        return cls(stretches=[Stretch(first_step=1, settings=settings_of(config))])

    @property
    def latest(self) -> Settings:
        """What the run was last started with."""
        return defaults() | self.stretches[-1].settings

    def at(self, step: int) -> Settings:
        """What that step trained with. A setting that is newer than the step had its default."""
        return defaults() | [each for each in self.stretches if each.first_step <= step][-1].settings

    def continued(self, done: int, config: Config) -> "History":
        """With `config` for the steps after `done`."""
        stretches = [each for each in self.stretches if each.first_step <= done]
        if not done or self.at(done) != settings_of(config):
            stretches.append(Stretch(first_step=done + 1, settings=settings_of(config)))
        return self.model_copy(update={"stretches": stretches})


def defaults() -> Settings:
    """Of the settings that have one."""
    settings = settings_of(Config(output_dir=".", model=ModelConfig(path=".")))
    return {key: value for key, value in settings.items() if key not in ("output_dir", "model.path")}


def read_history(folder: Path, saved: Config) -> History:
    """`saved` is the run's config.yml, which is all that a folder without the file says of its past."""
    path = files.user_path(folder / HISTORY_FILE)
    with files.reading(path):
        if not path.exists():
            return History.of(saved)
        content = path.read_bytes()
    try:
        return History.model_validate_json(content)
    except pydantic.ValidationError:
        raise UserError(f"{path} is damaged. Move it away to resume with the settings in config.yml") from None
