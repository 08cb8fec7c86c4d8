"""An export of add + norm + quantize pads its scales for any number of rows, from Python and C."""

import re
import subprocess

import numpy as np
import pytest

import normc as nc
from normc.aot import manifest
from normc.errors import BackendError, BadValue
from normc.ir.dtypes import BFLOAT16
from normc.runtime import nvrtc
from tests.aot.c_launcher import STRICT, Launcher, described, gcc
from tests.aot.test_export import chip_of, export, no_nvrtc, place  # noqa: F401
from tests.cases.test_quantization import after_norm, check_after_norm
from tests.runtime.fake_driver import fake  # noqa: F401

WIDTH = 384
CHIPS = {90: "sm_90", 100: "sm_100a"}
FORMATS = {"swizzled": "mxfp8", "column_major_padded": "fp8_block128"}
ARRAYS = ("in_x", "in_residual", "in_weight", "out_0", "out_1", "out_2", "out_3", "scratch")
POINTERS = {name: i << 40 for i, name in enumerate(ARRAYS, 1)}


def graph(layout):
    g = nc.Graph()
    x, residual = (g.input(name, ("n", WIDTH), "bfloat16") for name in ("x", "residual"))
    weight = g.input("weight", (WIDTH,), "bfloat16")
    g.output(*after_norm(FORMATS[layout], layout)(x, residual, weight))
    return g


def scale_bytes(layout, rows):
    if layout == "swizzled":
        return -(-rows // 128) * 128 * (WIDTH // 32)
    return -(-rows // 4) * 4 * (WIDTH // 128) * 4


@pytest.fixture(scope="module", params=FORMATS)
def layout(request):
    return request.param


@pytest.fixture(scope="module")
def folder(layout, tmp_path_factory):
    if "sm_100" not in nvrtc._chips():
        pytest.skip(f"NVRTC {nvrtc.version()} is older than Blackwell")
    return export(graph(layout), tmp_path_factory.mktemp("export") / "q", targets=[*CHIPS.values()])


@pytest.fixture(scope="module")
def c(folder, tmp_path_factory):
    return Launcher(manifest.read(folder), folder, tmp_path_factory.mktemp("launcher"))


def test_the_manifest_has_each_chip_and_the_unpadded_rows(folder, layout):
    fields = manifest.parse(folder)
    assert fields["version"] == 3
    assert [target["chip"] for target in fields["targets"]] == [*CHIPS.values()]
    assert fields["outputs"][-1].get("rows") == (None if layout == "swizzled" else "n")


def test_the_loaded_function_gives_the_interpreters_bytes(layout, tmp_path, place):  # noqa: F811
    fn = nc.load(export(graph(layout), tmp_path, targets=[chip_of(place)]))
    for rows in (5, 130):
        check_after_norm(fn, (rows, WIDTH), FORMATS[layout], layout, place)


@pytest.mark.parametrize("chip", CHIPS)
def test_load_takes_the_build_for_the_gpu(folder, layout, chip, fake):  # noqa: F811
    (build,) = (b for b in manifest.read(folder).builds if b.chip == CHIPS[chip])
    fake.attributes["COMPUTE_CAPABILITY_MAJOR"] = chip // 10
    fake.params |= {code.name: code.params for code in build.binaries}
    x = np.ones((5, WIDTH), BFLOAT16.numpy)
    *_, scales = nc.load(folder)(x, x, x[0])
    assert scales.shape == ((128 * 12,) if layout == "swizzled" else (5, 3))
    loaded = {call[0] for call in fake.calls("cuLibraryLoadData") if b"ELF" in call[0]}
    assert fake.launches and loaded and loaded <= {b.image for b in build.binaries.values()}


def test_load_names_the_suffixed_chip_that_the_gpu_is_not(folder, fake):  # noqa: F811
    fake.attributes["COMPUTE_CAPABILITY_MAJOR"] = 12
    x = np.ones((5, WIDTH), BFLOAT16.numpy)
    with pytest.raises(BackendError, match="is for sm_90, sm_100a, and the GPU is sm_120a"):
        nc.load(folder)(x, x, x[0])


def test_the_spread_serves_any_amount_of_padding(layout, tmp_path, no_nvrtc):  # noqa: F811
    (build,) = manifest.read(export(graph(layout), tmp_path, spread=4)).builds
    chosen = {build.choose({"n": n}, build.sms) for n in range(1, 129)}
    assert build.variants[-1] not in chosen  # the general kernels


def test_a_chip_is_exported_with_its_suffix_or_without(tmp_path):
    with pytest.raises(BadValue, match="not both"):
        export(graph("swizzled"), tmp_path, targets=["sm_100", "sm_100a"])


@pytest.mark.parametrize("chip", CHIPS)
def test_the_launcher_launches_what_python_would(folder, c, chip):
    bundle = manifest.read(folder)
    (build,) = (build for build in bundle.builds if build.chip == CHIPS[chip])
    floats = [node.attr for node in bundle.signature.floats]
    assert c.load(chip) == 0
    for n in (0, 1, 5, 128, 130, 9999):
        variant = build.choose({"n": n}, build.sms)
        launches = variant.launches([build.binaries[s.code] for s in variant.steps], {"n": n})
        assert c.launch(**POINTERS, n_n=n, scratch_bytes=1 << 30) == 0
        assert c.log == described(launches, list(POINTERS.values()), floats)
        assert bool(c.log) == bool(n)


def test_the_launcher_counts_the_padding_as_written(layout, c):
    assert c.load(103) == c.codes["WRONG_CHIP"] and c.load(100) == 0
    end, rest = POINTERS["out_3"] + scale_bytes(layout, 5), {"n_n": 5, "scratch_bytes": 1 << 30}
    assert c.launch(**POINTERS | {"in_x": end}, **rest) == 0
    assert c.launch(**POINTERS | {"in_x": end - 16}, **rest) == c.codes["OVERLAP"]


def test_the_header_gives_the_padded_size_in_plain_c(folder, layout, tmp_path):
    header = (folder / "nc_q.h").read_text()
    if layout == "swizzled":
        (size,) = re.findall(r"out_3; /\* float8_e8m0fnu\[(.*)\]", header)
    else:
        (size,) = re.findall(r"all of out_3, which is (.*) bytes. Its first n_n rows", header)
    counts = (0, 1, 4, 5, 128, 129)
    wrong = " || ".join(f"bytes({n}) != {scale_bytes(layout, n)}" for n in counts)
    (tmp_path / "main.c").write_text(
        f'#include "nc_q.h"\nstatic int64_t bytes(int64_t n_n) {{ return {size}; }}\n'
        f"int main(void) {{ return {wrong}; }}\n"
    )
    gcc(*STRICT, "-I", folder, tmp_path / "main.c", "-o", tmp_path / "main")
    subprocess.run([tmp_path / "main"], check=True)
