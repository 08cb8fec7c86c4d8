"""The CUDA back end, against a fake driver."""

import ctypes
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import normc as nc
from normc.compiler import targets
from normc.errors import BackendError
from normc.runtime import cuda, driver
from normc.runtime.launch import Binary, Code, Launch, Pointer, Scalar
from tests.runtime.fake_driver import CONTEXTS, GLOBAL, GREEN_CONTEXTS, STATIC_SHARED, real

STREAM = 0x7F55_0000_0000
X, Y = 0x7F11_0000_0000, 0x7F22_0000_0000


def bind(fake, *options, args=(Pointer(0),), params="P", ordinal=0):  # noqa: B008
    """A runner with one launch of the same kernel for each dict of `options`."""
    fake.params["k"] = params
    binary = Binary(Code("k", "", params), b"cubin")
    launches = [Launch(binary, args, **{"blocks": 8, "threads": 64, **o}) for o in options or [{}]]
    return cuda.Cuda("sm_90", ordinal).bind(launches)


def double():
    g = nc.Graph()
    g.output(g.input("x", ("n",), "float32") * 2)
    return g


def test_each_kind_of_argument_reaches_the_kernel(fake):
    args = (Scalar(1), Pointer(1, 48), -5, Scalar(0), 2**40, Pointer(0), 0.5, Scalar(1), Scalar(2))
    run = bind(fake, {"shared": 1024}, args=args, params="fPidqPfdf")
    run([X, Y], [0.1, 2.5, 1e300], STREAM)
    run([Y, X], [0.2, -1.0, 0.0], 0)
    first, second = fake.launches
    assert first.args == [2.5, Y + 48, -5, 0.1, 2**40, X, 0.5, 2.5, math.inf]
    assert second.args == [-1.0, X + 48, -5, 0.2, 2**40, Y, 0.5, -1.0, 0.0]
    assert (first.grid, first.block, first.shared) == ((8, 1, 1), (64, 1, 1), 1024)
    assert (first.stream, second.stream) == (STREAM, 0)


def test_launch_attributes(fake):
    after_clear = {"dependent_launch": True, "clear": (Pointer(0), 4)}
    bind(fake, {}, {"cluster": 4, "dependent_launch": True}, {"cooperative": True}, after_clear)(
        [X], [], 0
    )
    assert [launch.attributes for launch in fake.launches] == [
        {},
        {"CLUSTER_DIMENSION": (4, 1, 1), "PROGRAMMATIC_STREAM_SERIALIZATION": (1, 0, 0)},
        {"COOPERATIVE": (1, 0, 0)},
        {},
    ]


def test_the_attribute_struct_is_the_drivers():
    attribute = real.CUlaunchAttribute()
    assert attribute.value.getPtr() - attribute.getPtr() == cuda._Attribute.value.offset
    assert ctypes.sizeof(cuda._Attribute) == 8 + 64


def test_a_warm_call_only_clears_and_launches(fake):
    run = bind(fake, {"clear": (Pointer(0, 256), 64)}, {"clear": (Pointer(0, 1), 3)})
    fake.thread.contexts.append(CONTEXTS[0])
    fake.log.clear()
    run([X], [], STREAM)
    assert fake.log == [
        ("cuMemsetD32Async", X + 256, 0, 16, STREAM),
        ("cuLaunchKernelEx", "k"),
        ("cuMemsetD8Async", X + 1, 0, 3, STREAM),
        ("cuLaunchKernelEx", "k"),
    ]


@pytest.mark.parametrize("shared", [0, 100_000])
def test_shared_memory_is_opted_into(fake, shared):
    bind(fake, {"shared": shared})
    settings = {a.name[18:]: value for a, value, *_ in fake.calls("cuKernelSetAttribute")}
    assert settings.pop("MAX_DYNAMIC_SHARED_SIZE_BYTES") == 227 * 1024 - STATIC_SHARED
    assert settings == ({"PREFERRED_SHARED_MEMORY_CARVEOUT": 100} if shared else {})


def test_a_kernel_is_loaded_once_on_each_device(fake):
    for ordinal in (0, 1, 0, 1):
        bind(fake, ordinal=ordinal)
    assert len(fake.calls("cuLibraryLoadData")) == 2
    assert fake.thread.mode == GLOBAL


def test_another_device_runs_there_and_leaves_the_context(fake):
    fake.thread.contexts.append(CONTEXTS[0])
    bind(fake, ordinal=1)([X], [], 0)
    assert fake.launches[0].context == CONTEXTS[1]
    assert fake.thread.contexts == [0, CONTEXTS[0]]


