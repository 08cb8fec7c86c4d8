"""Fixtures for the torch.compile backend and the drop-in modules."""

import itertools

import pytest
import torch
from torch._inductor import config

import normc.torch
from normc.torch import small
from normc.torch.dynamo import inductor
from tests.conftest import HAS_GPU
from tests.support import channels_last, randn


@pytest.fixture
def device():
    """Kernels are tested on every target elsewhere. These tests are about what surrounds them."""
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture(autouse=True)
def kernels_at_any_size(monkeypatch):
    """Nearly all norms here are small enough for torch's own op, in subprocesses too."""
    monkeypatch.setattr(small, "ENABLED", False)
    monkeypatch.setenv("NORMC_SMALL_NORMS", "normc")


@pytest.fixture
def fresh():
    """No compiled graphs and an empty report, and float32 that is float32 on a GPU too."""
    torch._dynamo.reset()
    normc.torch.report(clear=True)
    torch.manual_seed(0)
    # Each of these costs Inductor more to set up than it saves on a kernel or two.
    quick = {"compile_threads": 1, "cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), config.patch(quick):
        yield


@pytest.fixture
def graphs(fresh, monkeypatch):
    """Runs what normc leaves without Inductor, which is slow to build, and lists those graphs."""
    seen = []

    def compile_rest(module, inputs, mode):
        seen.append(module)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    monkeypatch.setattr(inductor, "compile_rest", compile_rest)
    return seen


@pytest.fixture
def leaf(device):
    """Makes float64 tensors that require grad, each with other values."""
    seeds = itertools.count()

    def make(*shape, last=False, dtype=torch.float64):
        x = randn(*shape, dtype=dtype, device=device, seed=next(seeds))
        return (channels_last(x) if last else x).requires_grad_()

    return make
