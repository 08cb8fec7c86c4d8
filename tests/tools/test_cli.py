"""The `normc` command."""

import subprocess
import sys
from pathlib import Path

import pytest

import normc as nc
from normc.runtime import cache
from normc.tools import cli
from tests.runtime.fake_driver import FakeDriver, fake  # noqa: F401

MODEL = """
import numpy
import normc as nc
from width_of_model import WIDTH

def build(width=WIDTH):
    g = nc.Graph()
    g.output(nc.rms_norm(g.input("x", ("n", width), "float32")))
    return g

graph = build()
pixels = numpy.zeros((2, 4, 4, 64), "float16").transpose(0, 3, 1, 2)
jitted = nc.jit(lambda x: nc.group_norm(x, 8), target="sm_90", schedule=nc.Schedule().threads(96))
form = lambda: jitted.compiled(pixels)
assert __name__ != "__main__"
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line beside model.py, and gives its status, output and errors."""
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "width_of_model.py").write_text("WIDTH = 256")
    (tmp_path / "wide.json").write_text(nc.Schedule().threads(512).to_json())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        try:
            status = cli.main(line.split())
        except SystemExit as error:
            status = error.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("emit model.py:graph", "__global__"),
        ("emit model.py:build --target sm_80 --ptx", ".target sm_80"),
        ("explain model.py:graph --sizes n=50 --schedule wide.json", "of 512 threads"),
        ("explain model.py:graph --backward --target numpy", "grad_0"),
        ("explain model.py:graph --schedule nc.Schedule().threads(96)", "of 96 threads"),
        ("explain model.py:graph --dot", "subgraph cluster_0"),
        ("explain model.py:form", "of 96 threads"),
        ("emit model.py:form --backward", "grad_x"),
        ("export model.py:form out --target sm_90", "out"),
    ],
)
def test_it_shows_a_graph(run, line, expected):
    status, output, errors = run(line)
    assert (status, errors) == (0, "") and expected in output


def test_it_takes_the_schedule_that_explain_prints(run, tmp_path):
    _, text, _ = run("explain model.py:graph --autograd --schedule wide.json")
    (tmp_path / "pasted").write_text(text.partition("gives these kernels:")[2])
    assert "Backward: " in text and "of 512 threads" in text
    assert run("explain model.py:graph --autograd --schedule pasted") == (0, text, "")


def test_it_exports(run, tmp_path):
    status, output, _ = run("export model.py:graph out --target sm_80 --sizes n=64 --spread 0")
    assert (status, output) == (0, f"{tmp_path / 'out'}\n")
    assert {path.name for path in (tmp_path / "out").iterdir()} >= {"sm_80", "nc_out.h"}
    assert run("export model.py:graph out --target sm_80 --spread 0 --row-stride x")[0] == 0
    assert "stride_in_x" in (tmp_path / "out" / "nc_out.h").read_text()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("emit model.py", 1, "expected FILE:NAME"),
        ("emit missing.py:graph", 1, "no file missing.py"),
        ("emit model.py:g", 1, "has no 'g'; it has graph"),
        ("emit model.py:jitted", 1, ".compiled(*arguments)"),
        ("emit model.py:WIDTH", 1, "got int from model.py:WIDTH"),
        ("emit model.py:graph --sizes n=1,n=2", 2, "each name once"),
        ("emit model.py:graph --sizes m=1", 1, "sizes: got 'm'"),
        ("emit model.py:graph --schedule missing.json", 1, "missing.json: No such file"),
        ("emit model.py:graph --schedule model.py", 1, "model.py: schedule JSON"),
        ("emit model.py:graph --target numpy --ptx", 1, "--ptx: got the target"),
        ("emit model.py:graph --target cpu --tune", 1, "--tune: got the target"),
        ("emit model.py:graph --sizes n=1 --sizes n=2", 1, "--sizes: got a name twice"),
        ("explain model.py:graph --dot --measure", 1, "--measure: got it with --dot"),
        ("export model.py:graph .", 1, "is not a normc export"),
    ],
)
def test_mistakes_are_named_without_a_traceback(run, line, status, message):
    result, output, errors = run(line)
    assert (result, output) == (status, "") and message in errors


def test_info_shows_the_gpus_or_what_is_wrong(run, fake, monkeypatch):  # noqa: F811
    monkeypatch.setattr(FakeDriver, "_cuDeviceGetName", lambda *_: b"Fake\0 ", raising=False)
    fake.version = 11080
    status, output, _ = run("info")
    assert status == 1 and "the driver is for CUDA 11.8" in output
    fake.failures["cuInit"] = "NO_DEVICE"
    status, output, _ = run("info")
    assert status == 0 and "no GPU was found" in output and "NVRTC     1" in output
    fake.version, fake.failures = 13000, {}
    status, output, _ = run("info")
    assert status == 0 and "cuda:1 is Fake: sm_90, 114 SMs" in output


def test_info_reports_a_cache_that_cannot_be_used(run, monkeypatch):
    monkeypatch.setenv("NORMC_CACHE_DIR", "model.py/cache")
    status, output, _ = run("info")
    assert status == 1 and "set NORMC_CACHE_DIR" in output


def test_clearing_the_cache_keeps_other_files(run, tmp_path, monkeypatch):
    monkeypatch.setenv("NORMC_CACHE_DIR", str(tmp_path))
    cache.remember(["cleared"], b"record")
    assert "1 entries" in run("info")[1] and run("cache clear")[0] == 0
    assert cache.recall(["cleared"]) is None and (tmp_path / "model.py").exists()


def test_it_runs_as_a_module():
    command = [sys.executable, "-m", "normc", "--version"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert output == f"normc {nc.__version__}\n"


def test_the_graphs_file_cannot_move_the_command(run, tmp_path):
    (tmp_path / "inner").mkdir()
    moves = "import os, sys\nassert sys.argv == ['model.py']\nos.chdir('inner')"
    (tmp_path / "model.py").write_text(MODEL + moves)
    before = list(sys.path), list(sys.argv), Path.cwd()
    assert run("export model.py:graph out --target sm_90 --spread 0")[0] == 0
    assert (tmp_path / "out/manifest.json").exists() and (sys.path, sys.argv, Path.cwd()) == before