@pytest.mark.parametrize(("ordinal", "used"), [(0, GREEN_CONTEXTS[0]), (1, CONTEXTS[1])])
def test_the_callers_own_context_is_kept_on_its_gpu(fake, ordinal, used):
    fake.thread.contexts.append(GREEN_CONTEXTS[0])
    bind(fake, ordinal=ordinal)([X], [], 0)
    with driver.gpu(ordinal).current():
        assert fake.launches[0].context == fake.thread.contexts[-1] == used
    assert fake.thread.contexts == [0, GREEN_CONTEXTS[0]]


def test_a_thread_with_no_context_loads_and_launches(fake):
    def work():
        bind(fake, {"clear": (Pointer(0), 4)})([X], [], 0)
        return fake.thread.contexts

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == [0]
    assert fake.launches[0].context == CONTEXTS[0]


def test_threads_that_launch_at_once_keep_their_own_arguments(fake):
    run, all_inside = bind(fake), threading.Barrier(4, timeout=30)
    fake.on_launch = all_inside.wait
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: run([X + i], [], STREAM + i), range(4)))
    assert sorted((x.args[0] - X, x.stream - STREAM) for x in fake.launches) == [
        (i, i) for i in range(4)
    ]


def test_a_failed_launch_is_reported_and_the_next_one_works(fake):
    run = bind(fake, {}, {})
    fake.failures["cuLaunchKernelEx"] = "COOPERATIVE_LAUNCH_TOO_LARGE"
    with pytest.raises(
        BackendError, match=r"launch of k failed .*TOO_LARGE.*export the graph again"
    ):
        run([X], [], 0)
    assert (len(fake.launches), fake.thread.contexts) == (1, [0])
    fake.failures.clear()
    run([X], [], 0)
    assert len(fake.launches) == 3


def test_numbers_that_would_wrap_are_refused(fake):
    with pytest.raises(BackendError, match="blocks"):
        bind(fake, {"blocks": 2**32 + 1})
    with pytest.raises(BackendError, match="32-bit"):
        bind(fake, args=(2**31,), params="i")


def test_limits_are_the_cards_own(fake):
    device = targets.TARGETS["cuda"].toolchain.limits(1)
    assert (device.chip, device.sms, device.max_cluster) == ("sm_90", 114, 8)
    assert (device.bandwidth, device.clock) == (2039, 1755)
    assert targets.TARGETS["sm_90"].toolchain.limits(1).sms == 114


def test_compiling_makes_no_context(fake):
    assert nc.compile(double()).target == "cuda"
    assert not fake.calls("cuDevicePrimaryCtxRetain")


def test_clusters_are_no_larger_than_a_small_gpu(fake):
    fake.attributes["MULTIPROCESSOR_COUNT"] = 6
    assert targets.TARGETS["cuda"].toolchain.limits(0).max_cluster == 6


@pytest.mark.parametrize(("answer", "used"), [(4, 4), (0, 1), (16, 8)])
def test_the_driver_is_asked_once_for_the_largest_cluster(fake, answer, used):
    fake.largest_cluster = answer
    fake.thread.contexts.append(GREEN_CONTEXTS[0])  # its answer would hold for it alone
    for name in ("cuda", "sm_90"):
        assert targets.TARGETS[name].toolchain.limits(0).max_cluster == used
    assert len(fake.calls("cuOccupancyMaxPotentialClusterSize")) == 1
    assert fake.thread.contexts == [0, GREEN_CONTEXTS[0]]


def test_a_driver_that_compiles_no_ptx_is_taken_to_have_portable_clusters(fake):
    fake.failures["cuLibraryLoadData"] = "JIT_COMPILATION_DISABLED"
    assert targets.TARGETS["cuda"].toolchain.limits(0).max_cluster == 8


@pytest.mark.gpu
def test_a_real_driver_answers_for_the_largest_cluster(monkeypatch):
    gpu, answers, call = driver.Gpu(0), {}, driver.call

    def recorded(name, *args):
        answers[name] = call(name, *args)
        return answers[name]

    monkeypatch.setattr(driver, "call", recorded)
    if gpu.limits["max_cluster"] == 1:
        pytest.skip("needs a GPU with clusters")
    assert gpu.largest_cluster == min(answers["cuOccupancyMaxPotentialClusterSize"], 8) > 1


def test_no_gpu(fake):
    fake.failures["cuInit"] = "NO_DEVICE"
    assert nc.compile(double()).target == "cpu"
    with pytest.raises(BackendError, match=r'no GPU.*target="cpu"'):
        nc.compile(double(), target="cuda")
    with pytest.raises(BackendError, match="no GPU"):
        nc.compile(double(), target="sm_90")(np.ones(3, "float32"))


