"""The CUDA driver: its GPUs, their contexts and limits, and its errors put into words."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from normc.errors import BackendError
from normc.runtime import forking

_OLDEST_DRIVER = (12, 0)
_PORTABLE_CLUSTER = 8  # the most blocks that need no attribute on the kernel
_EMPTY_KERNEL = b".version 7.8 .target sm_90 .address_size 64 .visible .entry empty() { ret; }"
_SHARED_BANDWIDTH = 200  # GB/s
_ON_THE_CPU = 'or use target="cpu"'
_UPGRADE = f"Install NVIDIA driver 580 or later, {_ON_THE_CPU}."
_ONE_STREAM = (
    "While a CUDA graph is captured, a call's arrays must all be on the captured stream, "
    "which those of normc, JAX and DLPack never are."
)
_ANY_FAILURE = (
    "An earlier kernel may be at fault: CUDA_LAUNCH_BLOCKING=1 finds it. "
    "If it is normc's, please report this with the graph."
)
_STICKY = (  # a kernel's faults, which all later work returns too
    "ASSERT",
    "CONTAINED",
    "HARDWARE_STACK_ERROR",
    "ILLEGAL_ADDRESS",
    "ILLEGAL_INSTRUCTION",
    "INVALID_ADDRESS_SPACE",
    "INVALID_PC",
    "LAUNCH_FAILED",
    "LAUNCH_TIMEOUT",
    "MISALIGNED_ADDRESS",
    "TENSOR_MEMORY_LEAK",
)
_ADVICE = {
    **dict.fromkeys(_STICKY, f"CUDA cannot go on: restart the process. {_ANY_FAILURE}"),
    "OUT_OF_MEMORY": "The GPU is out of memory: free some, or use smaller arrays, and call again.",
    "NOT_INITIALIZED": 'CUDA does not survive a fork: start processes with the "spawn" method.',
    "SYSTEM_DRIVER_MISMATCH": "The driver and its kernel module differ: reboot, or reinstall it.",
    "INVALID_IMAGE": (
        "An export needs a driver for the CUDA version of the NVRTC that built it: "
        "install NVIDIA driver 580 or later, or export it again with CUDA 12's NVRTC."
    ),
    "NO_BINARY_FOR_GPU": 'The kernel was built for another chip: use target="cuda".',
    "INVALID_HANDLE": "The current stream must belong to the arrays' GPU.",
    "STREAM_CAPTURE_ISOLATION": _ONE_STREAM,
    "STREAM_CAPTURE_IMPLICIT": _ONE_STREAM,
    "STREAM_CAPTURE_INVALIDATED": "An earlier call spoiled the CUDA graph: end the capture.",
    "COOPERATIVE_LAUNCH_TOO_LARGE": (
        "This export needs the whole GPU, and too little of it is this process's: "
        "export the graph again."
    ),
    "INVALID_CLUSTER_SIZE": (
        "Too little of the GPU is this process's for a cluster of this size: "
        "compile with schedule=normc.Schedule().cluster(1)."
    ),
}


class NoGpu(BackendError):
    """There is no driver, or it sees no GPU."""


@functools.cache
def api() -> Any:
    """`cuda.bindings.driver`, initialized."""
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)  # the first call loads the library
    except ImportError as error:
        advice = f"Reinstall cuda-bindings, {_ON_THE_CPU}."
        raise NoGpu(f"no GPU: cuda.bindings could not be imported ({error}). {advice}") from error
    except (OSError, RuntimeError) as error:
        raise NoGpu(f"no GPU: the CUDA driver (libcuda) did not load. {_UPGRADE}") from error
    if status in (driver.CUresult.CUDA_ERROR_NO_DEVICE, driver.CUresult.CUDA_ERROR_STUB_LIBRARY):
        raise NoGpu(f"no GPU was found: check nvidia-smi and CUDA_VISIBLE_DEVICES, {_ON_THE_CPU}")
    if status:
        raise _error("cuInit", status.name, f"Check that nvidia-smi works, {_ON_THE_CPU}.")
    if (found := version()) and found < _OLDEST_DRIVER:
        needs = f"normc needs {dotted(_OLDEST_DRIVER)}"
        raise BackendError(f"the driver is for CUDA {dotted(found)}, and {needs}. {_UPGRADE}")
    return driver


def version() -> tuple[int, int] | None:
    """The CUDA version of the driver, if there is one. Asking does not initialize CUDA."""
    try:
        from cuda.bindings import driver

        status, number = driver.cuDriverGetVersion()
    except (ImportError, OSError, RuntimeError):
        return None
    return None if status or not number else (number // 1000, number % 1000 // 10)


def dotted(numbers: tuple[int, int]) -> str:
    return "{}.{}".format(*numbers)


@functools.cache
def has_gpu() -> bool:
    """Whether there is one. A GPU that is there but cannot be used is an error."""
    try:
        return bool(call("cuDeviceGetCount"))
    except NoGpu:
        return False


def _error(action: str, name: str, otherwise: str) -> BackendError:
    advice = _ADVICE.get(name.removeprefix("CUDA_ERROR_"), otherwise)
    return BackendError(f"{action} failed with {name}. {advice}")


def failure(action: str, status: int) -> BackendError:
    names = {int(result): result.name for result in api().CUresult}
    return _error(action, names.get(status, f"the error {status}"), _ANY_FAILURE)


def call(function: str, *args: object) -> Any:
    """Call the driver, and return its first result if it has any."""
    status, *results = getattr(api(), function)(*args)
    if status:
        raise failure(function, int(status))
    return results[0] if results else None


def current_device() -> int:
    """The ordinal of this thread's GPU: the first, unless it has been given another."""
    return int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0


