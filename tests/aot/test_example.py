"""The C example builds with gcc, and on a GPU gives the bits of the Python call."""

import re
import runpy
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import normc as nc
from normc.aot import manifest
from normc.compiler.problem import from_hints
from tests.aot.c_launcher import STRICT, Launcher, described, gcc, mock_library

EXAMPLE = Path(__file__).parents[2] / "examples" / "c_launcher"
MODEL = SimpleNamespace(**runpy.run_path(str(EXAMPLE / "model.py")))
SIZES = [{"batch": MODEL.BATCH, "h": h, "w": w} for h, w in MODEL.IMAGES]


def export(parent, target):
    return nc.export(MODEL.graph, parent / "gn", targets=[target], sizes=SIZES, spread=0)


def build_and_run(folder, driver):
    program = folder.with_name("example")
    gcc(*STRICT, "-O2", "-I", folder, EXAMPLE / "main.c", folder / "nc_gn.c", driver, "-o", program)
    done = subprocess.run([program], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export(tmp_path_factory.mktemp("example"), "sm_90")


def test_it_builds_and_gets_through_its_calls(folder):
    lines = build_and_run(folder, mock_library(folder.parent)).splitlines()
    assert [line.partition(":")[0] for line in lines] == [f"{h} x {w}" for h, w in MODEL.IMAGES]


def test_c_launches_what_the_compiled_function_does(folder):
    c, fn = (
        Launcher(manifest.read(folder), folder, folder.parent),
        nc.compile(MODEL.graph, target="sm_90"),
    )
    names = ("in_x", "in_weight", "in_bias", "out_0", "scratch")
    pointers = {name: i << 40 for i, name in enumerate(names, 1)}
    assert c.load() == 0
    for values in (*SIZES, {"batch": 2, "h": 30, "w": 32}):  # the last is in the class of the first
        variant, binaries, *_ = fn._variant(from_hints(fn.program, values))
        sizes = {f"n_{name}": value for name, value in values.items()}
        assert c.launch(**pointers, **sizes, scratch_bytes=c.scratch_bytes(**sizes)[1]) == 0
        assert c.log == described(variant.launches(binaries, values), [*pointers.values()], [1e-5])


@pytest.mark.gpu
def test_it_gives_the_bits_of_the_python_call(tmp_path):
    folder = export(tmp_path, "cuda")
    expected = MODEL.report(nc.compile(MODEL.graph, target="cuda"))
    # Many systems have no libcuda.so for -lcuda to find, so this takes the one that Python uses.
    driver = re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]
    assert build_and_run(folder, driver) == expected == MODEL.report(nc.load(folder))
