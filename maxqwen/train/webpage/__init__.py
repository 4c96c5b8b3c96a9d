"""A run's curves and episodes as one HTML page, which needs no other file and no network."""

import base64
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator
from importlib import resources
from typing import Any

from etils import epath

from maxqwen.errors import UserError
from maxqwen.storage import files
from maxqwen.train.loggers.journal import open_records
from maxqwen.train.report import plain

_log = logging.getLogger(__name__)

_FIRST_LINE = b"<!doctype html><!-- maxqwen report -->\n"


def write_page(run: epath.Path, path: epath.Path, most_episodes: int) -> None:
    """Writes the page of a run, which may still be going. It replaces no file but an earlier such page."""
    with files.reading(run):
        if not (run / "metrics.jsonl").exists():
            raise UserError(f"{run} is not a run's folder: it has no metrics.jsonl")
        if path.exists() and (path.is_dir() or not path.read_bytes().startswith(_FIRST_LINE)):
            raise UserError(f"{path} exists and is not a report; give another --output")
        metrics = list(_rows(run / "metrics.jsonl"))
        episodes, total = _episodes(run / "samples.jsonl", most_episodes)
    data = {"name": str(run), "metrics": metrics, "episodes": episodes, "total": total}
    files.replace(path, [_FIRST_LINE, _html(data).encode()])


def _html(data: dict[str, Any]) -> str:
    folder = resources.files(__name__)
    script = (folder / "page.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # With no "<" in it, no text of a model's can end the element that holds the data.
    text = json.dumps(plain(data), separators=(",", ":")).replace("<", "\\u003c")
    page = (folder / "page.html").read_text("utf-8").replace("SCRIPT_DIGEST", digest)
    return f'{page}<script id="data" type="application/json">{text}</script>\n<script>{script}</script>\n'


def _episodes(path: epath.Path, most: int) -> tuple[list[dict[str, Any]], int]:
    """At most that many episodes, and the number of all. It keeps whole steps, evenly spaced back from the last."""
    if not path.exists():
        return [], 0
    counts = Counter(row["step"] for row in _rows(path))
    steps = sorted(counts, reverse=True)
    spacings = (steps[::stride] for stride in range(1, len(steps) + 1))
    kept = set(next((each for each in spacings if sum(counts[step] for step in each) <= most), steps[:1]))
    return [row for row in _rows(path, warns=False) if row["step"] in kept][:most], counts.total()


def _rows(path: epath.Path, *, warns: bool = True) -> Iterator[dict[str, Any]]:
    with open_records(path) as file:
        for number, line in enumerate(file, start=1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row
            elif warns and line.strip():
                _log.warning("%s:%d is damaged or half written, and is left out.", path, number)
