"""Records the settings that each step of a run trained with, and what its config files said."""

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
    """Holds the settings of every step from `first_step` until the next stretch begins."""

    first_step: int
    settings: Settings


class History(pydantic.BaseModel):
    """Holds the content of a run's `settings_history.json`."""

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
        """Returns the history of a run that has only ever had this config."""
        return cls(stretches=[Stretch(first_step=1, settings=settings_of(config))])

    @property
    def latest(self) -> Settings:
        """The settings that the run was last started with."""
        return defaults() | self.stretches[-1].settings

    def at(self, step: int) -> Settings:
        """Returns the settings that a step trained with. One that did not exist then has its default."""
        return defaults() | [each for each in self.stretches if each.first_step <= step][-1].settings

    def continued(self, done: int, config: Config) -> "History":
        """Returns this history with `config` as the settings of the steps after `done`."""
        stretches = [each for each in self.stretches if each.first_step <= done]
        if not done or self.at(done) != settings_of(config):
            stretches.append(Stretch(first_step=done + 1, settings=settings_of(config)))
        return self.model_copy(update={"stretches": stretches})


def defaults() -> Settings:
    """Returns the default of every setting that has one, by its dotted key."""
    settings = settings_of(Config(output_dir=".", model=ModelConfig(path=".")))
    return {key: value for key, value in settings.items() if key not in ("output_dir", "model.path")}


def read_history(folder: Path, saved: Config) -> History:
    """Reads a run's history. Without the file, every step is taken to have had `saved`, the run's config.yml."""
    path = files.user_path(folder / HISTORY_FILE)
    with files.reading(path):
        if not path.exists():
            return History.of(saved)
        content = path.read_bytes()
    try:
        return History.model_validate_json(content)
    except pydantic.ValidationError:
        raise UserError(f"{path} is damaged. Move it away to resume with the settings in config.yml") from None
