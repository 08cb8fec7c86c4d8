"""A stand-in for `cuda.bindings.driver`: two GPUs whose memory is the host's, and a log."""

import ctypes
import struct
import threading
from types import SimpleNamespace

import cuda.bindings
import pytest
from cuda.bindings import driver as real

from normc.runtime import device_array, driver, interop
from normc.runtime.arrays import LEGACY_STREAM

CONTEXTS = (0x7F00_0000_1000, 0x7F00_0000_1001)
GREEN_CONTEXTS = (0x7F00_0000_2000, 0x7F00_0000_2001)
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 114,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 228 * 1024,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 * 1024,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
    "L2_CACHE_SIZE": 50 << 20,
    "MEMORY_CLOCK_RATE": 1_593_000,
    "GLOBAL_MEMORY_BUS_WIDTH": 5120,
    "CLOCK_RATE": 1_755_000,
    "CLUSTER_LAUNCH": 1,
    "MEMORY_POOLS_SUPPORTED": 1,
}
STATIC_SHARED = 128
GLOBAL = real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
_ANYWHERE = ("cuInit", "cuDriver", "cuDevice", "cuCtx", "cuGetProc", "cuThread")
_UNSAFE_IN_CAPTURE = ("cuLibrary", "cuKernelGetFunction", "cuMemAlloc", "cuMemFree", "cuEventSync")
_POOLED = ("cuMemAllocAsync", "cuMemFreeAsync")
_END_WITH_STREAM = (*_POOLED, "cuStreamSynchronize", "cuStreamIsCapturing")


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.mode = [0], GLOBAL


