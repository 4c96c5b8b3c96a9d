"""Draws each row's ratio to its peers.    python -m benchmarks.plot results.json picture.png"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def draw(report: dict[str, Any]) -> Figure:
    """The chart of a benchmark report."""
    ratios = {
        f"{name} against {peer}": ratio for name, row in report["rows"].items() for peer, ratio in row["ratios"].items()
    }
    if not ratios:
        raise ValueError("no row of this report has both our side and a peer's")
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.2f×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"The peer's time over ours, on one {report['card']}")
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="what python -m benchmarks wrote")
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    try:
        draw(json.loads(arguments.report.read_text())).savefig(arguments.picture)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    except (LookupError, TypeError, AttributeError, RecursionError):
        parser.error(f"{arguments.report} is not a report of python -m benchmarks")
