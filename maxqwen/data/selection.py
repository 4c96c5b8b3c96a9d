"""Picks the files of one config and split, and accounts for those that it leaves out."""

import collections
import fnmatch
import logging
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence

from maxqwen.data.layout import SHARD, UNSPLIT, Layout, Listing, Splits, is_metadata, label, named_splits, read_layout
from maxqwen.data.tables import FORMATS, split_format
from maxqwen.errors import UserError

_log = logging.getLogger(__name__)

# What lies beside data, and that nobody would expect to be read.
_NOT_ROWS = re.compile(r"[^.]*|(?:licen[cs]e|readme|citation).*|.*\.(?:md|py|ipynb|sh|ya?ml|log|png|jpg|svg|pdf)", re.I)
_SHOWN = 4


def choose_files(listing: Listing, selectors: Sequence[str], purpose: str, pattern: str | None = None) -> list[str]:
    """Picks the files to read, and refuses a choice that would lose rows in silence.

    `selectors` followed the set's name: a config, a split or both. Without a split, `purpose` is the split. `pattern`
    is what the listing's files were found by, if it is not a whole folder.
    """
    data = listing.data_paths
    if not data:
        raise UserError(f"{listing.name} has no file whose name ends in one of {', '.join(FORMATS)}")
    if len(selectors) == 1 and re.search(r"[*./]", selectors[0]) and (matches := fnmatch.filter(data, selectors[0])):
        listing = Listing(f"{listing.name}:{selectors[0]}", matches, listing.fetch, listing.on_hub)
        return choose_files(listing, (), purpose, selectors[0])
    if pattern and not selectors and _are_one_split(data, purpose):
        chosen = data
        _warn_of_other_splits(listing.name, purpose, data)
    else:
        chosen = _from_layout(listing, selectors, purpose)
    _check_shards(listing, chosen, pattern or "*")
    unread = [path for path in listing.paths if not split_format(path)[1] and not is_metadata(path)]
    if unread := [path for path in unread if not _NOT_ROWS.fullmatch(posixpath.basename(path))]:
        _log.warning("%s: left out %s, in a format that is not read.", listing.name, _some(unread))
    _log.info("%s: reading %s", listing.name, _some(chosen))
    return chosen


def _are_one_split(paths: Sequence[str], purpose: str) -> bool:
    named = [named_splits(path) for path in paths]
    return all(each <= {purpose} for each in named) or all(each == named[0] and len(each) == 1 for each in named)


def _warn_of_other_splits(name: str, split: str, paths: Iterable[str]) -> None:
    """For files that the user or the set's author chose outright."""
    meant = named_splits(split)
    others = {other for each in map(named_splits, paths) if meant and not each & meant for other in each}
    if others:
        _log.warning("%s is read as the %s split, though it holds %s data.", name, split, _some(sorted(others)))


def _from_layout(listing: Listing, selectors: Sequence[str], purpose: str) -> list[str]:
    layout = read_layout(listing)
    config, named = _config(listing.name, layout, selectors)
    splits = layout.configs[config]
    split = named or purpose
    # On the hub, files without a split are "train". A folder of them is for whatever it was given for.
    serves_unsplit = split == "train" or not (named or listing.on_hub)
    key = UNSPLIT if UNSPLIT in splits and serves_unsplit else split
    if key not in splits:
        return _by_stem(listing.name, layout, config, split)
    chosen = splits[key]
    if absent := sorted(set(chosen) - set(listing.paths)):
        raise UserError(f"{listing.name} declares {_some(absent)}, which is missing or in a format that is not read")
    if not chosen:
        raise UserError(f"{listing.name} has no files for its split {split!r}")
    left_out = {"is in no split": layout.unplaced[config]}
    if layout.declared:
        _warn_of_other_splits(listing.name, split, [layout.saved_from, *chosen])
    else:
        _check_names(listing.name, splits, key)
        # To the library, data/train_2-00000-of-00001.parquet is a split of its own.
        akin = [path for other in splits if other != key and key in named_splits(other) for path in splits[other]]
        left_out |= {f"is not in the split {split!r}": akin, "has a twin in another format": _copies(chosen)}
    for reason, paths in left_out.items():
        if paths and not (named or listing.on_hub or layout.declared):
            raise UserError(
                f"{listing.name}: {_some(paths)} {reason}, so its rows would be lost. Rename or move it, give a "
                f"pattern that matches the files to read, or add :{key or 'train'} to the source to leave it out"
            )
        if paths:
            _log.warning("%s: left out %s, which %s.", listing.name, _some(paths), reason)
    return [path for path in chosen if not any(path in paths for paths in left_out.values())]


