"""A GPU used hard: many threads, no memory left, and very many calls."""

import gc
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import normc as nc
from normc.runtime import driver
from tests import support
from tests.cases.norms import NORMS, SHAPE, SPLIT_SHAPE, assert_trains, for_norms, train
from tests.support import assert_matches, assert_same_bits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["layer", "group", "batch-last"])
def test_eight_threads_share_a_new_function_and_four_streams(name):
    norm = NORMS[name]
    fn = norm.jit("cuda")
    streams = [torch.cuda.Stream() for _ in range(4)]
    start = threading.Barrier(8, timeout=60)

    def work(index):
        with torch.cuda.stream(streams[index % 4]):
            x, weight, bias = norm.operands(SPLIT_SHAPE, "cuda")
            operands, dy = (x * (index + 1), weight, bias), norm.output_gradient(x)
            start.wait()
            first = train(fn, operands, dy)
            differing = sum(_count_differing(train(fn, operands, dy), first) for _ in range(50))
            assert differing == 0
            assert _count_differing(assert_trains(fn, norm.reference, operands, dy), first) == 0

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_call_works_after_torchs_allocator_has_run_out():
    norm = NORMS["batch-last"]
    fn, operands = norm.jit("cuda"), norm.operands(SPLIT_SHAPE, "cuda")
    expected, hoard = fn(*operands), []
    # A cap on this process, since filling the card would fail the tests that run beside this one.
    cap = torch.cuda.memory_allocated() + 2**30
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            for _ in range(2 * cap // expected.nbytes):
                hoard.append(fn(*operands))
        hoard.clear()
        assert_same_bits(fn(*operands), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.empty_cache()


def test_a_call_works_after_the_driver_has_refused_an_allocation():
    fn = nc.jit(lambda column, row: nc.rms_norm(column + row), target="cuda")
    column, row = support.randn(2**20, 1).numpy(), support.randn(2**20, seed=1).numpy()
    with pytest.raises((nc.NormcError, MemoryError), match=r"(?i)memory"):
        fn(nc.to_device(column), nc.to_device(row))  # 4 TB of output
    y = fn(nc.to_device(column[:8]), nc.to_device(row[:64]))
    assert_matches(y.numpy(), support.rms_norm(torch.from_numpy(np.add(column[:8], row[:64]))))


def _memory():
    """This process's resident bytes on the host, and the bytes that torch has out on the GPU."""
    torch.cuda.synchronize()
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize(), torch.cuda.memory_allocated()


@pytest.mark.parametrize(("mode", "calls"), [("forward", 100_000), ("train", 5_000)])
def test_memory_stays_flat_over_many_calls(mode, calls):
    norm = NORMS["group-last"]
    fn, operands = norm.jit("cuda"), norm.operands(SHAPE, "cuda")
    dy = norm.output_gradient(operands[0])

    def run(count):
        for _ in range(count):
            fn(*operands) if mode == "forward" else train(fn, operands, dy)
        return _memory()

    host_before, gpu_before = run(calls // 10)
    host_after, gpu_after = run(calls)
    assert gpu_after <= gpu_before
    assert host_after - host_before < 2 * 2**20


def test_device_arrays_give_their_memory_back():
    fn, x = nc.jit(lambda x: nc.layer_norm(x)), nc.to_device(support.randn(9, 40).numpy())
    pool = driver.call("cuDeviceGetMemPool", driver.call("cuDeviceGet", 0))
    in_use = driver.api().CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT

    def run(count):
        for _ in range(count):
            fn(x)
        _memory()
        return int(driver.call("cuMemPoolGetAttribute", pool, in_use))

    before = run(1)
    assert run(1000) <= before


@for_norms()
@pytest.mark.parametrize("shape", [(16, 64, 16, 32), SPLIT_SHAPE], ids=["on-chip", "split"])
def test_a_thousand_steps_give_the_same_bits(norm, shape):
    fn, operands = norm.jit("cuda"), norm.operands(shape, "cuda")
    dy = norm.output_gradient(operands[0])
    first = assert_trains(fn, norm.reference, operands, dy)
    assert sum(_count_differing(train(fn, operands, dy), first) for _ in range(1000)) == 0


def _count_differing(results, expected):
    """Stays on the GPU, so that the steps queue up rather than run one by one."""
    return sum((a != b).sum() for a, b in zip(results, expected, strict=True))
