"""Sorts a set's files into configs and splits, with the `datasets` library.

The library is shown a folder of empty files, so a disk, a bucket, the hub and its cache all follow the same rules.
"""

import collections
import contextlib
import dataclasses
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from etils import epath

from maxqwen.data.tables import split_format
from maxqwen.errors import UserError
from maxqwen.storage import files
from maxqwen.storage.json_file import read_json_object

CARD = "README.md"
UNSPLIT = ""  # In place of a split's name, for files that nothing divides.
SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?:-[0-9a-f]+)?$")
_NOT_DATA = re.compile(r"(?:dataset_infos?|dataset_dict|state|config)\.json|metadata\..*|cache-\w+\.arrow")

type Splits = dict[str, list[str]]


@dataclasses.dataclass(frozen=True)
class Listing:
    """The files of a folder or a hub set, by their paths inside it."""

    name: str
    paths: Sequence[str]
    fetch: Callable[[str], epath.Path]
    on_hub: bool = False

    @property
    def data_paths(self) -> list[str]:
        """The paths of the files that hold rows."""
        return [path for path in self.paths if split_format(path)[1] and not is_metadata(path)]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each config's splits. They are `declared` by a card or by `save_to_disk`, or else come from file names."""

    configs: dict[str, Splits]
    unplaced: dict[str, list[str]]  # By config, the files that may belong to it and are in no split.
    default: str | None
    declared: bool
    saved_from: str = ""  # The split that a lone `Dataset` was, or was cut from.


def read_layout(listing: Listing) -> Layout:
    """Finds the set's configs and splits in what it declares, or failing that in the names of its files."""
    if CARD in listing.paths and (layout := _from_card(listing)):
        return layout
    if layout := _saved_to_disk(listing):
        return layout
    groups: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for path in listing.data_paths:
        config, inner = _in_config(path)
        groups[config][path] = inner
    configs = {config: _by_name(paths) for config, paths in groups.items()}
    unplaced = {config: _in_no_split(paths, [configs[config]]) for config, paths in groups.items()}
    # Loose files beside subfolders are not surely the whole set, unless it was published that way.
    usual = ("default", "main") if listing.on_hub or "default" not in configs else ()
    default = next(iter(configs)) if len(configs) == 1 else next((name for name in usual if name in configs), None)
    return Layout(configs, unplaced, default, declared=False)


def is_metadata(path: str) -> bool:
    """Whether the file describes the set, as `dataset_info.json` does, or is what `Dataset.map` left in it."""
    return bool(_NOT_DATA.fullmatch(posixpath.basename(path)))


def named_splits(path: str) -> set[str]:
    """Which of train, validation and test the words of a path stand for."""
    from datasets.data_files import SPLIT_KEYWORDS

    words = re.split(r"[-._ 0-9/]", _in_words(path))
    return {str(split) for split, keywords in SPLIT_KEYWORDS.items() if set(keywords).intersection(words)}


def label(path: str) -> str:
    """The file's name without its format and shard number, or its folder's if nothing else is left."""
    folder, filename = posixpath.split(path)
    stem = split_format(filename)[0]
    return posixpath.basename(folder) if stem.isdigit() else re.sub(rf"{SHARD.pattern}|[-_]\d{{4,5}}$", "", stem)


def _declared(listing: Listing, configs: dict[str, Splits], default: str | None) -> Layout:
    unplaced = _in_no_split(listing.data_paths, configs.values())
    return Layout(configs, dict.fromkeys(configs, unplaced), default, declared=True)


def _in_no_split(paths: Iterable[str], configs: Iterable[Splits]) -> list[str]:
    placed = {path for splits in configs for each in splits.values() for path in each}
    return [path for path in paths if path not in placed]


def _in_words(path: str) -> str:
    """`datasets` would take Test.csv, myTest.csv, testset.csv and heldout.csv for training data."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path).lower()
    spaced = re.sub(r"h[eo]ld[-_ ]?out", "validation", spaced)
    return re.sub(r"(?<![a-z])(train|training|test|val|valid|validation|dev|eval)(?=set|data|mini)", r"\1_", spaced)


def _in_config(path: str) -> tuple[str, str]:
    """The folders above the split's, without "data", and the rest of the path."""
    from datasets.data_files import SPLIT_KEYWORDS

    *folders, filename = path.split("/")
    keywords = {word for words in SPLIT_KEYWORDS.values() for word in words}
    depth = len(folders) - (bool(folders) and split_format(filename)[0].isdigit())
    for index, folder in enumerate(folders):
        if folder.lower() in keywords or (named_splits(folder) and not named_splits(filename)):
            depth = index
            break
    config = "/".join(folder for folder in folders[:depth] if folder != "data") or "default"
    # In data/, the library takes whatever precedes a shard's number for a split, and fails unless that is one word.
    is_shard_in_data = depth == len(folders) and folders[-1:] == ["data"] and re.fullmatch(r"\w+", label(path))
    return config, f"data/{filename}" if is_shard_in_data else "/".join([*folders[depth:], filename])


