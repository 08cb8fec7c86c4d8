"""The benchmark's verdicts, as a table and as JSON."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.contenders import PEERS
from benchmarks.measure import Row
from benchmarks.workloads import BY_NAME, MODES

# A row is behind a peer when it is slower by more than both of these.
PEER_MARGIN, PEER_MARGIN_US = 0.03, 0.5
TUNED_GAIN, SYMBOLIC_COST, BACKEND_COST = 1.05, 1.10, 1.10
WEIGHED = ("normc", "eager", "compile")
LEGEND = """\
Times are in microseconds. gain: the best peer's time over normc's. error: the share of the
tolerance used. k: kernels. MB: the peak memory of a training step for normc/eager/compile."""


def limit_us(row: Row) -> float | None:
    """The time that the row's target allows, if it has one against the floor."""
    target = BY_NAME[row.name].target(row.mode)
    if target is None or "floor" not in row.us or math.isinf(target.multiple):
        return None
    return target.limit_us(row.us["floor"])


def best_peer(row: Row) -> str | None:
    return min((peer for peer in PEERS if peer in row.us), key=row.us.__getitem__, default=None)


def gain(row: Row) -> float | None:
    return _ratio(row, best_peer(row), "normc")


def verdict(row: Row) -> str:
    """FAILED, WRONG, MISSED (its target), BEHIND (a peer), met, or "-" with nothing to meet."""
    if not all(accuracy.passed for accuracy in row.accuracy.values()):
        return "WRONG"
    if "normc" not in row.us or "floor" not in row.us:
        return "FAILED"
    ours, limit, peer = row.us["normc"], limit_us(row), best_peer(row)
    if limit is not None and ours > limit:
        return "MISSED"
    if peer and ours > row.us[peer] + max(PEER_MARGIN * row.us[peer], PEER_MARGIN_US):
        return "BEHIND"
    return "met" if limit or peer else "-"


def header(selected: Sequence[str]) -> str:
    titles = [title.rjust(width) for title, width, _ in _cells(Row("", ""), selected, None, "")]
    return f"{LEGEND}\n{'':23}{' '.join(titles)}"


def line(row: Row, selected: Sequence[str]) -> str:
    cells = _cells(row, selected, limit_us(row), verdict(row))
    return f"{row.name:15}{row.mode:8}{' '.join(text.rjust(width) for _, width, text in cells)}"


def summary(rows: Sequence[Row]) -> str:
    verdicts = [verdict(row) for row in rows]
    lines = [", ".join(f"{verdicts.count(v)} {v}" for v in sorted(set(verdicts) - {"-"}))]
    for modes, mean in geometric_means(rows).items():
        lines.append(f"Geometric mean against the best peer, {modes}: {mean:.2f}x")
    for row in rows:
        lines += [f"{row.name} {row.mode}: {remark}" for remark in _remarks(row)]
    return "\n".join(lines)


def geometric_means(rows: Sequence[Row]) -> dict[str, float]:
    """The gain over the best peer, in each mode and over all. Wrong results do not count."""
    gains = [(row.mode, g) for row in rows if (g := gain(row)) and verdict(row) != "WRONG"]
    groups = {mode: [g for m, g in gains if mode in (m, "all")] for mode in (*MODES, "all")}
    return {mode: statistics.geometric_mean(group) for mode, group in groups.items() if group}


def write_json(path: Path, machine: dict[str, Any], rows: Sequence[Row]) -> None:
    """Replaces the file in one step, so that a run that is cut off leaves it whole."""
    records = [
        {
            **asdict(row),
            "job": BY_NAME[row.name].job.description,
            "x": asdict(BY_NAME[row.name].job.x),
            "multiple_of_floor": _ratio(row, "normc", "floor"),
            "limit_us": limit_us(row),
            "best_peer": best_peer(row),
            "gain": gain(row),
            "verdict": verdict(row),
        }
        for row in rows
    ]
    document = {**machine, "geometric_means": geometric_means(rows), "rows": records}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(document, indent=1) + "\n")
    partial.replace(path)


def _cells(
    row: Row, selected: Sequence[str], limit: float | None, outcome: str
) -> list[tuple[str, int, str]]:
    """Each column's title, width and text."""
    kernels = row.kernels.get("normc", [])
    accuracy = row.accuracy.get("normc")
    cells = [
        ("floor", 6, _number(row.us.get("floor"), 1)),
        ("normc", 6, _number(row.us.get("normc"), 1)),
        ("xfloor", 6, _number(_ratio(row, "normc", "floor"), 2)),
        ("target", 6, _number(limit, 1)),
        ("", 6, outcome),
    ]
    cells += [(c, max(len(c), 7), _number(row.us.get(c), 1)) for c in selected if c != "normc"]
    if set(selected) & set(PEERS):
        cells += [("best", 7, best_peer(row) or "-"), ("gain", 5, _number(gain(row), 2))]
    peaks = [row.peak_bytes[c] / 1e6 if c in row.peak_bytes else None for c in WEIGHED]
    return [
        *cells,
        ("error", 5, _number(accuracy and accuracy.worst.share_of_tolerance, 2)),
        ("k", 2, _number(len(kernels) or row.launches, 0)),
        ("regs", 4, _number(max((k.registers or 0 for k in kernels), default=None), 0)),
        ("spill", 5, _number(max((k.spills or 0 for k in kernels), default=None), 0)),
        ("MB", 0, "/".join(_number(peak, 0) for peak in peaks) if row.peak_bytes else ""),
    ]


def _remarks(row: Row) -> list[str]:
    remarks = [f"{part}: {why.splitlines()[0][:160]}" for part, why in row.failures.items()]
    remarks += [f"{c} is wrong: {a.worst}" for c, a in row.accuracy.items() if not a.passed]
    if (ratio := _ratio(row, "normc", "tuned")) and ratio > TUNED_GAIN:
        remarks.append(f"tuning gains {ratio - 1:.0%}")
    if (ratio := _ratio(row, "symbolic", "normc")) and ratio > SYMBOLIC_COST:
        remarks.append(f"symbolic sizes cost {ratio - 1:.0%}")
    if (ratio := _ratio(row, "backend", "normc")) and ratio > BACKEND_COST:
        remarks.append(f"the backend takes {ratio - 1:.0%} longer than `nc.jit`")
    if (ratio := _ratio(row, "backend", "compile")) and ratio > 1 + PEER_MARGIN:
        remarks.append(f"the backend takes {ratio - 1:.0%} longer than Inductor alone")
    ours, *peers = (row.peak_bytes.get(c) for c in WEIGHED)
    if ours and (least := min(filter(None, peers), default=ours)) < ours:
        remarks.append(f"peak memory is {(ours - least) / 1e6:.3g} MB above a peer's")
    return remarks


def _ratio(row: Row, above: str | None, below: str) -> float | None:
    return row.us[above] / row.us[below] if above in row.us and below in row.us else None


def _number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"
