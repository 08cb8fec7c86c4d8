"""Fixtures for the cases that need much of the GPU."""

import fcntl
import gc

import pytest
import torch


@pytest.fixture
def much_gpu_memory(tmp_path_factory):
    """Makes xdist's workers take turns at tests of many gigabytes, and gives the memory back."""
    if torch.cuda.get_device_properties(0).total_memory < 48e9:
        pytest.skip("needs a GPU with 48 GB of memory")
    with open(tmp_path_factory.getbasetemp().parent / "normc-gpu-memory.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        gc.collect()
        torch.cuda.empty_cache()
