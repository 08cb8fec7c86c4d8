"""`benchmarks.publish`, on made-up figures and a copy of the docs."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import models, publish, report
from benchmarks.accuracy import Accuracy, Error
from benchmarks.measure import Row

ROOT = Path(__file__).parents[2]
PAGE, CHART = "docs/performance.md", "docs/chart.svg"


def row(name, mode="forward", error=0.5, peaks=(), **us):
    accuracy = {"normc": Accuracy((Error("y", 1e-3, error),))}
    return Row(name, mode, {"floor": 100.0, **us}, dict(peaks), accuracy)


ROWS = [
    row("ln-vit", normc=100, eager=800, compile=200),
    row("rms-llama", normc=150, eager=300, liger=120),
    row("ln-vit", "train", normc=100, eager=400, peaks={"normc": 2e6, "eager": 5e6}),
]


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()
    for name in ("README.md", PAGE):
        shutil.copy(ROOT / name, name)


def saved(name, rows, card="NVIDIA <Test>"):
    report.write_json(Path(name), {"card": card, "versions": {"torch": "0.1"}}, rows)
    return name


def published(*arguments):
    publish.main([*arguments, "--root", "."])
    return Path(PAGE).read_text(encoding="utf-8")


def test_it_writes_means_losses_and_memory():
    page = published(saved("a.json", ROWS))
    assert "NVIDIA <Test>; torch 0.1." in page
    assert "| Workloads, forward | 1.22 | 4.00 | 2.00 | 0.80 | 1.26 | 1 of 2 |" in page
    assert "forward: 150.0 µs against a target of 110.0; 150.0 µs against Liger's 120.0." in page
    assert "| `ln-vit` | 2.0 | 5.0 |" in page and "| Tuned |" not in page
    readme = Path("README.md").read_text(encoding="utf-8")
    assert "1.26× (forward) and 4.00× (train)" in readme and "by over 3% and 0.5 µs: 1." in readme
    assert published("a.json") == page


def test_the_chart_names_the_card_and_puts_slower_to_the_right():
    published(saved("a.json", ROWS[:1]))
    svg = ElementTree.parse(CHART).getroot()
    assert "NVIDIA <Test>" in "".join(svg.itertext())
    marks = {mark.get("class"): mark.get("transform") for mark in svg.findall("{*}g")}
    x = {name: float(at.removeprefix("translate(").split()[0]) for name, at in marks.items()}
    assert x["eager"] - x["compile"] == pytest.approx(2 * (x["compile"] - x["normc"]), abs=0.3)
    assert x["eager"] > x["normc"]


def test_a_later_file_adds_rows_and_columns_and_replaces_figures():
    later = [row("ln-vit", normc=105, tuned=90, symbolic=130), row("bn-mlp", normc=1, eager=9)]
    page = published(saved("a.json", ROWS), saved("b.json", later))
    assert "| `ln-vit` | 100.0 | 105.0 | 1.05 | 110.0 | 90.0 | 130.0 | 800.0 | 200.0 |" in page
    assert "tuning gains 17%; symbolic sizes cost 24%" in page and "| Sweep, forward |" in page


def test_a_peer_keeps_its_lowest_time():
    later = [row("ln-vit", normc=105, eager=700, compile=400)]
    page = published(saved("a.json", ROWS), saved("b.json", later))
    assert "| `ln-vit` | 100.0 | 105.0 | 1.05 | 110.0 | 700.0 | 200.0 |" in page


def test_wrong_and_lost_rows_are_listed_and_never_counted():
    bad = [
        row("rms-llama", error=float("inf"), normc=1, eager=900),
        Row("ln-vit", "train", failures={"lost": "the process died"}),
    ]
    page = published(saved("a.json", ROWS), saved("b.json", bad))
    assert "| Workloads, both | 1.00 | 8.00 | 2.00 | - | 2.00 | 1 of 3 |" in page
    assert "normc is wrong" in page and "the process died" in page
    assert "rms-llama" not in Path(CHART).read_text(encoding="utf-8")
    assert "the process died" not in published("b.json", "a.json")


def test_the_models_table_stays_until_it_is_replaced():
    rows = [
        models.Row("vae-decode", "contiguous", "compile", 30.0, 1.0, 4.0),
        models.Row("vae-decode", "contiguous", "normc", 20.0, 1.0, 3.0),
        models.Row("vae-decode", "contiguous", "eager", failure="out of memory"),
    ]
    document = {"card": "NVIDIA Other", "torch": "0.2", "rows": [*map(asdict, rows)]}
    Path("m.json").write_text(json.dumps(document))
    page = published(saved("a.json", ROWS), "--models", "m.json")
    assert "NVIDIA Other; torch 0.2." in page and "20.0 ms, 3.0 GB (contiguous) | 1.50 |" in page
    assert "`vae-decode/contiguous/eager`" in page and published("a.json") == page


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.json", "other.json"], "other.json is from an NVIDIA Other"),
        (["alone.json"], "beside a peer"),
        (["README.md"], "is not JSON"),
        (["missing.json"], "missing.json"),
        (["a.json", "--models", "a.json"], "benchmarks.models"),
    ],
)
def test_bad_files_change_nothing(files, message):
    saved("a.json", ROWS)
    saved("other.json", ROWS, "NVIDIA Other")
    saved("alone.json", [row("ln-vit", normc=100)])
    with pytest.raises(SystemExit, match=message):
        published(*files)
    assert Path(PAGE).read_bytes() == (ROOT / PAGE).read_bytes() and not Path(CHART).exists()
