"""The quickstart with a slow environment, with and without overlap. It runs on CPU.

python -m benchmarks.overlap [SECONDS that the environment takes]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from maxqwen import Reply, grade

_STEPS = 12
_WARM_UP = 3


def slow_judge(reply: Reply, task: dict[str, Any]) -> dict[str, float]:
    """A reward that takes its time, as a remote judge does."""
    time.sleep(float(os.environ["JUDGE_SECONDS"]))
    return {"correct": grade(reply, task["answer"], reasoning_prefilled=reply.reasoning_prefilled).correct}


def median_times(staleness: int, judge_seconds: float) -> dict[str, float]:
    """The median seconds of each phase of a run, after its warm-up."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"output_dir={folder}", f"steps={_STEPS}", f"rl.max_staleness={staleness}", "data.eval=null"]
        settings += [f"environment.name={Path(__file__).resolve()}:slow_judge", "checkpoint.every=0"]
        command = [sys.executable, "-m", "maxqwen", "rl", "quickstart", *settings]
        subprocess.run(command, env=os.environ | {"JUDGE_SECONDS": str(judge_seconds)}, stdout=sys.stderr, check=True)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    # The last step has no later one to sample.
    rows = [json.loads(line) for line in lines[_WARM_UP:-1]]
    return {name: statistics.median(row[name] for row in rows) for name in rows[0] if name.startswith("time/")}


def main() -> None:
    """Prints the times with and without the overlap."""
    judge_seconds = float(sys.argv[1]) if sys.argv[1:] else 1.0
    for staleness in (0, 2):
        times = median_times(staleness, judge_seconds)
        print(f"rl.max_staleness={staleness}:", "  ".join(f"{name} {value:.2f}" for name, value in times.items()))


if __name__ == "__main__":
    main()