def test_no_driver(fake):
    def missing(flags):
        raise RuntimeError("libcuda.so.1 was not found")

    fake.cuInit = missing
    assert not driver.has_gpu()
    with pytest.raises(BackendError, match=r"libcuda.*Install NVIDIA driver"):
        nc.to_device(np.ones(3))


def test_an_old_driver_is_not_passed_over_in_silence(fake):
    fake.version = 11080
    with pytest.raises(BackendError, match=r"CUDA 11\.8.*580"):
        nc.compile(double())


def test_a_chip_that_does_not_match(fake):
    with pytest.raises(BackendError, match="built for sm_80, but cuda:0 is sm_90"):
        nc.compile(double(), target="sm_80")(np.ones(3, "float32"))


def test_a_chip_that_is_too_old(fake):
    fake.attributes.update(COMPUTE_CAPABILITY_MAJOR=7, COMPUTE_CAPABILITY_MINOR=0)
    with pytest.raises(BackendError, match=r"sm_70.*sm_75 or later"):
        nc.compile(double(), target="cuda")


def test_a_gpu_without_memory_pools(fake):
    fake.attributes["MEMORY_POOLS_SUPPORTED"] = 0
    array = nc.to_device(np.ones(3))
    assert array.numpy().tolist() == [1, 1, 1]
    fake.log.clear()
    del array
    order = [name for name, *_ in fake.log if name in ("cuStreamSynchronize", "cuMemFree")]
    assert order == ["cuStreamSynchronize", "cuMemFree"] and not fake.memory


@pytest.mark.parametrize("error", ["STREAM_CAPTURE_ISOLATION", "STREAM_CAPTURE_IMPLICIT"])
def test_a_wait_that_a_capture_forbids_is_not_blamed_on_a_kernel(fake, error):
    fake.failures["cuStreamWaitEvent"] = error
    with pytest.raises(BackendError, match="CUDA graph"):
        driver.gpu(0).follow(STREAM, 1)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("ILLEGAL_ADDRESS", "restart.*earlier kernel"),
        ("LAUNCH_FAILED", "restart.*earlier kernel"),
        ("STREAM_CAPTURE_INVALIDATED", "end the capture"),
        ("INVALID_CLUSTER_SIZE", r"cluster\(1\)"),
    ],
)
def test_a_failed_launch_says_how_to_go_on(fake, error, advice):
    fake.failures["cuLaunchKernelEx"] = error
    with pytest.raises(BackendError, match=advice):
        bind(fake)([X], [], 0)


@pytest.mark.parametrize("function", ["cuEventRecord", "cuStreamWaitEvent"])
def test_a_wait_that_fails_leaves_no_event(fake, function):
    fake.failures[function] = "STREAM_CAPTURE_IMPLICIT"
    with pytest.raises(BackendError, match=function):
        driver.gpu(0).follow(STREAM, 1)
    assert fake.calls("cuEventDestroy") == [(0,)]


@pytest.mark.parametrize("pools", [0, 1])
@pytest.mark.parametrize("later", ["allocation", "free"])
def test_an_array_that_is_dropped_during_a_capture_is_freed_after_it(fake, pools, later):
    fake.attributes["MEMORY_POOLS_SUPPORTED"] = pools
    arrays = [nc.to_device(np.ones(3)) for _ in range(2)]
    fake.blocking_capture = "active"
    arrays.pop()
    assert (fake.blocking_capture, len(fake.memory)) == ("active", 2)
    fake.blocking_capture = None
    if later == "free":
        arrays.pop()
    else:
        arrays.append(nc.to_device(np.ones(3)))
    assert set(fake.memory) == {array._view.pointer for array in arrays}


def test_arrays_go_quietly_after_a_lasting_error(fake, monkeypatch):
    array, complaints = nc.to_device(np.ones(3)), []
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)
    fake.sticky = "ILLEGAL_ADDRESS"
    del array
    assert not complaints


@pytest.mark.gpu
def test_a_dropped_array_leaves_the_capture_of_a_blocking_stream_alone():
    array = nc.to_device(np.ones(3))
    with driver.gpu(driver.current_device()).current():
        stream = driver.call("cuStreamCreate", 0)
        driver.call("cuStreamBeginCapture", stream, GLOBAL)
        del array
        driver.call("cuGraphDestroy", driver.call("cuStreamEndCapture", stream))
        driver.call("cuStreamDestroy", stream)


def test_out_of_memory(fake):
    fake.failures["cuMemAllocAsync"] = "OUT_OF_MEMORY"
    with pytest.raises(BackendError, match="out of memory"):
        nc.to_device(np.ones(3))
    assert (fake.thread.contexts, fake.thread.mode) == ([0], GLOBAL)
