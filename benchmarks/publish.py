"""Puts the benchmarks' JSON into the docs: the chart, the tables and the README's headline."""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import chart, models, report
from benchmarks.accuracy import Accuracy, Error
from benchmarks.contenders import PEERS
from benchmarks.measure import Row
from benchmarks.report import _number, _ratio, _remarks
from benchmarks.workloads import BY_NAME, MODES, SWEEP, WORKLOADS, Workload

Document = dict[str, Any]
CHART = "chart.svg"
TITLES = {**chart.TITLES, "floor": "Floor", "tuned": "Tuned", "symbolic": "Symbolic"}
NOT_MEASURED = "Not measured in this run."


class Refused(Exception):
    """The files cannot be published."""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    add = parser.add_argument
    add("results", nargs="+", type=Path, help="of python -m benchmarks")
    add("--models", nargs="+", type=Path, default=[], help="of python -m benchmarks.models")
    add("--root", type=Path, default=Path(__file__).parents[1], help="the checkout to write into")
    options = parser.parse_args(argv)
    try:
        files = pages(options.root, options.results, options.models)
    except (Refused, OSError) as error:
        sys.exit(f"Nothing was published: {error}")
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")
        print(f"Wrote {path}")


def pages(root: Path, results: Sequence[Path], whole_models: Sequence[Path]) -> dict[Path, str]:
    """The new text of each file. Without `whole_models`, their table stays as it is."""
    documents = _read(results, "versions", "python -m benchmarks")
    card, rows = documents[0]["card"], merged(documents)
    targeted, swept = _among(WORKLOADS, rows), _among(SWEEP, rows)
    if not (gains := report.geometric_means(targeted)):
        raise Refused("no workload has a right result beside a peer's time")
    sections = {
        "summary": f"![{chart.caption(card)}]({CHART})\n\n{_summary(documents, targeted, swept)}",
        "losses": _losses(targeted + swept),
        "workloads": _times(targeted),
        "memory": _memory(targeted),
        "sweep": _times(swept),
        "jobs": _jobs(targeted + swept),
    }
    if whole_models:
        sections["models"] = _models(_read(whole_models, "torch", "python -m benchmarks.models"))
    means = " and ".join(f"{gains[m]:.2f}× ({m})" for m in MODES if m in gains)
    headline = (
        f"![{chart.caption(card)}](docs/{CHART})\n\n"
        f"On an {card}, without tuning, normc's speed over the best of its peers is {means}, "
        f"as geometric means. Of the {len(targeted)} timings, {_count(targeted, 'met')} meet their "
        f"targets. Timings that trail a peer by over {report.PEER_MARGIN:.0%} and "
        f"{report.PEER_MARGIN_US} µs: {sum(map(_behind, targeted))}. "
        "[Every loss is listed](docs/performance.md#losses)."
    )
    page, readme = root / "docs" / "performance.md", root / "README.md"
    return {
        root / "docs" / CHART: chart.draw(card, [row for row in targeted if _counts(row)]),
        page: _filled(page, sections),
        readme: _filled(readme, {"headline": headline}),
    }


def merged(documents: Iterable[Document]) -> dict[tuple[str, str], Row]:
    """A later file replaces the figures of the contenders that it ran, and keeps the others'.

    A peer keeps its lowest time, since Inductor's own tuning can settle on a slower kernel.
    """
    rows: dict[tuple[str, str], Row] = {}
    for record in (record for document in documents for record in document["rows"]):
        key = record["name"], record["mode"]
        if record["name"] not in BY_NAME:
            raise Refused(f"there is no workload called {record['name']!r}")
        row = rows.setdefault(key, Row(*key))
        whole = {"lost", "inputs"}
        if whole & {*record["failures"], *row.failures}:
            row = rows[key] = Row(*key)
        accuracy = {
            contender: Accuracy(tuple(Error(**error) for error in found["errors"]))
            for contender, found in record["accuracy"].items()
        }
        earlier = {peer: row.us[peer] for peer in PEERS if peer in row.us}
        for name in ("us", "peak_bytes", "accuracy", "failures"):
            figures = getattr(row, name)
            for contender in (*record["us"], *record["failures"]):
                figures.pop(contender, None)
            figures.update(accuracy if name == "accuracy" else record[name])
        row.us |= {peer: min(us, row.us[peer]) for peer, us in earlier.items() if peer in row.us}
    return rows


def _read(paths: Sequence[Path], key: str, command: str) -> list[Document]:
    documents = []
    for path in paths:
        try:
            document = json.loads(path.read_bytes())
        except ValueError as error:
            raise Refused(f"{path} is not JSON: {error}") from None
        if not isinstance(document, dict) or not {"card", "rows", key} <= document.keys():
            raise Refused(f"{path} does not hold the timings of `{command} --json`")
        if documents and (card := documents[0]["card"]) != document["card"]:
            raise Refused(f"{path} is from an {document['card']}, but {paths[0]} from an {card}")
        documents.append(document)
    return documents


def _filled(path: Path, sections: Mapping[str, str]) -> str:
    text = path.read_text(encoding="utf-8")
    for name, body in sections.items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        if not (found := re.search(f"{begin}.*?{end}", text, re.S)):
            raise Refused(f"{path} lacks {begin} and {end}")
        text = text.replace(found[0], f"{begin}\n\n{body}\n\n{end}")
    return text


