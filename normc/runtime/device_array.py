"""`DeviceArray`: an array on a GPU, for those who have no library with one."""

from __future__ import annotations

import weakref
from collections import defaultdict
from contextlib import suppress
from typing import Any, NoReturn

from normc.errors import BackendError, BadType
from normc.runtime import dlpack, driver
from normc.runtime.arrays import HOST, LEGACY_STREAM, NUMPY, View, as_numpy, numpy_dtype

_dropped: defaultdict[driver.Gpu, list[int]] = defaultdict(list)  # memory that is yet to be freed
_lent: set[int] = set()  # memory that another library has seen, and may use on any stream


class DeviceArray:
    """An array on a GPU. Its work is ordered on the legacy default stream."""

    def __init__(self, view: View, base: DeviceArray | None = None) -> None:
        self._view, self._base = view, base

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> Any:
        return numpy_dtype(self._view.dtype)

    def numpy(self) -> Any:
        """Wait for the array, and copy it to the CPU in the same memory order."""
        import numpy

        view = self._view
        memory = numpy.empty(view.span[1], numpy.uint8)
        _transfer("cuMemcpyDtoHAsync", memory.ctypes.data, view.pointer, view)
        return as_numpy(view._replace(device=HOST, pointer=memory.ctypes.data), memory)

    def __repr__(self) -> str:
        view = self._view
        return f"<normc array {view.dtype}{list(view.shape)} on cuda:{view.device}>"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise BadType("this array is on a GPU: its numpy() copies it to the CPU")

    def __reduce__(self) -> NoReturn:
        raise BadType("an array on a GPU cannot be pickled or copied: use its numpy()")

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._view.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        view, owner, here = self._view, self, self.__dlpack_device__()
        wanted = tuple(dl_device or here)
        if wanted == (dlpack.CPU, 0) and copy is not False:
            owner = self.numpy()
            view = NUMPY.view(owner, "a copy")
        elif wanted != here:
            raise BufferError("a normc array is shared on its own GPU, or as a copy on the CPU")
        elif copy:
            owner = allocate(view)
            _transfer("cuMemcpyDtoDAsync", owner._view.pointer, view.pointer, view)
            view = owner._view
        if wanted == here:
            if stream != -1:  # which asks for no ordering
                driver.gpu(view.device).follow(stream or LEGACY_STREAM, LEGACY_STREAM)
            _lent.add(view.pointer)
        versioned = max_version is not None and max_version[0] >= 1
        return dlpack.to_capsule(view, owner, versioned, copied=owner is not self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        view = self._view
        if view.dtype.startswith(("bfloat", "float8")):
            raise AttributeError(f"the CUDA Array Interface has no {view.dtype}: use DLPack")
        _lent.add(view.pointer)
        return {
            "version": 3,
            "shape": view.shape,
            "strides": view.strides,
            "typestr": self.dtype.str,
            "data": (0 if 0 in view.shape else view.pointer, False),
            "stream": LEGACY_STREAM,
        }


def first_rows(array: Any, count: int) -> Any:
    """`array[:count]`, for any library's array."""
    if not isinstance(array, DeviceArray):
        return array[:count]
    return DeviceArray(array._view._replace(shape=(count, *array.shape[1:])), array)


def allocate(view: View) -> DeviceArray:
    """An array laid out as `view`, whose strides are not negative, in new memory."""
    gpu, size = driver.gpu(view.device), max(view.span[1], 1)
    if _dropped[gpu]:
        _free_dropped(gpu)
    request = ("cuMemAllocAsync", size, LEGACY_STREAM) if gpu.has_pools else ("cuMemAlloc", size)
    with gpu.current():
        pointer = int(driver.call(*request))
    array = DeviceArray(view._replace(pointer=pointer))
    weakref.finalize(array, _free, gpu, pointer).atexit = False
    return array


def _free(gpu: driver.Gpu, pointer: int) -> None:
    _dropped[gpu].append(pointer)
    _free_dropped(gpu)


def _free_dropped(gpu: driver.Gpu) -> None:
    """Do nothing while the driver refuses: in a capture, after a kernel's fault or after a fork."""
    pointers = _dropped[gpu]
    with suppress(BackendError, IndexError), gpu.current():  # another thread may take the last
        # Work on the legacy stream spoils a blocking stream's capture, where this merely fails.
        driver.call("cuStreamIsCapturing", LEGACY_STREAM)
        while pointers:
            pointer = pointers.pop()
            try:
                _wait_for_borrowers(gpu, pointer)
            except BackendError:
                pointers.append(pointer)
                raise
            if gpu.has_pools:
                driver.call("cuMemFreeAsync", pointer, LEGACY_STREAM)
            else:
                driver.call("cuStreamSynchronize", LEGACY_STREAM)
                driver.call("cuMemFree", pointer)


def _wait_for_borrowers(gpu: driver.Gpu, pointer: int) -> None:
    """A borrower's streams are unknown, or may have been destroyed, so this waits for them all.

    Freeing memory that is not from a pool does that. `cuCtxSynchronize` would spoil any capture.
    """
    if pointer in _lent and gpu.has_pools:
        driver.call("cuMemFree", driver.call("cuMemAlloc", 1))
    _lent.discard(pointer)


def upload(host: View, device: int) -> DeviceArray:
    """A copy on `device` of a plain array on the CPU."""
    array = allocate(View(host.shape, host.strides, host.dtype, host.itemsize, device, 0))
    _transfer("cuMemcpyHtoDAsync", array._view.pointer, host.pointer, array._view)
    return array


def _transfer(function: str, destination: int, source: int, view: View) -> None:
    if size := view.span[1]:
        with driver.gpu(view.device).current():
            driver.call(function, destination, source, size, LEGACY_STREAM)
            driver.call("cuStreamSynchronize", LEGACY_STREAM)
