"""NVRTC builds cubins without a GPU, reports what they use, and explains its failures."""

import subprocess
import sys

import pytest

from normc.errors import BackendError, BadValue
from normc.runtime import cache, nvrtc, nvrtc_library
from normc.runtime.launch import Code


def kernel(body, attributes=""):
    return Code("k", f'extern "C" __global__ void {attributes} k(float* x) {{ {body} }}', "P")


DOUBLE = kernel("x[threadIdx.x] *= 2;")


def test_builds_a_cubin_for_each_chip():
    older, newer = nvrtc.build(DOUBLE, "sm_80"), nvrtc.build(DOUBLE, "sm_90")
    assert older.image[:4] == newer.image[:4] == b"\x7fELF"
    assert older.image != newer.image
    assert 0 < newer.registers <= 32
    assert newer.spills == 0
    assert nvrtc.version().startswith(("12.", "13."))


def test_ptx_is_text():
    text = nvrtc.ptx(DOUBLE, "sm_90")
    assert ".entry k(" in text
    assert "\0" not in text


def test_spills_are_reported():
    body = """
    volatile float* p = x;
    float v[64];
    _Pragma("unroll") for (int i = 0; i < 64; ++i) v[i] = p[i];
    _Pragma("unroll") for (int i = 0; i < 64; ++i) p[i] = v[63 - i];
    """
    binary = nvrtc.build(kernel(body, "__launch_bounds__(1024, 2)"), "sm_90")
    assert binary.registers == 32
    assert binary.spills > 0


def test_a_local_array_is_not_a_spill():
    code = kernel("float v[64]; for (int i = 0; i < 64; ++i) v[i] = x[i]; *x = v[threadIdx.x];")
    assert ".local" in nvrtc.ptx(code, "sm_90")
    assert nvrtc.build(code, "sm_90").spills == 0


def test_disk_hit_does_not_load_nvrtc(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_memory", {})
    binary = nvrtc.build(DOUBLE, "sm_90")
    script = f"""
import sys
from normc.runtime import cache, nvrtc
from normc.runtime.launch import Binary, Code
assert nvrtc.build({DOUBLE!r}, "sm_90") == {binary!r}
print(cache.cache_info(), "cuda.bindings" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == "CacheInfo(compiles=0, hits=1) False\n"


def test_compile_error_carries_the_log():
    with pytest.raises(BackendError, match='identifier "missing" is undefined'):
        nvrtc.build(kernel("*x = missing;"), "sm_90")


def test_missing_kernel_is_named():
    with pytest.raises(BackendError, match="kernel named other"):
        nvrtc.build(Code("other", DOUBLE.source, "P"), "sm_90")


@pytest.mark.parametrize("chip", ["sm_35", "sm_999", "hopper"])
def test_unknown_chip_lists_the_known(chip):
    with pytest.raises(BadValue, match=f"'{chip}'.*sm_90"):
        nvrtc.build(DOUBLE, chip)


@pytest.mark.parametrize(
    ("chip", "version", "built"),
    [
        ("sm_103a", (12, 8), "sm_100"),
        ("sm_103a", (12, 9), "sm_100f"),
        ("sm_121", (12, 9), "sm_120"),
        ("sm_120a", (12, 8), "sm_120a"),
    ],
)
def test_a_chip_that_is_newer_than_nvrtc_gets_its_familys_cubin(monkeypatch, chip, version, built):
    monkeypatch.setattr(nvrtc, "_chips", lambda: ["sm_90", "sm_100", "sm_101", "sm_120"])
    monkeypatch.setattr(nvrtc_library, "version", lambda: version)
    assert nvrtc._architecture(chip) == built


def test_nvrtc_builds_for_a_chip_that_it_has_not_heard_of():
    assert ".target sm_90\n" in nvrtc.ptx(DOUBLE, "sm_98")
    if "sm_120" in nvrtc._chips():
        assert ".target sm_120" in nvrtc.ptx(DOUBLE, "sm_129a")
