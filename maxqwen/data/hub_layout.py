"""Picks the files of one config and split from a data set's listing, by the hub's naming conventions."""

import collections
import re

from maxqwen.data.tables import FORMATS, split_format
from maxqwen.errors import UserError
from maxqwen.hub import DatasetSource

_SPLIT_NAMES = ("train", "test", "validation", "valid", "val", "dev", "eval")
_NOT_DATA = ("dataset_info", "dataset_infos", "dataset_dict", "state", "config", "metadata")
_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?:-[0-9a-f]+)?$|[-_]\d{4,5}$")


def choose_files(source: DatasetSource, selectors: list[str], default_split: str) -> list[str]:
    """`selectors` is what followed the id: nothing, a config, a split, or a config and a split."""
    layout = _layout(source.files)
    if not layout:
        raise UserError(f"{source.name} has no Parquet, JSONL, JSON or CSV files; save it as one and name that file")
    if len(selectors) == 2 or (selectors and selectors[0] in layout):
        config, *selectors = selectors
    else:
        config = next((name for name in ("default", "main") if name in layout), next(iter(layout)))
        if len(layout) > 1 and config not in ("default", "main"):
            raise UserError(f"{source.name} has several configs; write {source.name}:CONFIG with {_one_of(layout)}")
    if config not in layout:
        raise UserError(f"{source.name} has no config {config!r}; choose {_one_of(layout)}")
    split = selectors[0] if selectors else default_split
    if split not in layout[config]:
        raise UserError(
            f"{source.name} has no split {split!r} in its config {config!r}; write {source.name}:{config}:SPLIT with "
            f"{_one_of(layout[config])}" + (f". Its configs are {', '.join(layout)}" if len(layout) > 1 else "")
        )
    paths = layout[config][split]
    # Some sets hold the same rows in two formats.
    best = min((split_format(path)[1] for path in paths), key=FORMATS.index)
    paths = [path for path in paths if split_format(path)[1] == best]
    shard = _SHARD.search(split_format(paths[0])[0])
    if shard and shard[1] and int(shard[1]) != len(paths):
        raise UserError(f"{source.name}: found {len(paths)} of the {int(shard[1])} files of the split {split!r}")
    return paths


def _layout(paths: tuple[str, ...]) -> dict[str, dict[str, list[str]]]:
    layout: dict[str, dict[str, list[str]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for path in sorted(paths):
        *folders, filename = path.split("/")
        stem, suffix = split_format(filename)
        if suffix is None or stem in _NOT_DATA or any(part.startswith(".") for part in (*folders, filename)):
            continue
        in_split_folder = folders and (folders[-1] in _SPLIT_NAMES or stem.isdigit())
        split = folders.pop() if in_split_folder else _SHARD.sub("", stem)
        layout["/".join(folder for folder in folders if folder != "data") or "default"][split].append(path)
    for config, splits in layout.items():
        # The hub calls a lone file that is not named after a split "train".
        if len(splits) == 1 and not set(re.split(r"[-_.]", next(iter(splits)))) & set(_SPLIT_NAMES):
            layout[config] = {"train": next(iter(splits.values()))}
    return dict(layout)


def _one_of(names: dict) -> str:
    return "one of " + ", ".join(names)
