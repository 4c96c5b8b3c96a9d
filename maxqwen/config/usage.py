"""Says which settings each command reads, and refuses the others by name."""

import dataclasses
import json

from maxqwen.config.history import defaults
from maxqwen.config.reader import Request
from maxqwen.config.tasks import tasks_conflict
from maxqwen.errors import UserError


@dataclasses.dataclass(frozen=True)
class Usage:
    """Lists the settings that one command reads. An entry is a dotted key or a whole section."""

    reads: tuple[str, ...]
    excepted: tuple[str, ...] = ()  # keys within the sections of `reads` that it does not read
    checks_file: bool = True  # false for a command that is given other commands' configs

    def is_read(self, key: str) -> bool:
        """Says whether the command reads the setting with this dotted key."""
        return _is_among(key, self.reads) and not _is_among(key, self.excepted)


_EVERY_COMMAND = ("output_dir", "seed", "model", "data", "images", "eval")
_TRAINING = (*_EVERY_COMMAND, "steps", "mesh", "lora", "trainer", "optimizer", "checkpoint", "log")
_SAMPLING = ("environment", "tasks", "reward", "rollout")
_ONLY_WITH_SAMPLING = (
    *("data.instruction", "data.max_prompt_tokens", "data.long_prompts", "data.metrics_by", "log.episodes"),
    *("trainer.row_length", "eval.samples", "eval.temperature"),
)

USAGE = {
    "rl": Usage(reads=(*_TRAINING, *_SAMPLING, "rl", "teacher", "sync"), excepted=("model.quantization",)),
    "sft": Usage(reads=(*_TRAINING, "sft"), excepted=_ONLY_WITH_SAMPLING),
    "dpo": Usage(
        reads=(*_TRAINING, "dpo"), excepted=(*_ONLY_WITH_SAMPLING, "data.answer_column", "model.quantization")
    ),
    "eval": Usage(
        reads=(*_EVERY_COMMAND, *_SAMPLING),
        excepted=(
            *("model.quantization", "eval.every", "environment.outage_steps", "images.train_tower"),
            *("rollout.engine", "rollout.servers", "rollout.server_wait", "rollout.device_fraction"),
        ),
        checks_file=False,
    ),
}

# A run's config.yml, and what --dry-run prints, has all of these sections in every release. Nobody types them all.
_SECTIONS_OF_A_FULL_LISTING = {
    *("model", "data", "environment", "reward", "mesh", "lora", "trainer"),
    *("optimizer", "rl", "rollout", "sync", "sft", "eval", "checkpoint"),
}


def refuse_unread(kind: str, request: Request) -> None:
    """Raises a `UserError` that names each setting which the user chose and the command `kind` would not read.

    An override is refused, unless it puts a value of the file back to its default. A key of the file itself is refused
    if it differs from its default. Keys that come through `base_config` pass, so that commands can share a base, and so
    does a file that lists every setting, such as a run's config.yml.
    """
    usage = USAGE[kind]
    given = request.given
    default = defaults()
    own = [key for key in given.written if key not in given.inherited]
    checks_file = usage.checks_file and not {key.partition(".")[0] for key in own} >= _SECTIONS_OF_A_FULL_LISTING
    problems = []
    for key, value in json.loads(json.dumps(request.settings)).items():
        if usage.is_read(key):
            continue
        if key in given.overridden:
            is_refused = value != default[key] or given.written.get(key, value) == value
        else:
            is_refused = checks_file and key in own and value != default[key]
        if is_refused:
            origin = request.origins[tuple(key.split("."))]
            readers = " and ".join(f"`maxqwen {name}`" for name, other in USAGE.items() if other.is_read(key))
            problems.append(f"{origin}: `maxqwen {kind}` does not read {key}, which is for {readers}. Remove it")
    # `task_settings` refuses the rest. It cannot tell this from a data.train that was left at its default.
    names_train = "data.train" in given.overridden or (checks_file and "data.train" in own)
    if usage.is_read("tasks") and request.settings.get("tasks") and names_train:
        problems.append(f"{request.origins['data', 'train']}: {tasks_conflict('data.train')}")
    if problems:
        raise UserError("\n".join(problems))


def _is_among(key: str, entries: tuple[str, ...]) -> bool:
    return any(key == entry or key.startswith(f"{entry}.") for entry in entries)
