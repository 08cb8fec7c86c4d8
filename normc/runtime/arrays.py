"""Where an array lies in memory, and what a call needs from the library that owns it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from normc.errors import BadType, BadValue

HOST = -1  # in place of a GPU's ordinal
LEGACY_STREAM = 1  # the driver, DLPack and the CUDA Array Interface all number it so


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str
    itemsize: int
    device: int
    pointer: int
    writable: bool = True
    stream: int = LEGACY_STREAM  # where the work that makes and frees the array is ordered
    encoded: bool = False  # the bytes are not the values: they are swapped, negated or absent
    loan: object = None  # keeps memory alive whose owner does not follow `stream`
    follows: bool = True  # the owner's later reads and writes can be ordered through `stream`

    @property
    def plain(self) -> bool:
        """Whether a kernel can use the memory as it is."""
        steps = (step for n, step in zip(self.shape, self.strides, strict=True) if n > 1)
        return 0 in self.shape or not (
            self.encoded or any(n < 0 or n % self.itemsize for n in (self.pointer, *steps))
        )

    @property
    def span(self) -> tuple[int, int]:
        """The offsets from `pointer` of the first byte, and of the one past the last."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + self.itemsize


class Blueprint(NamedTuple):
    """A dense array that is yet to be allocated."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    itemsize: int

    def at(self, device: int, pointer: int) -> View:
        strides = tuple(step * self.itemsize for step in self.strides)
        return View(self.shape, strides, self.dtype, self.itemsize, device, pointer)


class Kind:
    """One library's arrays. `what` names the argument in errors."""

    row_major = False  # whether it has no other memory order

    def view(self, array: Any, what: str) -> View:
        raise NotImplementedError

    def empty(self, blueprint: Blueprint, like: Any, device: int) -> Any:
        """A new array from the allocator of `like`, which `result` makes one of its kind."""
        raise NotImplementedError

    def result(self, array: Any, like: Any) -> Any:
        return array

    def describe(self, array: Any, what: str) -> tuple[tuple[int, ...], str, int]:
        """The shape, dtype and device, which arrays with no memory have too."""
        view = self.view(array, what)
        return view.shape, view.dtype, view.device

    def abstract_strides(self, array: Any) -> tuple[int, ...] | None:
        """The strides in elements, if the array only stands for its shape and dtype."""
        return None

    def copy(self, array: Any, what: str) -> Any:
        """A plain copy of an array that is not plain."""
        raise BadValue(
            f"{what}: got an array with a negative stride or misaligned elements, "
            "expected one with neither: pass a copy"
        )

    def assign(self, array: Any, copy: Any) -> None:
        array[...] = copy

    def needs_grad(self, array: Any) -> bool:
        return False

    def written(self, array: Any) -> None:
        """Tell the library that a kernel has changed `array`."""


class NumPy(Kind):
    def view(self, array: Any, what: str) -> View:
        if hasattr(array, "mask"):
            raise BadType(f"{what}: got a masked array, expected a plain one: use its filled()")
        dtype, scalar = array.dtype, not hasattr(array, "ctypes")
        return View(
            array.shape,
            array.strides,
            dtype.name,
            dtype.itemsize,
            HOST,
            0 if scalar else array.ctypes.data,
            writable=not scalar and array.flags.writeable,
            encoded=scalar or not dtype.isnative,
        )

    def empty(self, blueprint: Blueprint, like: Any, device: int) -> Any:
        import numpy

        return empty_in(numpy, blueprint)

    def copy(self, array: Any, what: str) -> Any:
        import numpy

        return numpy.array(array, array.dtype if array.dtype.isnative else array.dtype.name)


NUMPY = NumPy()


def numpy_dtype(name: str) -> Any:
    """NumPy has no dtype for a pair of 4-bit floats, so those are plain bytes."""
    import numpy

    if name.startswith("float4"):
        return numpy.dtype("uint8")
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # slow to import, and only the types that NumPy lacks need it

        return numpy.dtype(getattr(ml_dtypes, name))
    return numpy.dtype(name)


def empty_in(library: Any, blueprint: Blueprint) -> Any:
    """Allocate with NumPy, or with a library that mirrors it."""
    order = sorted(range(len(blueprint.shape)), key=lambda dim: -blueprint.strides[dim])
    array = library.empty(tuple(blueprint.shape[d] for d in order), numpy_dtype(blueprint.dtype))
    return array.transpose(tuple(map(order.index, range(len(order))))) if order else array


def row_major(shape: Sequence[int], itemsize: int = 1) -> tuple[int, ...]:
    strides = [itemsize]
    for size in reversed(shape):
        strides.append(strides[-1] * max(size, 1))
    return tuple(strides[-2::-1])


class _Memory:
    def __init__(self, view: View, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"=u{view.itemsize}",
            "data": (view.pointer or 1, False),  # an empty array may have none, which NumPy refuses
        }


def raw(view: View, owner: object = None) -> Any:
    """The memory as NumPy unsigned integers. Making it reads nothing, so it may lie on a GPU."""
    import numpy

    return numpy.asarray(_Memory(view, owner))


def as_numpy(view: View, owner: object = None) -> Any:
    return raw(view, owner).view(numpy_dtype(view.dtype))
