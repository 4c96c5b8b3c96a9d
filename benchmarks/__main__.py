"""Times maxqwen and its peers on one card, each side in a process of its own, and writes the figures as JSON."""

import argparse
import json
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.harness import OURS, Row, find_rows, measure

_CEILINGS = {"bytes_per_s": "ceilings/copy", "flops_per_s": "ceilings/matmul"}
_RATES = {"flops_per_s": "flops", "bytes_per_s": "bytes_moved", "tokens_per_s": "tokens"}


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if a side crashed or was wrong. A missing peer is reported, but is no failure."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="MODULE or MODULE/variant; all rows if none is named")
    parser.add_argument("--out", type=Path, metavar="FILE", help="where the JSON goes (runs/benchmarks.json)")
    parser.add_argument("--list", action="store_true", help="name the rows and their sides")
    parser.add_argument("--side", help="run only this side of one row, in this process, as a profiler needs")
    parser.add_argument("--no-ceilings", action="store_true", help="do not measure the copy and matmul ceilings")
    parser.add_argument("--on-cpu", action="store_true", help="run even if jax sees no accelerator")
    parser.add_argument("--peer-python", default=sys.executable, metavar="PATH", help="the peers' interpreter")
    args = parser.parse_args(argv)
    try:
        rows = find_rows(args.rows)
    except LookupError as error:
        parser.error(str(error))

    if args.list:
        for name, row in rows.items():
            print(f"{name}: {row.title} [{', '.join(row.sides)}]")
        return 0
    if args.side:
        row = next(iter(rows.values()))
        if len(rows) != 1 or args.side not in row.sides:
            parser.error("--side takes one row and one of its sides; see --list")
        result = measure(row.sides[args.side], row.tolerance, on_cpu=args.on_cpu)
        if args.out:
            _write(args.out, result)
        else:
            print(json.dumps(result, indent=2))
        return int(_fails(args.side, result))

    if not args.no_ceilings:
        rows = find_rows(list(_CEILINGS.values())) | rows
    out = args.out or Path("runs/benchmarks.json")
    report: dict[str, Any] = {"date": f"{datetime.now(UTC):%Y-%m-%d}", "card": None, "versions": {}, "rows": {}}
    for name, row in rows.items():
        sides = {}
        for side in row.sides:
            python = sys.executable if side == OURS else args.peer_python
            result = _spawn(name, side, python, args.on_cpu)
            sides[side] = result
            report["card"] = report["card"] or result.get("card")
            report["versions"] |= result.pop("versions", {})
            report["rows"][name] = _compare(row, sides, report["rows"])
            _write(out, report)  # after every side, so that an interrupted run keeps what it has
    print(_table(report), f"Written to {out}", sep="\n")
    return int(any(_fails(side, result) for row in report["rows"].values() for side, result in row["sides"].items()))


def _fails(side: str, result: dict[str, Any]) -> bool:
    return result["status"] != "ok" and (side == OURS or result["status"] != "missing")


def _spawn(row: str, side: str, python: str, on_cpu: bool) -> dict[str, Any]:
    print(f"{row}: {side}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "side.json")
        try:
            command = [python, "-m", "benchmarks", row, "--side", side, "--out", str(out), *["--on-cpu"] * on_cpu]
            status = subprocess.run(command, stdout=sys.stderr).returncode
        except OSError as error:
            return {"status": "failed", "reason": f"cannot start {python}: {error.strerror}"}
        if out.exists():
            return json.loads(out.read_text())
    return {"status": "failed", "reason": f"exit status {status}; its output is above"}


def _compare(row: Row, sides: dict[str, dict[str, Any]], earlier: dict[str, Any]) -> dict[str, Any]:
    """Adds each side's rates, our ratio to each peer (above 1, ours is faster) and our share of the nearer ceiling."""
    timed = {side: result for side, result in sides.items() if result["status"] == "ok"}
    work = {"flops": row.flops, "bytes_moved": row.bytes_moved, "tokens": row.tokens}
    for result in timed.values():
        amounts = {rate: result.get(name, work[name]) for rate, name in _RATES.items()}
        result |= {rate: amount / result["ms"] * 1e3 for rate, amount in amounts.items() if amount}
    ours = timed.pop(OURS, {})
    ceilings = {rate: earlier[name]["sides"][OURS].get(rate) for rate, name in _CEILINGS.items() if name in earlier}
    shares = [ours[rate] / ceiling for rate, ceiling in ceilings.items() if ceiling and rate in ours]
    ratios = {peer: result["ms"] / ours["ms"] for peer, result in timed.items() if ours}
    return {"title": row.title, "sides": sides, "ratios": ratios, "share_of_ceiling": max(shares, default=None)}


def _table(report: dict[str, Any]) -> str:
    lines = [f"{report['card'] or 'No card'}: medians; a ratio above 1 means that ours is faster"]
    units = (("flops_per_s", 1e12, "TFLOP/s"), ("bytes_per_s", 1e9, "GB/s"), ("tokens_per_s", 1, "tokens/s"))
    width = max(len(name) + len(side) for name, row in report["rows"].items() for side in row["sides"]) + 2
    for name, row in report["rows"].items():
        for side, result in row["sides"].items():
            if result["status"] == "ok":
                cells = [f"{result['ms']:10.3f} ms"]
                cells += [f"{result[rate] / scale:,.0f} {unit}" for rate, scale, unit in units if rate in result]
            else:
                cells = [f"{result['status']}: {result['reason']}"]
            if side in row["ratios"]:
                cells.append(f"ratio {row['ratios'][side]:.2f}")
            if side == OURS and row["share_of_ceiling"]:
                cells.append(f"{row['share_of_ceiling']:.0%} of the ceiling")
            lines.append("  ".join([f"{name}  {side}".ljust(width), *cells]))
    return "\n".join(lines)


def _write(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(main())
