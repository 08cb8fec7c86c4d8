"""Puts the benchmarks' JSON into the docs: the chart, the tables and the README's figures."""

import argparse
import itertools
import json
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import chart, models, report
from benchmarks.accuracy import Accuracy, Error
from benchmarks.contenders import OURS, PEERS
from benchmarks.measure import Row
from benchmarks.report import _number, _ratio, _remarks
from benchmarks.workloads import BY_NAME, MODES, NEIGHBOURS, SWEEP, WORKLOADS, Workload

Document = dict[str, Any]
CHART = "chart.svg"
TITLES = {**chart.TITLES, "backend": "Backend", "tuned": "Tuned", "symbolic": "Symbolic"}
SETS = {"workloads": WORKLOADS, "neighbours": NEIGHBOURS, "sweep": SWEEP}  # by their sections
EARLIER = "From an earlier run: "
STEPS = {  # as the README names the whole models
    "vae-decode": "Stable Diffusion's VAE, decoding",
    "vae-train": "Stable Diffusion's VAE, training",
    "sd-unet": "Stable Diffusion's U-Net, denoising",
    "unet-3d": "MONAI's 3D U-Net, training",
    "resnet-50": "ResNet-50, training",
    "llama-block": "A layer of Llama 3, training",
    "wan-vae": "Wan's video VAE, decoding",
    "qwen3": "Two layers of Qwen3, training",
    "bert": "Two layers of BERT, training",
    "flux": "Three blocks of Flux, denoising",
}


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
    """The new text of each file. What the given files have no rows for stays as it is."""
    documents = _read(results, "versions", "python -m benchmarks")
    card, rows = documents[0]["card"], merged(documents)
    sets = {name: _among(workloads, rows) for name, workloads in SETS.items()}
    targeted, timed = sets["workloads"], [row for chosen in sets.values() for row in chosen]
    if not report.geometric_means(targeted or timed):
        raise Refused("no workload has a right result beside a peer's time")
    page, readme = root / "docs" / "performance.md", root / "README.md"
    text, kept = page.read_text(encoding="utf-8"), [name for name in SETS if not sets[name]]
    summary, losses = (_section(page, text, name)[1].strip() for name in ("summary", "losses"))
    earlier = _earlier(summary, tuple(f"| {name.title()}, " for name in kept))
    picture = [f"![{chart.caption(card)}]({CHART})"] if targeted else re.findall("^!.*", summary)
    sections = {
        "summary": "\n\n".join([*picture, _summary(documents, sets), *earlier]),
        "losses": _losses(timed, losses, kept),
        **{name: _times(chosen) for name, chosen in sets.items()},
        "memory": _memory(targeted),
        "jobs": _jobs(),
    }
    headlines = {"headline": _headline(card, targeted) if targeted else ""}
    if whole_models:
        timings = _read(whole_models, "torch", "python -m benchmarks.models")
        sections["models"] = _models(timings, _section(page, text, "models")[1].strip())
        headlines["models"] = _model_gains(sections["models"])
    files = {page: _filled(page, sections), readme: _filled(readme, headlines)}
    if targeted:
        files[root / "docs" / CHART] = chart.draw(card, [row for row in targeted if _counts(row)])
    return files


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
    documents: list[Document] = []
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
    """The file's text with these sections. An empty one keeps the text that it has."""
    text = path.read_text(encoding="utf-8")
    for name, body in sections.items():
        found = _section(path, text, name)
        if body:
            text = f"{text[: found.start(1)]}\n\n{body}\n\n{text[found.end(1) :]}"
    return text


def _section(path: Path, text: str, name: str) -> re.Match[str]:
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    if not (found := re.search(f"{begin}(.*?){end}", text, re.S)):
        raise Refused(f"{path} lacks {begin} and {end}")
    return found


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


def _backend_gain(row: Row) -> float | None:
    return _ratio(row, report.best_peer(row), "backend")


def _headline(card: str, rows: Sequence[Row]) -> str:
    def by_mode(gain: Callable[[Row], float | None]) -> str:
        gains = {m: [gain(row) for row in rows if row.mode == m and _counts(row)] for m in MODES}
        return " and ".join(f"{_mean(found)}× ({m})" for m, found in gains.items() if any(found))

    backend = by_mode(_backend_gain)
    through = f"For PyTorch code through the backend it is {backend}. " if backend else ""
    return (
        f"![{chart.caption(card)}](docs/{CHART})\n\n"
        f"On an {card}, without tuning, normc's speed over the best of its peers is "
        f"{by_mode(report.gain)}, as geometric means. {through}"
        f"Of the {len(rows)} timings, {_count(rows, 'met')} meet their targets. "
        f"Timings that trail a peer by over {report.PEER_MARGIN:.0%} and "
        f"{report.PEER_MARGIN_US} µs: {sum(map(_behind, rows))}. "
        "[Every loss is listed](docs/performance.md#losses)."
    )


