"""The C launcher picks, launches and refuses as the manifest says."""

import itertools
from dataclasses import replace

import pytest

from normc.aot import launcher, manifest
from normc.ir.sizes import evaluate
from tests.aot.c_launcher import FORMAT_1, Launcher, described, gcc

BUNDLE = manifest.read(FORMAT_1)
POINTERS = {"in_x": 1 << 50, "in_mean": 2 << 50, "in_var": 3 << 50, "out_0": 4 << 50}
POINTERS["scratch"] = 5 << 50
GOOD = {**POINTERS, "n_n": 16, "n_c": 8, "in_scale": 0.1, "scratch_bytes": 4096}


def rendered(bundle, folder):
    for name, data in launcher.render(bundle).items():
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = rendered(BUNDLE, tmp_path_factory.mktemp("launcher"))
    return Launcher(BUNDLE, folder, folder)


@pytest.fixture
def c(built):
    built.status, built.mock("loads_left").value = 0, 1 << 30
    assert built.load() == 0
    return built


def test_it_launches_what_python_would(c):
    (build,), chosen = BUNDLE.builds, set()
    floats = [0.1, *(node.attr for node in BUNDLE.signature.floats[1:])]
    for n, channels in itertools.product((0, 1, 2, 4, 5, 15, 16, 64, 65, 9999), (2, 8, 40)):
        values, sizes = {"n": n, "c": channels}, {"n_n": n, "n_c": channels}
        variant = build.choose(values, build.sms)
        launches = variant.launches([build.binaries[s.code] for s in variant.steps], values)
        assert c.scratch_bytes(**sizes) == (0, evaluate(variant.workspace, values))
        assert c.launch(**GOOD | sizes) == 0
        assert c.log == described(launches, list(POINTERS.values()), floats)
        chosen.add(variant)
    assert len(chosen) == len(build.variants)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"in_x": 0}, "NULL_POINTER"),
        ({"scratch": 0}, "NULL_POINTER"),
        ({"n_n": -1}, "BAD_SIZE"),
        ({"n_c": 7}, "BAD_SIZE"),
        ({"n_n": 2**62, "n_c": 2**62}, "TOO_LARGE"),
        ({"n_n": 0, "n_c": 2**62}, "TOO_LARGE"),
        ({"n_n": 2**28}, "TOO_LARGE"),
        ({"out_0": POINTERS["out_0"] + 2}, "MISALIGNED"),
        ({"scratch": POINTERS["scratch"] + 16}, "MISALIGNED"),
        ({"out_0": POINTERS["in_x"] + 1008}, "OVERLAP"),
        ({"in_var": POINTERS["in_mean"]}, "OVERLAP"),
        ({"scratch": POINTERS["in_x"]}, "OVERLAP"),
        ({"scratch_bytes": 575}, "SMALL_SCRATCH"),
    ],
)
def test_bad_arguments_get_a_code_and_launch_nothing(c, changes, code):
    result = c.launch(**GOOD | changes)
    assert (result, c.log) == (c.codes[code], [])
    assert c.error_string(result) != "unknown error"


def test_arrays_may_touch_and_empty_ones_may_be_null(c):
    assert c.launch(**GOOD | {"out_0": POINTERS["in_x"] + 1024, "scratch_bytes": 576}) == 0
    assert c.launch(**GOOD | {"n_n": 0, "in_x": 0, "out_0": 0, "scratch": 0}) == 0


def test_null_handles_are_refused(c):
    null = c.codes["NULL_POINTER"]
    assert c.function("load")(None) == c.function("launch")(c.module, None, None) == null
    assert c.function("scratch_bytes")(None, None, None) == null


def test_the_drivers_errors_come_back(c):
    c.status = 720
    assert c.launch(**GOOD) == 720 and len(c.log) == 2  # the clear, and the first of two kernels
    assert c.error_string(720) == "the driver's words"


def test_a_failed_load_leaves_nothing_behind(c):
    assert c.load(chip=86) == c.codes["WRONG_CHIP"] and not c.module
    assert "sm_90" in c.error_string(c.codes["WRONG_CHIP"])
    c.mock("loads_left").value = 1
    assert c.load() > 0 and not c.module and c.mock("modules").value == 0


def test_kernels_may_use_all_shared_memory(c):
    assert c.mock("dynamic_shared").value == 226 * 1024
    c.mock("carveout").value = 0
    assert c.launch(**GOOD | {"n_n": 2, "n_c": 40}) == 0 and c.mock("carveout").value == 100


def test_sizes_without_a_variant_get_a_code(tmp_path):
    (build,) = BUNDLE.builds
    bundle = replace(BUNDLE, builds=(replace(build, variants=build.variants[:-1]),))
    c = Launcher(bundle, rendered(bundle, tmp_path), tmp_path)
    assert c.load() == 0 and c.launch(**GOOD | {"n_n": 9999}) == c.codes["NO_VARIANT"]


def test_the_header_suits_cpp(tmp_path):
    header = rendered(BUNDLE, tmp_path) / f"{BUNDLE.name}.h"
    gcc("-x", "c++", "-fsyntax-only", "-Wall", "-Werror", header)