def _by_name(paths: Mapping[str, str]) -> Splits:
    """`paths` maps each file to the part of its path that may name a split."""
    from datasets.data_files import get_data_patterns

    names = {path: _in_words(inner) for path, inner in paths.items()}
    splits: Splits = {}
    # The library stops at the first convention that fits, and would miss test.jsonl beside train/0.jsonl.
    while any(map(named_splits, names.values())):
        with _skeleton(names) as (root, matching):
            found = {str(split): sorted(matching(patterns)) for split, patterns in get_data_patterns(root).items()}
        splits = found | splits
        rest = _in_no_split(names, [found])
        if len(rest) == len(names):
            break
        names = {path: names[path] for path in rest}
    return splits or {UNSPLIT: list(paths)}


def _from_card(listing: Listing) -> Layout | None:
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    path = listing.fetch(CARD)
    with files.reading(path):
        text = path.read_bytes().decode("utf-8-sig", "replace")  # Its prose may be in any encoding.
    if not re.search(r"^configs:", text, re.MULTILINE):
        return None
    configs: dict[str, Splits] = {}
    try:
        declared = MetadataConfigs.from_dataset_card_data(DatasetCard(text).data)
        with _skeleton({path: path for path in listing.data_paths}) as (_, matching):
            for config, options in declared.items():
                folder = options.get("data_dir") or ""
                if options.get("data_files") is None:
                    inside = matching([posixpath.join(folder, "**")])
                    configs[str(config)] = _by_name({path: posixpath.relpath(path, folder or ".") for path in inside})
                    continue
                configs[str(config)] = {
                    split: matching([posixpath.join(folder, pattern) for pattern in patterns])
                    for split, patterns in sanitize_patterns(options["data_files"]).items()
                }
        default = declared.get_default_config_name() or ("main" if "main" in configs else None)
    except (ValueError, TypeError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"{listing.name}: the configs in its {CARD} cannot be read: {reason}") from None
    return _declared(listing, configs, default and str(default)) if configs else None


def _saved_to_disk(listing: Listing) -> Layout | None:
    """By its manifests. `load_from_disk` would copy a whole bucket folder, and cannot read the hub."""

    def manifest(path: str, key: str) -> Any:
        return read_json_object(listing.fetch(path)).get(key) if path in listing.paths else None

    def shards(folder: str) -> list[str]:
        entries = manifest(posixpath.join(folder, "state.json"), "_data_files") or ()
        return [posixpath.join(folder, entry["filename"]) for entry in entries]

    if splits := manifest("dataset_dict.json", "splits"):
        return _declared(listing, {"default": {split: shards(split) for split in splits}}, "default")
    if whole := shards(""):
        layout = _declared(listing, {"default": {UNSPLIT: whole}}, "default")
        return dataclasses.replace(layout, saved_from=manifest("state.json", "_split") or "")
    return None


@contextlib.contextmanager
def _skeleton(names: Mapping[str, str]) -> Iterator[tuple[str, Callable[[Iterable[str]], list[str]]]]:
    """A folder with an empty file for each of the names, and a function from patterns to the keys that match."""
    from datasets.data_files import resolve_pattern

    with tempfile.TemporaryDirectory() as root:
        keys = collections.defaultdict(list)
        for key, name in names.items():
            file = Path(root, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
            keys[file].append(key)

        def matching(patterns: Iterable[str]) -> list[str]:
            found = []
            for pattern in patterns:
                if pattern.startswith("/") or ":" in pattern or ".." in pattern.split("/"):
                    raise ValueError(f"{pattern} is outside the set")
                try:
                    matches = sorted(resolve_pattern(posixpath.normpath(pattern), root))
                except FileNotFoundError:
                    # A file that is named outright stays in, so that its split is refused for the lack of it.
                    found += [] if re.search(r"[*?\[]", pattern) else [pattern]
                    continue
                found += [key for match in matches for key in keys[Path(match)]]
            return list(dict.fromkeys(found))

        yield root, matching
