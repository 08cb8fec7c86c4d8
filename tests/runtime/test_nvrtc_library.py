"""Which NVRTC is used, where there are several or none, or the driver is older."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import normc as nc
from normc.errors import BackendError
from normc.runtime import nvrtc, nvrtc_library
from tests.runtime.test_driver import double

CUDA_11, CUDA_12 = "nvidia_cuda_nvrtc_cu11-11.8.89", "nvidia_cuda_nvrtc_cu12-12.8.93"
CUDA_13 = "nvidia_cuda_nvrtc-13.0.88"


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Leaves only the named wheels in sight. They have no files."""

    def forget():
        for name in ("_wheel", "_paths", "load", "release"):
            getattr(nvrtc_library, name).cache_clear()

    def install(*wheels):
        for wheel in wheels:
            (tmp_path / f"{wheel}.dist-info").mkdir()
        spec = SimpleNamespace(submodule_search_locations=[tmp_path / "nvidia"])
        finder = SimpleNamespace(util=SimpleNamespace(find_spec=lambda name: spec))
        monkeypatch.setattr(nvrtc_library, "importlib", finder)
        forget()

    yield install
    forget()


@pytest.mark.parametrize(("driver", "used"), [(12020, CUDA_12), (13000, CUDA_13), (0, CUDA_13)])
def test_the_newest_wheel_that_the_driver_runs_is_used(fake, install, driver, used):
    install(CUDA_11, CUDA_12, CUDA_13)
    fake.version = driver
    assert nvrtc_library.release() == used
    assert not fake.calls("cuInit")


def test_a_driver_of_the_same_major_version_is_enough(fake, install):
    install(CUDA_12)
    fake.version = 12020
    nvrtc_library.check_driver()


def test_a_driver_that_is_too_old_for_nvrtc_says_what_to_install(fake, install):
    install(CUDA_11, CUDA_13)
    fake.version = 12040
    function = nc.compile(double())
    with pytest.raises(BackendError, match=r"CUDA 12\.4.*NVRTC 13\.0.*nvrtc-cu12.*driver 580"):
        function(np.ones(3, "float32"))
    assert not fake.launches


def test_an_old_driver_does_not_stop_a_build_for_another_machine(fake, install):
    install(CUDA_13)
    fake.version = 12040
    assert nc.compile(double(), target="sm_80").kernels[0].registers


def test_missing_nvrtc_says_what_to_install(monkeypatch, install):
    install()
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    with pytest.raises(BackendError, match="pip install"):
        nvrtc.version()


def test_an_nvrtc_that_is_too_old_says_what_to_install(monkeypatch, install):
    install()
    monkeypatch.setattr(nvrtc_library, "_version_of", lambda library: (12, 4))
    with pytest.raises(BackendError, match=r"12\.4.*12\.6 or later.*pip install"):
        nvrtc.version()


def test_without_a_wheel_the_library_names_the_release(install):
    version = nvrtc.version()
    install()
    assert nvrtc_library.release().startswith(f"{version} libnvrtc.so")
