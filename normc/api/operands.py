"""Recognize the arrays of a call, whatever library they come from, and hold them to its rules."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from normc.api import hooks
from normc.errors import BadType, BadValue
from normc.ir.dtypes import as_dtype
from normc.runtime import driver, interop
from normc.runtime.arrays import HOST, NUMPY, Blueprint, Kind, View, as_numpy
from normc.runtime.device_array import DeviceArray, upload
from normc.runtime.overlap import identical, overlap, overlaps_itself

tensors: Any = None  # `hooks.tensors()`, once a torch tensor has been seen


class Operand(NamedTuple):
    what: str  # the argument's name in errors
    array: Any
    kind: Kind
    view: View


def kind_of(value: object) -> Kind | None:
    """The library of an array, or None for anything else."""
    global tensors
    if _is(value, "torch", "Tensor"):
        tensors = tensors or hooks.tensors()
        return tensors.TORCH
    if _is(value, "numpy", "ndarray") or _is(value, "numpy", "generic"):
        return NUMPY
    if value is None or isinstance(value, int | float | str | type):
        return None
    if _is(value, "cupy", "ndarray"):
        return interop.CUPY
    if _is(value, "jax", "Array") or _is(value, "jax", "ShapeDtypeStruct"):
        return interop.JAX
    return interop.by_protocol(value)


def are_symbolic(values: Sequence[Any]) -> bool:
    """Whether one of torch's tracers has made symbols of sizes or numbers among these."""
    return any(_is(x, "torch", "Tensor") for x in values) and hooks.tensors().are_symbolic(values)


def _is(value: object, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: no value comes from a library that is not loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def needs_grad(value: object) -> bool:
    kind = kind_of(value)
    return kind is not None and kind.needs_grad(value)


def read(array: object, what: str) -> Operand:
    kind = kind_of(array)
    if kind is None:
        raise BadType(
            f"{what}: got {type(array).__name__}, expected an array: NumPy, torch, CuPy, JAX, "
            "or any with DLPack or the CUDA Array Interface"
        )
    return Operand(what, array, kind, kind.view(array, what))


def example(array: object, what: str) -> Operand:
    """As `read`, for an array that kernels are only planned for, and that may have no memory."""
    if (kind := kind_of(array)) and (strides := kind.abstract_strides(array)) is not None:
        shape, dtype, device = kind.describe(array, what)
        blueprint = Blueprint(shape, strides, dtype, as_dtype(dtype, what).itemsize)
        return Operand(what, array, kind, blueprint.at(device, 0))
    return read(array, what)


def place(device: int) -> str:
    return "cpu" if device == HOST else f"cuda:{device}"


def leader(operands: Mapping[int, Operand]) -> Operand | None:
    """The operand whose library gives a call its stream and its results. NumPy's comes last."""
    return next((operand for operand in operands.values() if operand.kind is not NUMPY), None)


def common_device(operands: Collection[Operand], target: str, on_gpu: bool) -> int | None:
    """The device of all the arrays, or None if they are NumPy's, which can go to any."""
    placed = [operand for operand in operands if operand.kind is not NUMPY]
    for operand in placed:
        device, first = operand.view.device, placed[0]
        if device != first.view.device:
            raise BadValue(
                f"{operand.what}: got an array on the device {place(device)}, expected "
                f"{place(first.view.device)}, where {first.what} is"
            )
    if placed and on_gpu == (placed[0].view.device == HOST):
        wanted, other = ("a GPU", "cpu") if on_gpu else ("the CPU", "cuda")
        raise BadValue(
            f"{placed[0].what}: got an array on the device {place(placed[0].view.device)}, "
            f"expected one on {wanted} for the target {target!r}: move it, or use target={other!r}"
        )
    return placed[0].view.device if placed else None


def check_writes(
    operands: Mapping[int, Operand], updated: Sequence[int], first_output: int
) -> dict[int, int]:
    """Refuse writes that would clobber anything. Returns the input that each output is, if any."""
    aliases: dict[int, int] = {}
    for slot in (*updated, *(slot for slot in operands if slot >= first_output)):
        what, _, _, view = operands[slot]
        if not view.writable:
            raise BadValue(f"{what}: got an immutable or read-only array, expected a writable one")
        if overlaps_itself(view):
            raise BadValue(
                f"{what}: got an array whose elements overlap each other, expected each to have "
                "memory of its own, since it is written"
            )
        for index, other in operands.items():
            if index == slot or not overlap(view, other.view):
                continue
            if slot < first_output or index >= first_output or slot in aliases:
                expected = "memory of its own"
            elif not identical(view, other.view):
                expected = "memory of its own, or exactly that input with its shape and strides"
            else:
                aliases[slot] = index
                continue
            raise BadValue(f"{what}: got an array that overlaps {other.what}, expected {expected}")
    return aliases


def stand_in(operand: Operand, device: int) -> Operand:
    """`operand` if a kernel on `device` can use it in place, and otherwise a copy that it can."""
    what, array, kind, view = operand
    moves = view.device != device
    # An upload takes the gaps between elements too, so those of a sparse slice are closed first.
    if not view.plain or (moves and view.span[1] > 2 * array.nbytes):
        operand = read(kind.copy(array, what), what)
    if moves:
        operand = read(upload(operand.view, device), what)
    return operand


def to_device(array: object) -> DeviceArray:
    """Copy an array from the CPU to the current GPU, keeping its memory order.

    The result has `.numpy()`, DLPack and the CUDA Array Interface.
    """
    if isinstance(array, DeviceArray):
        return array
    operand = read(array, "array")
    as_dtype(operand.view.dtype, "array")
    if operand.view.device != HOST:
        raise BadValue(
            f"array: got one on {place(operand.view.device)}, expected one on the CPU; "
            "functions take GPU arrays as they are"
        )
    operand = stand_in(operand, HOST)
    host = read(as_numpy(operand.view, owner=operand), "array")
    return stand_in(host, driver.current_device()).array
