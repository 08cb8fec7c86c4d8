"""The CUDA back end: launches with everything packed beforehand but pointers, floats and stream."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any

from normc.errors import BackendError
from normc.runtime import driver, nvrtc, nvrtc_library
from normc.runtime.launch import Binary, Code, Launch, Picker, Pointer, Runner, Scalar, picker

_MUCH_SHARED = 32 * 1024  # with more than this a block, shared memory limits how many are resident
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6


class _Attribute(ctypes.Structure):
    """cuda.h's CUlaunchAttribute."""

    _fields_ = (("id", ctypes.c_uint), ("pad", ctypes.c_uint), ("value", ctypes.c_uint * 16))


class _Config(ctypes.Structure):
    """cuda.h's CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", ctypes.c_uint),
    )


class _Frame:
    """The memory that the driver reads a call's launches from. One call uses it at a time."""

    def __init__(self, launches: Sequence[Launch], kernels: Sequence[Any]) -> None:
        given = dict.fromkeys(pair for launch in launches for pair in _arguments(launch))
        pointers = [arg for arg, _ in given if isinstance(arg, Pointer)]
        floats = [(arg, kind) for arg, kind in given if isinstance(arg, Scalar)]
        floats.sort(key=lambda pair: pair[1])  # doubles first, so that nothing is padded
        changing = [*((arg, "P") for arg in pointers), *floats]
        self.pointers_of = _addresses(pointers)
        self.floats_of = picker([arg.slot for arg, _ in floats])

        # The arguments that change come first and side by side, so that one pack writes them all.
        self.memory = (ctypes.c_uint64 * len(given))()
        layout = struct.Struct("".join(kind for _, kind in changing))
        self.pack = partial(layout.pack_into, self.memory, 0)
        offsets, end = {}, 0
        for arg, kind in changing:
            offsets[arg, kind], end = end, end + struct.calcsize(kind)
        fixed = (pair for pair in given if pair not in offsets)
        for word, (arg, kind) in enumerate(fixed, len(changing)):
            offsets[arg, kind] = 8 * word
            if kind == "i" and not -(2**31) <= arg < 2**31:
                raise BackendError(f"the kernel argument {arg} is not a 32-bit integer")
            struct.pack_into(kind, self.memory, 8 * word, arg)

        self.context = ctypes.c_void_p()
        self.context_reference = ctypes.byref(self.context)
        self.steps = []
        for launch, kernel in zip(launches, kernels, strict=True):
            table = [ctypes.addressof(self.memory) + offsets[pair] for pair in _arguments(launch)]
            params, config = (ctypes.c_void_p * len(table))(*table), _config(launch)
            handle = ctypes.c_void_p.from_param(int(kernel))  # converted once, not in each call
            arguments = (ctypes.byref(config), handle, ctypes.byref(params), None)
            self.steps.append((launch, config, arguments))


def _addresses(args: Sequence[Pointer]) -> Picker:
    """What gives these arguments from a call's pointers. Only a workspace's have offsets."""
    places = [(arg.slot, arg.offset) for arg in args]
    if any(arg.offset for arg in args):
        return lambda pointers: [pointers[slot] + offset for slot, offset in places]
    return picker([arg.slot for arg in args])


def _arguments(launch: Launch) -> list[tuple[Any, str]]:
    return list(zip(launch.args, launch.binary.code.params, strict=True))


def _config(launch: Launch) -> _Config:
    if not 0 < launch.blocks < 2**31:
        name = launch.binary.code.name
        raise BackendError(f"{name} needs {launch.blocks} blocks: call it on parts of the array")
    wanted = [
        (launch.cluster > 1, _CLUSTER_DIMENSION, (launch.cluster, 1, 1)),
        (launch.cooperative, _COOPERATIVE, (1,)),
        # A launch can depend only on a kernel, and after a clear the work before is a memset.
        (launch.dependent_launch and not launch.clear, _PROGRAMMATIC_STREAM_SERIALIZATION, (1,)),
    ]
    chosen = [_Attribute(name, 0, value) for applies, name, value in wanted if applies]
    attributes = (_Attribute * len(chosen))(*chosen) if chosen else None
    grid, block = (launch.blocks, 1, 1), (launch.threads, 1, 1)
    return _Config(grid, block, launch.shared, None, attributes, len(chosen))


class Cuda:
    """Builds for `chip`, which needs no GPU, and runs on the GPU `ordinal` if one is given."""

    def __init__(self, chip: str, ordinal: int | None) -> None:
        self._chip, self._ordinal = chip, ordinal

    def build(self, code: Code) -> Binary:
        if self._ordinal is not None:
            nvrtc_library.check_driver()
        return nvrtc.build(code, self._chip)

    def bind(self, launches: Sequence[Launch]) -> Runner:
        gpu = driver.gpu(self._ordinal or 0)
        kernels = [gpu.kernel(x.binary.code.name, x.binary.image) for x in launches]
        for launch, kernel in zip(launches, kernels, strict=True):
            if launch.shared > _MUCH_SHARED:
                gpu.configure(kernel, "PREFERRED_SHARED_MEMORY_CARVEOUT", 100)
        get_context = driver.entry_point("cuCtxGetCurrent")
        launch_kernel = driver.entry_point("cuLaunchKernelEx")
        primary = int(gpu.context)
        idle = [_Frame(launches, kernels)]

        def run(pointers: Sequence[int], floats: Sequence[float], stream: int) -> None:
            try:
                frame = idle.pop()
            except IndexError:  # other threads are launching
                frame = _Frame(launches, kernels)
            frame.pack(*frame.pointers_of(pointers), *frame.floats_of(floats))
            usual = not get_context(frame.context_reference) and frame.context.value == primary
            if switch := not usual and not gpu.is_current():
                driver.call("cuCtxPushCurrent", gpu.context)
            try:
                for launch, config, arguments in frame.steps:
                    if launch.clear:
                        start, size = launch.clear
                        _clear(pointers[start.slot] + start.offset, size, stream)
                    config.stream = stream
                    if status := launch_kernel(*arguments):
                        raise driver.failure(f"the launch of {launch.binary.code.name}", status)
            finally:
                idle.append(frame)
                if switch:
                    driver.api().cuCtxPopCurrent()

        return run


def _clear(pointer: int, size: int, stream: int) -> None:
    if pointer % 4 or size % 4:
        driver.call("cuMemsetD8Async", pointer, 0, size, stream)
    elif size:
        driver.call("cuMemsetD32Async", pointer, 0, size // 4, stream)
