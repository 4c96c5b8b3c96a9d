"""`checkpoint.keep_best`: which step has the best value of a metric."""

import difflib
import math
from collections.abc import Mapping
from typing import Any

from maxqwen.config.schema import CheckpointConfig
from maxqwen.errors import UserError

type Best = dict[str, Any]  # its metric, value and step


def best_so_far(config: CheckpointConfig, earlier: Best | None, step: int, metrics: Mapping[str, float]) -> Best | None:
    """The best after this step. Of equal values the first counts, and step 0 has no checkpoint to keep."""
    name = config.keep_best
    if name is None or (earlier and earlier["metric"] != name):
        earlier = None
    if name is None:
        return None
    is_whole = not any(key.endswith("/outage") for key in metrics)
    if name not in metrics and not earlier and is_whole:
        _check_name(name, step, metrics)
    if not step or not math.isfinite(metrics.get(name, math.nan)):
        return earlier
    wants_lowest = config.best_is == "lowest" or (config.best_is == "auto" and name.endswith("loss"))
    sign = -1 if wants_lowest else 1
    if earlier and sign * metrics[name] <= sign * earlier["value"]:
        return earlier
    return {"metric": name, "value": float(metrics[name]), "step": step}


def _check_name(name: str, step: int, metrics: Mapping[str, float]) -> None:
    """Refuses a name at the first report that should have had it."""
    is_evaluated = "time/eval" in metrics
    if is_evaluated if name.startswith("eval/") else step > 0:
        near = difflib.get_close_matches(name, metrics, n=3, cutoff=0.4)
        hint = f"Did you mean {' or '.join(near)}?" if near else "metrics.jsonl has the names."
        raise UserError(f"checkpoint.keep_best: this run logs no metric {name}. {hint}")
