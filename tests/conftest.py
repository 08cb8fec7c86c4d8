"""Fixtures and settings that every test shares."""

import dataclasses
import os
import shutil
import tempfile

import hypothesis
import pytest
import torch

from normc.emulator import target as emulator

HAS_GPU = torch.cuda.is_available()
DEFAULT_TARGETS = "cuda" if HAS_GPU else "emulator,cpu,numpy"
TARGETS = (os.environ.get("NORMC_TEST_TARGETS") or DEFAULT_TARGETS).replace(",", " ").split()

# Asking NVRTC about spills would take longer than emulating. test_chips.py holds plans to that.
emulator.EMULATED_DEVICE = dataclasses.replace(emulator.EMULATED_DEVICE, checks_spills=False)

hypothesis.settings.register_profile(
    "normc",
    derandomize=True,
    # An example's time is mostly that of compiling its kernels.
    deadline=None,
    # The `target` and `device` fixtures hold no state, so examples can share them.
    suppress_health_check=[
        hypothesis.HealthCheck.too_slow,
        hypothesis.HealthCheck.function_scoped_fixture,
    ],
)
hypothesis.settings.load_profile("normc")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    # Otherwise the first worker to use JAX takes three quarters of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # for shard_map
    # xdist starts its workers after this hook, so they inherit the folder and leave it alone.
    if not os.environ.get("NORMC_CACHE_DIR"):
        folder = os.environ["NORMC_CACHE_DIR"] = tempfile.mkdtemp(prefix="normc-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=TARGETS)
def target(request):
    """Each target that can run here. NORMC_TEST_TARGETS, a comma-separated list, overrides."""
    return request.param


@pytest.fixture
def device(target):
    """The torch device whose tensors `target` takes."""
    return torch.device("cuda" if target == "cuda" else "cpu")