def _summary(documents: Sequence[Document], sets: Mapping[str, Sequence[Row]]) -> str:
    versions = dict.fromkeys(f"{k} {v}" for d in documents for k, v in d["versions"].items())
    timed = [row for rows in sets.values() for row in rows]
    columns: dict[str, Callable[[Row], float | None]] = {
        "× floor": partial(_ratio, above="normc", below="floor"),
        **{
            f"Speed-up over {TITLES[peer]}": partial(_ratio, above=peer, below="normc")
            for peer in _present(PEERS, timed)
        },
        "Over the best peer": report.gain,
    }
    if _present(["backend"], timed):
        columns["Backend, × floor"] = partial(_ratio, above="backend", below="floor")
        columns["Backend over the best peer"] = _backend_gain
    lines = []
    for name, rows in sets.items():
        for mode in (*MODES, "both"):
            if chosen := [row for row in rows if mode in (row.mode, "both")]:
                means = [_mean(map(ratio, filter(_counts, chosen))) for ratio in columns.values()]
                met = f"{_count(chosen, 'met')} of {len(chosen)}"
                lines.append([f"{name.title()}, {mode}", *means, met])
    table = _table(["Geometric mean", *columns, "Met"], lines)
    return f"{documents[0]['card']}; {', '.join(versions)}.\n\n{table}"


def _earlier(old: str, starts: tuple[str, ...]) -> Iterator[str]:
    """The rows of `old` tables that begin so, under the card and columns that they had."""
    for machine, table in itertools.pairwise(old.split("\n\n")):
        lines = table.splitlines()
        if means := [line for line in lines if line.startswith(starts)]:
            yield EARLIER + machine.removeprefix(EARLIER)
            yield "\n".join([*lines[:2], *means])


def _losses(rows: Sequence[Row], old: str, kept: Sequence[str]) -> str:
    """Those of `rows`, then the lines of the `old` list that are about the sets in `kept`."""
    lines = []
    for row in rows:
        limit, found = report.limit_us(row), _remarks(row)
        if _behind(row) and (peer := report.best_peer(row)):
            found.insert(0, f"{row.us['normc']:.1f} µs against {TITLES[peer]}'s {row.us[peer]:.1f}")
        if report.verdict(row) == "MISSED":
            found.insert(0, f"{row.us['normc']:.1f} µs against a target of {limit:.1f}")
        if found:
            lines.append(f"- `{row.name}` {row.mode}: {'; '.join(found)}.")
    starts = tuple(f"- `{workload.name}` " for name in kept for workload in SETS[name])
    lines += [line for line in old.splitlines() if line.startswith(starts)]
    return "\n".join(lines) or "None: every timing meets its target, and none trails a peer."


def _times(rows: Sequence[Row]) -> str:
    tables = []
    for mode in MODES:
        if chosen := [row for row in rows if row.mode == mode]:
            others = _present((*OURS[1:], *PEERS), chosen)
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
    return "\n\n".join(tables)


def _memory(rows: Sequence[Row]) -> str:
    weighed = [row for row in rows if row.peak_bytes]
    shown = [c for c in ("normc", "backend", *PEERS) if any(c in row.peak_bytes for row in weighed)]
    lines = []
    for row in weighed:
        peaks = (row.peak_bytes[c] / 1e6 if c in row.peak_bytes else None for c in shown)
        lines.append([f"`{row.name}`", *(_number(peak, 1) for peak in peaks)])
    return _table(["Train", *map(TITLES.get, shown)], lines) if lines else ""


def _jobs() -> str:
    """All of them, since the page's tables may come from several runs."""
    lines = []
    for name, workload in BY_NAME.items():
        job = workload.job
        x = f"{'×'.join(map(str, job.x.shape))} {job.x.dtype}"
        layout = ", channels-last" * (job.x.layout == "channels_last")
        lines.append(f"| `{name}` | {job.description} | {x}{layout} |")
    return "\n".join(["| Name | Job | Input |", "|---|---|---|", *lines])


def _models(documents: Sequence[Document], old: str) -> str:
    rows = [models.Row(**record) for document in documents for record in document["rows"]]
    latest = {(row.model, row.layout, row.contender): row for row in rows}
    failed = [f"`{'/'.join(key)}`" for key, row in latest.items() if row.ms is None]
    machine = f"{documents[0]['card']}; torch {documents[-1]['torch']}."
    kept = tuple(f"| {name} |" for name in models.MODELS if all(r.model != name for r in rows))
    text = "\n\n".join([machine, models.summary(list(latest.values())), *_earlier(old, kept)])
    return f"{text}\n\nFailed or ran out of time: {', '.join(failed)}." if failed else text


def _model_gains(section: str) -> str:
    """The tables of `_models` as a short one, with the greatest gain first."""
    lines = []
    for machine, table in itertools.pairwise(section.split("\n\n")):
        card = machine.removeprefix(EARLIER).removeprefix("NVIDIA ").partition(";")[0]
        for line in table.splitlines()[2:]:
            name, *cells, gain, _ = line.strip("| ").split(" | ")
            times = [cell.partition(",")[0] for cell in cells]
            lines.append([STEPS[name], card, *times, gain])
    lines.sort(key=lambda line: line[-1], reverse=True)
    return _table(["Model", "Card", "Eager", "`torch.compile`", "normc", "Speed-up"], lines)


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
