"""Sets that a Python program passes to a trainer, and the settings that stand for them."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from maxqwen.config.sources import GIVEN_PREFIX
from maxqwen.errors import UserError


@dataclasses.dataclass(frozen=True)
class GivenSet:
    """Rows that are in memory."""

    rows: Any  # An iterable of mappings that can be read more than once.
    label: str  # The argument that held them, such as `train` or `eval['hard']`. Messages add the row's index.
    test_split: "GivenSet | None" = None  # A DatasetDict's, which is what `data.eval=auto` evaluates on.


# The sets by the names that stand for them in the settings, such as "python:train".
type Given = Mapping[str, GivenSet]

NONE_GIVEN: Given = MappingProxyType({})


def given_sets(train: Any = None, eval: Any = None) -> tuple[dict[str, Any], dict[str, GivenSet]]:
    """Turns a trainer's `train` and `eval` into overrides of `data.train` and `data.eval`, and the rows that they name.

    Each is an iterable of dicts, a `datasets.Dataset`, a `DatasetDict` or the name of a source. `eval` may also be a
    dict of these by name, or a list of sources. None leaves the recipe's setting as it is.
    """
    overrides: dict[str, Any] = {}
    given: dict[str, GivenSet] = {}

    def setting(value: Any, name: str, label: str, split: str) -> str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        given[GIVEN_PREFIX + name] = _given_set(value, label, split)
        return GIVEN_PREFIX + name

    if train is not None:
        overrides["data.train"] = setting(train, "train", "train", "train")
    if isinstance(eval, Mapping) and not _has_splits(eval):
        overrides["data.eval"] = {
            str(name): setting(rows, f"eval/{name}", f"eval[{name!r}]", "test") for name, rows in eval.items()
        }
    elif isinstance(eval, list | tuple) and all(isinstance(each, str | os.PathLike) for each in eval):
        overrides["data.eval"] = list(map(os.fspath, eval)) or None
    elif eval is not None:
        overrides["data.eval"] = setting(eval, "eval", "eval", "test")
    return overrides, given


def find_given(spec: str, split: str, given: Given) -> GivenSet | None:
    """The rows that `spec` stands for, or None if it names a file, a folder or a hub set."""
    if not spec.startswith(GIVEN_PREFIX):
        return None
    key = "train" if split == "train" or spec == f"{GIVEN_PREFIX}train" else "eval"
    if spec not in given:
        raise UserError(
            f"data.{key} names {spec}, which stands for rows that were passed from Python, and a run does not store "
            f"them. Set data.{key} to a file with those rows, or pass them to the trainer again as {key}=rows"
        )
    found = given[spec]
    return found.test_split if split == "test" and found.test_split else found


def is_dataset(value: Any, *kinds: str) -> bool:
    """Whether `value` is of one of these classes of `datasets`, which takes seconds to import."""
    library = sys.modules.get("datasets")
    return library is not None and isinstance(value, tuple(getattr(library, kind) for kind in kinds))


def _has_splits(value: Any) -> bool:
    return is_dataset(value, "DatasetDict", "IterableDatasetDict")


def _given_set(value: Any, label: str, split: str) -> GivenSet:
    if _has_splits(value):
        if split not in value:
            raise UserError(
                f"{label} has no split {split!r}; it has {', '.join(map(repr, value)) or 'none'}. Pass the one to use"
            )
        test = GivenSet(value["test"], f"{label}['test']") if split == "train" and "test" in value else None
        return GivenSet(value[split], f"{label}[{split!r}]", test)
    if hasattr(value, "iloc"):  # Iterating over a pandas DataFrame gives the names of its columns.
        value = value.to_dict("records") if value.ndim == 2 else list(value)
    if isinstance(value, Mapping | bytes) or not (isinstance(value, Iterable) or hasattr(value, "__getitem__")):
        raise UserError(
            f"{label} must be a list with a dict for each row, a datasets.Dataset or the name of a source, "
            f"not of type {type(value).__name__}"
        )
    # A set may be read twice, and an iterator can be read only once.
    return GivenSet(list(value) if isinstance(value, Iterator) else value, label)