def _by_stem(name: str, layout: Layout, config: str, split: str) -> list[str]:
    """The files that are called `split`, as hard.jsonl and dev/0.jsonl are, though they are not a split."""
    splits = layout.configs[config]
    paths = {*layout.unplaced[config], *(path for each in splits.values() for path in each)}
    chosen = sorted(path for path in paths if split in (label(path), posixpath.basename(posixpath.dirname(path))))
    # A card that puts test.jsonl in "train" has not made it a test split.
    if chosen and not (layout.declared and split in ("train", "test")):
        copies = _copies(chosen)
        if copies:
            _log.warning("%s: left out %s, which has a twin in another format.", name, _some(copies))
        return [path for path in chosen if path not in copies]
    has_several = len(layout.configs) > 1
    raise UserError(
        f"{name} has no split {split!r}; write {name}{f':{config}' if has_several else ''}:SPLIT with one of "
        + ", ".join(dict.fromkeys([*(each or "train" for each in splits), *map(label, layout.unplaced[config])]))
        + (f". Its configs are {', '.join(layout.configs)}" if has_several else "")
    )


def _config(name: str, layout: Layout, selectors: Sequence[str]) -> tuple[str, str | None]:
    """The config, and the split if one is named."""
    configs = ", ".join(layout.configs)
    if len(selectors) == 2 or (selectors and selectors[0] in layout.configs):
        config, *selectors = selectors
        if config not in layout.configs:
            raise UserError(f"{name} has no config {config!r}; choose one of {configs}")
    elif layout.default is None:
        raise UserError(
            f"{name} has several configs or subfolders; write {name}:CONFIG with one of {configs}, "
            "or give a pattern that matches the files to read"
        )
    else:
        config = layout.default
        if len(layout.configs) > 1:
            _log.warning("%s: only the config %s is read, of %s.", name, config, _some(layout.configs))
    return config, selectors[0] if selectors else None


def _check_names(name: str, splits: Splits, split: str) -> None:
    """Refuses train_test.jsonl, which the library puts in both splits, and train/test.jsonl."""
    elsewhere = {path for other, paths in splits.items() if other != split for path in paths}
    for path in splits[split]:
        in_filename = named_splits(posixpath.basename(path))
        if path in elsewhere or (in_filename and not named_splits(split) <= in_filename):
            raise UserError(
                f"{name}: the path {path} names more than one split. Rename it, or give a pattern that matches the "
                "files to read"
            )


def _copies(paths: Sequence[str]) -> list[str]:
    """Of files that differ only in format, all but those in the one that is best to read."""
    ranks: dict[str, dict[str, tuple[int, int]]] = collections.defaultdict(dict)
    for path in paths:
        stem, suffix = split_format(path)
        ranks[SHARD.sub("", stem)][path] = FORMATS.index(suffix), len(path) - len(stem)
    best = {stem: min(group.values()) for stem, group in ranks.items()}
    return [path for stem, group in ranks.items() for path, rank in group.items() if rank != best[stem]]


def _check_shards(listing: Listing, paths: Iterable[str], pattern: str) -> None:
    """A shard that the pattern would not match is left out on purpose."""
    found: dict[tuple[str, str], dict[int, str]] = collections.defaultdict(dict)
    for path in paths:
        if shard := SHARD.search(split_format(path)[0]):
            found[path[: shard.start()], shard[2]][int(shard[1])] = path
    for (start, total), shards in found.items():
        end = next(iter(shards.values()))[len(f"{start}-00000") :]
        first = int(int(total) in shards)  # Some programs count from 1.
        absent = [f"{start}-{number:05}{end}" for number in range(first, first + int(total)) if number not in shards]
        if absent := fnmatch.filter(absent, pattern.replace("**/", "*")):
            raise UserError(f"{listing.name}: found {len(shards)} of the {int(total)} files, but not {_some(absent)}")


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(list(names)[:_SHOWN]) + more