class FakeDriver:
    """Holds callers to the rules on contexts and capture. `failures` maps functions to errors."""

    def __init__(self):
        self.thread, self.attributes, self.version = _Thread(), dict(ATTRIBUTES), 13000
        self.log, self.launches, self.failures, self.memory, self.params = [], [], {}, {}, {}
        self.names, self.events, self.on_launch = [], [], lambda: None
        self.capturing, self.work_done = set(), threading.Event()
        self.work_done.set()
        self.largest_cluster = 8
        self.sticky = None  # the error of a kernel, which all later work in a context returns
        self.blocking_capture = None  # "active", or "spoiled" once the legacy stream is used
        word = ctypes.c_void_p
        self._entry_points = {
            b"cuCtxGetCurrent": ctypes.CFUNCTYPE(ctypes.c_int, word)(self._get_context),
            b"cuEventElapsedTime": ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 3)(
                self._elapsed
            ),
            b"cuLaunchKernelEx": ctypes.CFUNCTYPE(ctypes.c_int, *[word] * 4)(self._launch),
            b"cuPointerGetAttribute": ctypes.CFUNCTYPE(ctypes.c_int, word, ctypes.c_int, word)(
                self._get_device
            ),
        }

    def __getattr__(self, name):
        if name.startswith("CU"):
            return getattr(real, name)
        if not name.startswith("cu") or not hasattr(real, name):
            raise AttributeError(name)

        def call(*args):
            self.log.append((name, *args))
            if status := self._status(name, *args):
                return (status,)
            result = getattr(type(self), f"_{name}", lambda *_: None)(self, *args)
            return (status,) if result is None else (status, result)

        return call

    def calls(self, name):
        return [entry[1:] for entry in self.log if entry[0] == name]

    def _status(self, name, *args):
        error = self.failures.get(name)
        if not name.startswith(_ANYWHERE) and not self.thread.contexts[-1]:
            error = "INVALID_CONTEXT"
        elif name.startswith(_UNSAFE_IN_CAPTURE) and self.thread.mode == GLOBAL:
            error = "STREAM_CAPTURE_UNSUPPORTED"
        elif name in _POOLED and not self.attributes["MEMORY_POOLS_SUPPORTED"]:
            error = "NOT_SUPPORTED"
        elif self.sticky and not name.startswith(_ANYWHERE):
            error = self.sticky
        elif self.blocking_capture and name in _END_WITH_STREAM and args[-1] == LEGACY_STREAM:
            error = "STREAM_CAPTURE_IMPLICIT"
            if name != "cuStreamIsCapturing":
                self.blocking_capture = "spoiled"
        return getattr(real.CUresult, f"CUDA_ERROR_{error}" if error else "CUDA_SUCCESS")

    def _get_context(self, result):
        ctypes.c_void_p.from_address(result).value = self.thread.contexts[-1]
        return 0

    def _get_device(self, result, attribute, pointer):
        ctypes.c_int.from_address(result).value = self.memory[pointer][1]
        return 0

    def _elapsed(self, result, start, end):
        """For tests whose events record microseconds."""
        ctypes.c_float.from_address(result).value = (self.events[end] - self.events[start]) / 1000
        return int(self._status("cuEventElapsedTime"))

    def _launch(self, address, kernel, params, extra):
        self.on_launch()
        config, name = real.CUlaunchConfig(address), self.names[kernel - 1]
        attributes = {}
        first = ctypes.c_void_p.from_address(address + 40).value
        for i in range(config.numAttrs):
            attribute = real.CUlaunchAttribute(first + 72 * i)
            size = attribute.value.clusterDim  # the union's first three words
            kind = real.CUlaunchAttributeID(attribute.id).name.removeprefix("CU_LAUNCH_ATTRIBUTE_")
            attributes[kind] = (size.x, size.y, size.z)
        codes = self.params[name]
        places = (ctypes.c_void_p * len(codes)).from_address(params)
        launch = SimpleNamespace(
            name=name,
            grid=(config.gridDimX, config.gridDimY, config.gridDimZ),
            block=(config.blockDimX, config.blockDimY, config.blockDimZ),
            shared=config.sharedMemBytes,
            stream=int(config.hStream),
            attributes=attributes,
            context=self.thread.contexts[-1],
            args=[
                struct.unpack(code, ctypes.string_at(place, struct.calcsize(code)))[0]
                for code, place in zip(codes, places, strict=True)
            ],
        )
        self.launches.append(launch)
        self.log.append(("cuLaunchKernelEx", name))
        return int(self._status("cuLaunchKernelEx"))

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDeviceGetCount(self):
        return len(CONTEXTS)

    def _cuDeviceGet(self, ordinal):
        return ordinal

    def _cuDeviceGetAttribute(self, attribute, device):
        return self.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _cuDevicePrimaryCtxRetain(self, device):
        return CONTEXTS[device]

    def _cuCtxGetCurrent(self):
        return self.thread.contexts[-1]

    def _cuCtxGetDevice(self):
        return (*CONTEXTS, *GREEN_CONTEXTS).index(self.thread.contexts[-1]) % len(CONTEXTS)

    def _cuCtxPushCurrent(self, context):
        self.thread.contexts.append(context)

    def _cuCtxPopCurrent(self):
        return self.thread.contexts.pop()

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        self.thread.mode, old = mode, self.thread.mode
        return old

    def _cuGetProcAddress(self, name, version, flags):
        return ctypes.cast(self._entry_points[name], ctypes.c_void_p).value

    def _cuLibraryGetKernel(self, library, name):
        self.names.append(name.decode())
        return len(self.names)

    def _cuFuncGetAttribute(self, attribute, kernel):
        return STATIC_SHARED

    def _cuOccupancyMaxPotentialClusterSize(self, function, config):
        return self.largest_cluster if self.thread.contexts[-1] in CONTEXTS else 2

    def _cuMemAllocAsync(self, size, stream=None):
        memory = ctypes.create_string_buffer(size)
        self.memory[ctypes.addressof(memory)] = memory, self._cuCtxGetDevice()
        return ctypes.addressof(memory)

    def _cuMemFreeAsync(self, pointer, stream=None):
        self.memory.pop(pointer, None)

    _cuMemAlloc, _cuMemFree = _cuMemAllocAsync, _cuMemFreeAsync

    def _cuMemcpyHtoDAsync(self, destination, source, size, stream):
        ctypes.memmove(destination, source, size)

    _cuMemcpyDtoHAsync = _cuMemcpyDtoDAsync = _cuMemcpyHtoDAsync

    def _cuStreamIsCapturing(self, stream):
        return real.CUstreamCaptureStatus(int(stream in self.capturing))

    def _cuEventCreate(self, flags):
        self.events.append(None)
        return len(self.events) - 1

    def _cuEventRecord(self, event, stream):
        self.events[event] = stream

    def _cuEventSynchronize(self, event):
        self.work_done.wait()

    def settle(self):
        """Wait until the memory that calls have borrowed is given back."""
        interop._keeper().submit(lambda: None).result()

    def waits(self):
        """Each (stream, the stream that it was made to wait for)."""
        return [(stream, self.events[e]) for stream, e, _ in self.calls("cuStreamWaitEvent")]


@pytest.fixture
def fake(monkeypatch):
    """Puts a `FakeDriver` in place of the real one."""
    fake, free = FakeDriver(), device_array._free

    def start_afresh():
        fake.work_done.set()
        fake.settle()
        for cached in (driver.api, driver.has_gpu, driver.gpu):
            cached.cache_clear()

    def free_if_still_faked(*args):  # an array that outlives the test must not reach a real driver
        if cuda.bindings.driver is fake:
            free(*args)

    start_afresh()
    monkeypatch.setattr(cuda.bindings, "driver", fake)
    monkeypatch.setattr(device_array, "_free", free_if_still_faked)
    yield fake
    start_afresh()
