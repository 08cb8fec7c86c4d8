"""The arrays of CuPy, JAX, DLPack and the CUDA Array Interface, and the order of their streams."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from normc.errors import BackendError, BadType, BadValue
from normc.runtime import arrays, dlpack, driver
from normc.runtime.arrays import HOST, LEGACY_STREAM, NUMPY, Blueprint, Kind, View, as_numpy
from normc.runtime.device_array import DeviceArray, allocate


class Device(Kind):
    """Our own arrays, which are also the results of calls on those with no known allocator."""

    def view(self, array: Any, what: str) -> View:
        return array._view

    def empty(self, blueprint: Blueprint, like: Any, device: int) -> Any:
        if device == HOST:
            return NUMPY.empty(blueprint, like, device)
        return allocate(blueprint.at(device, 0))


class DLPack(Device):
    def view(self, array: Any, what: str) -> View:
        return dlpack.borrow(array, what)

    def result(self, array: Any, like: Any) -> Any:
        if hasattr(like, "__array_namespace__"):
            return like.__array_namespace__().from_dlpack(array)
        return array

    def copy(self, array: Any, what: str) -> Any:
        view = self.view(array, what)
        return as_numpy(view).copy("K") if view.device == HOST else super().copy(array, what)

    def assign(self, array: Any, copy: Any) -> None:
        view = self.view(array, "out")
        as_numpy(view)[...] = copy


class ArrayInterface(Device):
    def view(self, array: Any, what: str) -> View:
        fields = array.__cuda_array_interface__
        if fields.get("mask") is not None:
            raise BadType(f"{what}: got a masked array, expected a plain one")
        if fields.get("stream") == 0:
            raise BadValue(f"{what}: got the ambiguous stream 0, expected 1, 2, a handle or None")
        dtype, shape = arrays.numpy_dtype(fields["typestr"]), tuple(fields["shape"])
        if not dtype.isnative:
            raise BadType(f"{what}: got the byte order of {dtype.str}, expected the native one")
        pointer, read_only = fields["data"]
        device = driver.device_of(pointer)
        strides = tuple(fields.get("strides") or arrays.row_major(shape, dtype.itemsize))
        stream = fields.get("stream") or LEGACY_STREAM
        return View(
            shape,
            strides,
            dtype.name,
            dtype.itemsize,
            device,
            pointer or 0,
            not read_only,
            stream,
            loan=array,
            follows=fields.get("stream") is not None,
        )


class CuPy(Kind):
    def view(self, array: Any, what: str) -> View:
        with array.device:
            stream = sys.modules["cupy"].cuda.get_current_stream().ptr or LEGACY_STREAM
        dtype, device, pointer = array.dtype, array.device.id, array.data.ptr
        return View(
            array.shape, array.strides, dtype.name, dtype.itemsize, device, pointer, stream=stream
        )

    def empty(self, blueprint: Blueprint, like: Any, device: int) -> Any:
        with like.device:
            try:
                return arrays.empty_in(sys.modules["cupy"], blueprint)
            except (TypeError, ValueError) as error:
                raise BadType(f"a result has dtype {blueprint.dtype}, which CuPy lacks") from error

    def copy(self, array: Any, what: str) -> Any:
        if array.data.ptr % array.itemsize:  # CuPy's own kernels could not read it either
            return super().copy(array, what)
        with array.device:
            return array.copy("K")

    def assign(self, array: Any, copy: Any) -> None:
        with array.device:
            array[...] = copy


def needs_xla(value: Any) -> bool:
    """Whether it is a JAX array with no one place in memory: a traced or a sharded one."""
    jax: Any = sys.modules.get("jax")
    if not hasattr(jax, "Array") or not isinstance(value, jax.Array):
        return False
    return isinstance(value, jax.core.Tracer) or len(value.sharding.device_set) > 1


class Jax(Kind):
    row_major = True

    def view(self, array: Any, what: str) -> View:
        if self._is_abstract(array):
            raise BadType(
                f"{what}: got a traced, sharded or abstract JAX array, expected one in the memory "
                "of one device"
            )
        return dlpack.borrow(array, what)._replace(writable=False)

    def abstract_strides(self, array: Any) -> tuple[int, ...] | None:
        return arrays.row_major(array.shape) if self._is_abstract(array) else None

    def _is_abstract(self, array: Any) -> bool:
        return needs_xla(array) or isinstance(array, sys.modules["jax"].ShapeDtypeStruct)

    def describe(self, array: Any, what: str) -> tuple[tuple[int, ...], str, int]:
        if not self._is_abstract(array):
            return super().describe(array, what)
        if not all(isinstance(size, int) for size in array.shape):
            raise BadValue(f"{what}: got the symbolic shape {array.shape}, expected numbers")
        # Only a guess at the device, which is settled when JAX lowers the call.
        jax = sys.modules["jax"]
        default = jax.config.jax_default_device or jax.default_backend()  # a device, or a platform
        on_gpu = getattr(default, "platform", default) == "gpu"
        return array.shape, array.dtype.name, 0 if on_gpu else HOST

    def empty(self, blueprint: Blueprint, like: Any, device: int) -> Any:
        if device == HOST:
            return NUMPY.empty(blueprint, like, device)
        jax, dtype = sys.modules["jax"], arrays.numpy_dtype(blueprint.dtype)
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:  # `result` narrows it, as JAX does
            return DEVICE.empty(blueprint, like, device)
        # Only an array that JAX allocated can be donated. Nobody sees it before it is written.
        with jax.ensure_compile_time_eval():  # a traced function may call us on constants
            return jax.numpy.zeros(blueprint.shape, dtype, device=like.device)

    def result(self, array: Any, like: Any) -> Any:
        jax = sys.modules["jax"]
        if isinstance(array, DeviceArray):
            return jax.numpy.from_dlpack(array)
        return array if isinstance(array, jax.Array) else jax.device_put(array, like.device)


DEVICE, DLPACK, ARRAY_INTERFACE, CUPY, JAX = Device(), DLPack(), ArrayInterface(), CuPy(), Jax()


def by_protocol(value: object) -> Kind | None:
    if isinstance(value, DeviceArray):
        return DEVICE
    if hasattr(value, "__dlpack__"):  # ahead of the other, which has no bfloat16 or float8
        return DLPACK
    return ARRAY_INTERFACE if hasattr(value, "__cuda_array_interface__") else None


@contextmanager
def ordered(views: Sequence[View], device: int, stream: int) -> Iterator[None]:
    """Put work on `stream` after what makes these arrays, and before what reuses or frees them."""
    gpu, others = driver.gpu(device), {view.stream for view in views} - {stream}
    for other in others:
        gpu.follow(stream, other)
    try:
        yield
    except BaseException:  # a call that fails may have launched its first kernels
        with suppress(BackendError):  # an error that lasts would come again, and hide the first
            _hand_back(gpu, views, stream, others)
        raise
    _hand_back(gpu, views, stream, others)


def _hand_back(gpu: driver.Gpu, views: Sequence[View], stream: int, others: set[int]) -> None:
    for other in others:
        gpu.follow(other, stream)
    loans = [view.loan for view in views if view.loan is not None]
    # Captured work does not run now, and a wait for it would spoil the capture.
    if not loans or gpu.capturing(stream):
        return
    event = gpu.record(stream)
    # An owner that cannot be made to wait may overwrite its array as soon as the call returns, and
    # JAX refuses to donate one that is still on loan. So for those the caller waits.
    if all(view.follows for view in views):
        with suppress(RuntimeError):  # Python is exiting, and its pools take no more work
            _keeper().submit(_hold, gpu, event, loans)
            return
    _hold(gpu, event, loans)


@functools.cache
def _keeper() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "normc-loans")


def _hold(gpu: driver.Gpu, event: object, loans: list[object]) -> None:
    """Keep `loans` until `event`, since their owners would reuse the memory at once."""
    with gpu.current():
        driver.call("cuEventSynchronize", event)
        driver.call("cuEventDestroy", event)
        loans.clear()  # in here, since an owner may call the driver to free its memory