def entry_point(function: str) -> Any:
    """A driver function through ctypes, which returns its status and converts no arguments."""
    legacy_stream = int(api().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
    address = call("cuGetProcAddress", function.encode(), 12000, legacy_stream)
    pointer: Any = ctypes.CFUNCTYPE(ctypes.c_int)(int(address))
    pointer.argtypes = None
    return pointer


def device_of(pointer: int) -> int:
    if not pointer:  # an empty array's
        return current_device()
    # Not through the binding: in cuda-bindings 13.3 it answers 0 whatever the driver says.
    attribute = int(api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
    query, ordinal = entry_point("cuPointerGetAttribute"), ctypes.c_int()
    with gpu(current_device()).current():
        if status := query(ctypes.byref(ordinal), attribute, ctypes.c_uint64(pointer)):
            raise failure("finding the GPU of an array", status)
    return ordinal.value


def milliseconds(start: Any, end: Any) -> float:
    """Between two events. Newer bindings ask for a form that drivers before CUDA 12.8 lack."""
    elapsed, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in (start, end))
    if status := entry_point("cuEventElapsedTime")(ctypes.byref(elapsed), *events):
        raise failure("cuEventElapsedTime", status)
    return elapsed.value


class Gpu:
    def __init__(self, ordinal: int) -> None:
        self._device = call("cuDeviceGet", ordinal)
        self.has_pools = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))
        self._lock = forking.lock()
        self._kernels: dict[tuple[str, bytes], Any] = {}

    def _attribute(self, name: str) -> int:
        attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self._device))

    @property
    def name(self) -> str:
        return call("cuDeviceGetName", 256, self._device).partition(b"\0")[0].decode()

    @functools.cached_property
    def limits(self) -> dict[str, Any]:
        ask = self._attribute
        sms = ask("MULTIPROCESSOR_COUNT")
        return {
            "chip": f"sm_{ask('COMPUTE_CAPABILITY_MAJOR')}{ask('COMPUTE_CAPABILITY_MINOR')}",
            "sms": sms,
            "shared_per_sm": ask("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            "threads_per_sm": ask("MAX_THREADS_PER_MULTIPROCESSOR"),
            "l2_bytes": ask("L2_CACHE_SIZE"),
            # Memory moves twice in a cycle. A chip that shares the host's may report none.
            "bandwidth": ask("MEMORY_CLOCK_RATE") * ask("GLOBAL_MEMORY_BUS_WIDTH") // 4_000_000
            or _SHARED_BANDWIDTH,
            "clock": ask("CLOCK_RATE") // 1000,
            "max_cluster": min(_PORTABLE_CLUSTER, sms) if ask("CLUSTER_LAUNCH") else 1,
        }

    @functools.cached_property
    def largest_cluster(self) -> int:
        """Of blocks that each fill an SM. A small card or a MIG instance may be below `limits`.

        The driver answers only for a kernel in a context, which `limits` does without.
        """
        largest = self.limits["max_cluster"]
        if largest == 1:
            return 1
        config = api().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = largest, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = 1024, 1, 1
        config.sharedMemBytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        try:
            with self.current(self.context):  # the caller's may have only a part of the GPU
                function = call("cuKernelGetFunction", self.kernel("empty", _EMPTY_KERNEL))
                found = call("cuOccupancyMaxPotentialClusterSize", function, config)
        except BackendError:  # as where the driver's PTX compiler is turned off
            return largest
        return min(largest, max(found, 1))

    @functools.cached_property
    def context(self) -> Any:
        """The primary context, which torch, CuPy and JAX use too. It is held for good."""
        return call("cuDevicePrimaryCtxRetain", self._device)

    def is_current(self) -> bool:
        """Whether this thread has a context on this GPU, such as the primary or a green one."""
        return bool(int(call("cuCtxGetCurrent"))) and current_device() == int(self._device)

    @contextmanager
    def current(self, context: Any = None) -> Iterator[None]:
        """Work on this GPU from any thread, without spoiling a graph that is being captured.

        By default the caller's context stays if it is on this GPU: each has its own default stream.
        """
        if context is None:
            context = call("cuCtxGetCurrent") if self.is_current() else self.context
        call("cuCtxPushCurrent", context)
        relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        try:
            mode = call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                api().cuThreadExchangeStreamCaptureMode(mode)
        finally:
            api().cuCtxPopCurrent()

    def kernel(self, name: str, cubin: bytes) -> Any:
        """A kernel for any context. It is never unloaded, since a captured graph may launch it."""
        with self._lock:
            if (name, cubin) not in self._kernels:
                with self.current():
                    library = call("cuLibraryLoadData", cubin, [], [], 0, [], [], 0)
                    kernel = call("cuLibraryGetKernel", library, name.encode())
                    function = call("cuKernelGetFunction", kernel)  # loads it ahead of a capture
                    static = call("cuFuncGetAttribute", _attribute("SHARED_SIZE_BYTES"), function)
                # Set once to all there is, so that launches at several sizes cannot race.
                room = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
                self.configure(kernel, "MAX_DYNAMIC_SHARED_SIZE_BYTES", room)
                self._kernels[name, cubin] = kernel
            return self._kernels[name, cubin]

    def configure(self, kernel: Any, attribute: str, value: int) -> None:
        with self.current():
            call("cuKernelSetAttribute", _attribute(attribute), value, kernel, self._device)

    def capturing(self, stream: int) -> bool:
        with self.current():
            return bool(call("cuStreamIsCapturing", stream))

    def record(self, stream: int) -> Any:
        """A new event after the work that is now in `stream`. The caller destroys it."""
        flags = api().CUevent_flags
        with self.current():
            quiet = int(flags.CU_EVENT_DISABLE_TIMING) | int(flags.CU_EVENT_BLOCKING_SYNC)
            event = call("cuEventCreate", quiet)
            try:
                call("cuEventRecord", event, stream)
            except BackendError:
                api().cuEventDestroy(event)
                raise
        return event

    def follow(self, stream: int, leader: int) -> None:
        """Have later work in `stream` wait for the work that is now in `leader`."""
        if stream != leader:
            with self.current():
                event = self.record(leader)
                try:
                    call("cuStreamWaitEvent", stream, event, 0)
                finally:
                    api().cuEventDestroy(event)


def _attribute(name: str) -> Any:
    return getattr(api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


gpu = functools.cache(Gpu)
