"""What must not change when a run resumes: its model, its data and its objective."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from maxqwen.chat import TOKENIZER_FILES
from maxqwen.config.schema import Config, ModelConfig
from maxqwen.errors import UserError
from maxqwen.model import Model
from maxqwen.storage import files
from maxqwen.train.run_folder import has_checkpoints, run_path
from maxqwen.train.workload import Workload
from maxqwen.weights.base import search_exports
from maxqwen.weights.fingerprint import is_sample
from maxqwen.weights.origin import SAMPLE, WEIGHTS, Origin, completed, flatten

# Recorded for `maxqwen export`. It may change, as it does when a run moves to other hardware.
PRECISION = "the precision"
_KIND = "the kind of training"
DRAFTS = "drafting (rollout.draft_tokens)"  # Without LoRA, it decides whether a checkpoint holds the MTP layer.
BALANCE = "sft.balance_weight"  # as it applied. A run that has no record of it trained without that loss.
TEACHER = "the teacher"  # Only a run that has one records this.
TOWER = "the vision tower"  # Only a run that trains it records this, and only its checkpoints hold it.
IMAGE_TOKENS = "images.max_tokens"  # Only a run that has a tower records this.
# The parts of a run that can be given in Python. Code cannot be compared, but a part must not appear or vanish.
BUILT_IN = dict.fromkeys(["the loss", "the advantage", "the optimizer"], "built in")


def describe_run(config: Config, workload: Workload, origin: Origin, shapes: Model) -> dict[str, Any]:
    """The run's identity, as JSON under the names that a refusal shows. The caller adds its data.

    If the run began from an export that has since been set aside, `origin` is first pointed at that one.
    """
    folder = run_path(config.output_dir)
    weights = newest_identity(folder).get(WEIGHTS) if workload.model.init == "pretrained" else None
    if shards := search_exports(workload.model.path, weights, folder):
        origin.read_from(shards)
    origin.check(shapes)
    settings = _settings(config)
    return (
        {_KIND: workload.name, PRECISION: shapes.execution.dtype}
        | origin.describe()
        | {"the tokenizer or its chat template": _tokenizer_digest(origin)}
        | {"lora": workload.lora.summary}
        | {DRAFTS: "on" if workload.makes_drafts and not workload.lora.rank else "off"}
        | {key: settings[key] for key in workload.fixed_settings}
        | ({IMAGE_TOKENS: workload.images.max_tokens} if workload.vision else {})
        | ({TOWER: "trained"} if workload.vision and workload.images.train_tower else {})
        | BUILT_IN
    )


def given_parts(**parts: object) -> dict[str, str]:
    """The entries of the identity for the functions that a trainer was given."""
    for name, part in parts.items():
        if part is not None and not callable(part):
            raise UserError(f"{name} must be a function, not {part!r}")
    return {f"the {name}": "given in Python" for name, part in parts.items() if part is not None}


def newest_identity(folder: Path) -> dict[str, Any]:
    """The identity in `newest_record`. It is empty if there is none."""
    return newest_record(folder).get("identity", {})


def newest_record(folder: Path) -> dict[str, Any]:
    """What the newest readable checkpoint of a run records. It is empty if there is none."""
    if not has_checkpoints(folder):
        return {}
    from maxqwen.train.checkpoints import Checkpoints  # Orbax takes seconds to import.

    checkpoints = Checkpoints(folder)
    for step in reversed(checkpoints.steps):
        with suppress(UserError):  # Whatever reads that checkpoint's weights names the damage.
            return checkpoints.record(step)
    return {}


def check_same_run(folder: Path, saved: dict[str, Any], now: dict[str, Any]) -> None:
    """Refuses a resume that changes the identity.

    A setting that is newer than the run had its default. Anything else that was not saved cannot be compared.
    """
    if saved[_KIND] != now[_KIND]:
        raise different_run(folder, _changes({_KIND: saved[_KIND]}, now))
    defaults = _settings(Config(output_dir=".", model=ModelConfig(path=".")))
    absent = {TEACHER: "none", TOWER: "not trained"}
    fixed = absent | {key: value for key, value in now.items() if key not in (PRECISION, SAMPLE)}
    if SAMPLE in now and is_sample(saved[WEIGHTS]):
        fixed[WEIGHTS] = now[SAMPLE]
    unrecorded = defaults | BUILT_IN | absent | {DRAFTS: "off", BALANCE: 0.0}
    del unrecorded[IMAGE_TOKENS]
    if changes := _changes(unrecorded | completed(saved), fixed):
        raise different_run(folder, changes)


def different_run(folder: Path, changes: Iterable[str]) -> UserError:
    """The refusal to resume a run after these changes."""
    return UserError(
        f"{folder} holds a different run: {'; '.join(changes)}. Undo that to resume, or set another output_dir"
    )


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value) or '""'

    changed = [key for key in now if key in before and before[key] != now[key]]
    return [f"{key} was {shown(before[key])} and is {shown(now[key])}" for key in changed]


def _settings(config: Config) -> dict[str, Any]:
    return flatten(config.model_dump(mode="json"))


def _tokenizer_digest(origin: Origin) -> str:
    digest = hashlib.sha256()
    for name in sorted(set(TOKENIZER_FILES) & set(origin.tokenizer.files)):
        with files.reading(path := origin.tokenizer.fetch(name)):
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:12]
