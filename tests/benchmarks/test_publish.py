"""`benchmarks.publish`, on made-up figures and a copy of the docs without theirs."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import chart, models, publish, report
from benchmarks.accuracy import Accuracy, Error
from benchmarks.contenders import PEERS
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
        text = (ROOT / name).read_text(encoding="utf-8")
        unmeasured = re.sub(r"(<!-- begin (\w+) -->).*?(<!-- end \2)", r"\1\3", text, flags=re.S)
        Path(name).write_text(unmeasured, encoding="utf-8")


def saved(name, rows, card="NVIDIA <Test>"):
    report.write_json(Path(name), {"card": card, "versions": {"torch": "0.1"}}, rows)
    return name


def published(*arguments):
    publish.main([*arguments, "--root", "."])
    return Path(PAGE).read_text(encoding="utf-8")


def section(page, name):
    return page.split(f"<!-- begin {name} -->")[1].split(f"<!-- end {name} -->")[0]


def test_it_writes_means_losses_and_memory():
    page = published(saved("a.json", ROWS))
    assert "NVIDIA <Test>; torch 0.1." in page
    assert "| Workloads, forward | 1.22 | 4.00 | 2.00 | 0.80 | 1.26 | 1 of 2 |" in page
    assert "forward: 150.0 µs against a target of 110.0; 150.0 µs against Liger's 120.0." in page
    assert "| `ln-vit` | 2.0 | 5.0 |" in page and "| Tuned |" not in page
    readme = Path("README.md").read_text(encoding="utf-8")
    assert "1.26× (forward) and 4.00× (train)" in readme and "by over 3% and 0.5 µs: 1." in readme
    assert "through the backend it is" not in readme and "Backend" not in section(page, "summary")
    assert published("a.json") == page


def test_the_backend_has_its_own_figures_and_cudnn_is_a_peer():
    rows = [
        row("ln-vit", normc=100, backend=100, eager=800, cudnn=200),
        row("rms-llama", normc=100, backend=400, eager=800),
        row("ln-vit", "train", normc=100, eager=400, peaks={"normc": 2e6, "backend": 3e6}),
    ]
    page = published(saved("a.json", rows))
    assert "over cuDNN | Over the best peer | Backend, × floor | Backend over the best peer" in page
    assert "| Workloads, forward | 1.00 | 8.00 | 2.00 | 4.00 | 2.00 | 2.00 | 2 of 2 |" in page
    assert "| Target | Backend | eager | cuDNN | Gain |" in page
    assert "| 110.0 | 100.0 | 800.0 | 200.0 | 2.00 | met |" in page
    assert "the backend takes 300% longer" in page and "| `ln-vit` | 2.0 | 3.0 |" in page
    assert "the backend it is 2.00× (forward). " in Path("README.md").read_text(encoding="utf-8")
    svg = ElementTree.parse(CHART).getroot()
    assert {"backend", "cudnn"} <= {mark.get("class") for mark in svg.findall("{*}g")}


def test_the_chart_can_draw_every_peer_and_both_routes():
    assert chart.MARKS.keys() == chart.TITLES.keys() == {"normc", "backend", *PEERS}


def test_the_neighbours_have_a_section_and_stay_out_of_the_headline():
    page = published(saved("a.json", [*ROWS, row("qk-rope", normc=200, eager=600)]))
    assert "| `qk-rope` | 100.0 | 200.0 | 2.00 | 125.0 |" in section(page, "neighbours")
    assert "| Neighbours, forward | 2.00 | 3.00 | - | - | 3.00 | 0 of 1 |" in page
    assert "`qk-rope` forward: 200.0" in page and "qk-rope" not in section(page, "workloads")
    assert "1.26× (forward)" in Path("README.md").read_text(encoding="utf-8")


def test_a_set_that_was_not_timed_keeps_its_table_its_means_and_its_losses():
    first = published(saved("a.json", [*ROWS, row("bn-mlp", normc=200, eager=100)], "NVIDIA Old"))
    page = published(saved("b.json", [row("ln-vit", normc=100, cudnn=300)]))
    for name in ("sweep", "neighbours", "memory", "jobs"):
        assert section(page, name) == section(first, name)
    new, old = section(page, "summary").split("From an earlier run: NVIDIA Old; torch 0.1.")
    assert "Sweep" not in new and "Workloads" not in old and "cuDNN" not in old
    assert "| Sweep, forward | 2.00 | 0.50 | - | - | 0.50 | 0 of 1 |" in old
    assert "`bn-mlp` forward" in page and "rms-llama" not in section(page, "losses")
    assert published("b.json") == page
    page = published("b.json", saved("c.json", [row("bn-mlp", normc=1, eager=9)]))
    assert "NVIDIA Old" not in page and "bn-mlp" not in section(page, "losses")


def test_without_workloads_the_chart_and_the_headline_stay():
    first = published(saved("a.json", ROWS, "NVIDIA Old"))
    before = [Path(name).read_bytes() for name in (CHART, "README.md")]
    page = published(saved("b.json", [row("qk-rope", normc=100, eager=600)]))
    assert [Path(name).read_bytes() for name in (CHART, "README.md")] == before
    assert section(page, "workloads") == section(first, "workloads")
    assert "on an NVIDIA Old](chart.svg)" in page and "| Neighbours, forward |" in page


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
    gains = section(Path("README.md").read_text(encoding="utf-8"), "models")
    assert "| Stable Diffusion's VAE, decoding | Other | - | 30.0 ms | 20.0 ms | 1.50 |" in gains


def test_the_readme_has_the_manuals_figures_for_every_model():
    readme, page = ((ROOT / name).read_text(encoding="utf-8") for name in ("README.md", PAGE))
    short = publish._model_gains(section(page, "models").strip())
    assert section(readme, "models").strip() == short
    assert publish.STEPS.keys() == models.MODELS.keys()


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
    before = Path(PAGE).read_bytes()
    with pytest.raises(SystemExit, match=message):
        published(*files)
    assert Path(PAGE).read_bytes() == before and not Path(CHART).exists()