def _among(workloads: Sequence[Workload], rows: Mapping[tuple[str, str], Row]) -> list[Row]:
    return [rows[w.name, mode] for w in workloads for mode in MODES if (w.name, mode) in rows]


def _counts(row: Row) -> bool:
    return report.verdict(row) not in ("WRONG", "FAILED")


def _behind(row: Row) -> bool:
    """Unlike the verdict, this also tells of a row that has missed its target."""
    if not (_counts(row) and (peer := report.best_peer(row))):
        return False
    margin = max(report.PEER_MARGIN * row.us[peer], report.PEER_MARGIN_US)
    return row.us["normc"] > row.us[peer] + margin


def _count(rows: Sequence[Row], verdict: str) -> int:
    return sum(report.verdict(row) == verdict for row in rows)


def _summary(documents: Sequence[Document], targeted: Sequence[Row], swept: Sequence[Row]) -> str:
    versions = dict.fromkeys(f"{k} {v}" for d in documents for k, v in d["versions"].items())
    peers, lines = _present(PEERS, [*targeted, *swept]), []
    for title, rows in (("Workloads", targeted), ("Sweep", swept)):
        for mode in (*MODES, "both"):
            if chosen := [row for row in rows if mode in (row.mode, "both")]:
                right = list(filter(_counts, chosen))
                means = [_mean(_ratio(row, "normc", "floor") for row in right)]
                means += [_mean(_ratio(row, peer, "normc") for row in right) for peer in peers]
                means.append(_mean(map(report.gain, right)))
                met = f"{_count(chosen, 'met')} of {len(chosen)}"
                lines.append([f"{title}, {mode}", *means, met])
    gains = [f"Speed-up over {TITLES[peer]}" for peer in peers]
    table = _table(["Geometric mean", "× floor", *gains, "Over the best peer", "Met"], lines)
    return f"{documents[0]['card']}; {', '.join(versions)}.\n\n{table}"


def _losses(rows: Sequence[Row]) -> str:
    lines = []
    for row in rows:
        limit, found = report.limit_us(row), _remarks(row)
        if _behind(row):
            peer = report.best_peer(row)
            found.insert(0, f"{row.us['normc']:.1f} µs against {TITLES[peer]}'s {row.us[peer]:.1f}")
        if report.verdict(row) == "MISSED":
            found.insert(0, f"{row.us['normc']:.1f} µs against a target of {limit:.1f}")
        if found:
            lines.append(f"- `{row.name}` {row.mode}: {'; '.join(found)}.")
    return "\n".join(lines) or "None: every timing meets its target, and none trails a peer."


def _times(rows: Sequence[Row]) -> str:
    tables = []
    for mode in MODES:
        if chosen := [row for row in rows if row.mode == mode]:
            others = _present(("tuned", "symbolic", *PEERS), chosen)
            titles = [mode.title(), "Floor", "normc", "× floor", "Target", *map(TITLES.get, others)]
            lines = [
                [
                    f"`{row.name}`",
                    _number(row.us.get("floor"), 1),
                    _number(row.us.get("normc"), 1),
                    _number(_ratio(row, "normc", "floor"), 2),
                    _number(report.limit_us(row), 1),
                    *(_number(row.us.get(other), 1) for other in others),
                    _number(report.gain(row) if _counts(row) else None, 2),
                    report.verdict(row).lower(),
                ]
                for row in chosen
            ]
            tables.append(_table([*titles, "Gain", "Verdict"], lines))
    return "\n\n".join(tables) or NOT_MEASURED


def _memory(rows: Sequence[Row]) -> str:
    weighed = [row for row in rows if row.peak_bytes]
    shown = [c for c in ("normc", *PEERS) if any(c in row.peak_bytes for row in weighed)]
    lines = []
    for row in weighed:
        peaks = (row.peak_bytes[c] / 1e6 if c in row.peak_bytes else None for c in shown)
        lines.append([f"`{row.name}`", *(_number(peak, 1) for peak in peaks)])
    return _table(["Train", *map(TITLES.get, shown)], lines) if lines else NOT_MEASURED


def _jobs(rows: Sequence[Row]) -> str:
    lines = []
    for name in dict.fromkeys(row.name for row in rows):
        job = BY_NAME[name].job
        x = f"{'×'.join(map(str, job.x.shape))} {job.x.dtype}"
        layout = ", channels-last" * (job.x.layout == "channels_last")
        lines.append(f"| `{name}` | {job.description} | {x}{layout} |")
    return "\n".join(["| Name | Job | Input |", "|---|---|---|", *lines])


def _models(documents: Sequence[Document]) -> str:
    rows = [models.Row(**record) for document in documents for record in document["rows"]]
    latest = {(row.model, row.layout, row.contender): row for row in rows}
    failed = [f"`{'/'.join(key)}`" for key, row in latest.items() if row.ms is None]
    machine = f"{documents[0]['card']}; torch {documents[-1]['torch']}."
    text = f"{machine}\n\n{models.summary(list(latest.values()))}"
    return f"{text}\n\nFailed or ran out of time: {', '.join(failed)}." if failed else text


def _present(contenders: Sequence[str], rows: Sequence[Row]) -> list[str]:
    return [contender for contender in contenders if any(contender in row.us for row in rows)]


def _table(titles: Sequence[object], lines: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(titles) - 1)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in (titles, rule, *lines))


def _mean(ratios: Iterable[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio]
    return _number(statistics.geometric_mean(known) if known else None, 2)


if __name__ == "__main__":
    main()
