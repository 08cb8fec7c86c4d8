"""DLPack capsules: reading those of other libraries, and making our own."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

from normc.errors import BadType, BadValue
from normc.runtime import driver
from normc.runtime.arrays import HOST, LEGACY_STREAM, View, raw, row_major

CPU, CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_ON_HOST, _ON_GPU = (CPU, _PINNED), (CUDA, _MANAGED)
_READ_ONLY, _COPIED = 1, 2
_SIZED = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}
_FLOAT4_PAIR, _FLOAT4_TYPE = "float4_e2m1fn_x2", (17, 4, 2)  # its code, bits and lanes
_CODES = {name: code for code, name in (_SIZED | _NAMED).items()}


class _Tensor(ctypes.Structure):
    """dlpack.h's DLTensor, with which an unversioned capsule's contents begin."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """dlpack.h's DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since other libraries set argtypes on the shared `ctypes.pythonapi` ones.
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _export(array: Any, **options: object) -> object:
    try:
        return array.__dlpack__(max_version=(1, 1), **options)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(**options)


def _open(capsule: object) -> Any:
    """The contents of a capsule of either kind, with the fields of a versioned one."""
    if _name(capsule) != b"dltensor":
        return _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
    tensor = _Tensor.from_address(_contents(capsule, b"dltensor"))
    return SimpleNamespace(major=1, flags=0, tensor=tensor)


def borrow(array: Any, what: str) -> View:
    """The array's memory, ready for work on the legacy stream.

    The capsule is the view's loan. It is left unconsumed, so dropping it gives the memory back.
    """
    try:
        device_type, device_id = array.__dlpack_device__()
        if device_type not in _ON_HOST + _ON_GPU:
            raise BufferError(f"its device type {int(device_type)} is neither the CPU nor CUDA")
        capsule = _export(array, stream=LEGACY_STREAM) if device_type in _ON_GPU else _export(array)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise BadType(
            f"{what}: got a {type(array).__name__} that DLPack cannot share ({error}), "
            "expected an array in the memory of the CPU or of one GPU"
        ) from error
    if (contents := _open(capsule)).major != 1:
        raise BadValue(f"{what}: got DLPack version {contents.major}, expected 1")
    tensor = contents.tensor
    if device_type == _MANAGED:  # whose number is 0 on every GPU
        device_id = driver.device_of(tensor.data or 0)
    named = _NAMED.get(tensor.code) if tensor.bits == 8 else None
    dtype = named or f"{_SIZED.get(tensor.code, 'unknown')}{tensor.bits}"
    dtype = dtype if tensor.lanes == 1 else f"{dtype}x{tensor.lanes}"
    shape, size = tuple(tensor.shape[: tensor.ndim]), max(tensor.bits // 8, 1)
    strides = tensor.strides[: tensor.ndim] if tensor.strides else row_major(shape)
    return View(
        shape,
        tuple(step * size for step in strides),
        _FLOAT4_PAIR if (tensor.code, tensor.bits, tensor.lanes) == _FLOAT4_TYPE else dtype,
        size,
        int(device_id) if device_type in _ON_GPU else HOST,
        (tensor.data or 0) + tensor.byte_offset,
        writable=not contents.flags & (_READ_ONLY | _COPIED),
        loan=capsule,
        follows=False,  # DLPack cannot tell a producer to wait for its consumer
    )


def to_capsule(view: View, owner: object, versioned: bool, copied: bool) -> object:
    """A capsule of memory that `owner` keeps alive. Before 2.1, NumPy has no versioned ones.

    NumPy makes it and we correct the device and the dtype. Its deleter is in C, and so is safe
    during an exception and at exit, where one in Python is not.
    """
    capsule = _export(raw(view, owner)) if versioned else raw(view, owner).__dlpack__()
    contents = _open(capsule)
    tensor, contents.flags = contents.tensor, _COPIED if copied else 0
    tensor.data = None if 0 in view.shape else view.pointer
    tensor.device_type, tensor.device_id = (CPU, 0) if view.device == HOST else (CUDA, view.device)
    if view.dtype == _FLOAT4_PAIR:
        tensor.code, tensor.bits, tensor.lanes = _FLOAT4_TYPE
    else:
        tensor.code = _CODES.get(view.dtype) or _CODES[view.dtype.rstrip("0123456789")]
    return capsule
