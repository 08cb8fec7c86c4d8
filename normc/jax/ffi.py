"""The handler that XLA calls to run kernels. It speaks XLA's C interface through ctypes.

The structures are the leading fields of those in `xla/ffi/api/c_api.h`, which jaxlib ships.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from operator import attrgetter
from typing import Any

import jax
import numpy

from normc.errors import BackendError
from normc.runtime.arrays import HOST, LEGACY_STREAM

TARGET = "normc"
Launcher = Callable[[list[int], int], None]
"""Takes the addresses of a custom call's operands and results, and the stream."""

LAUNCHERS: dict[int, Mapping[int, Launcher]] = {}
"""By a custom call's `key`, and then by device. They stay, since an executable may."""

_APIS: dict[bool, Any] = {}  # the GPU's plugin has a copy of XLA of its own
_PROCESS = os.getpid()  # a fork has none of XLA's threads
_VERSION = (0, 3)
_METADATA = 1  # the type of the extension by which XLA asks about a handler
_COMMAND_BUFFER_COMPATIBLE = 1  # XLA may capture the launches in a CUDA graph
_UNKNOWN_ERROR = 2


def _struct(name: str, *fields: tuple[str, Any]) -> Any:
    header = (("struct_size", c_size_t), ("extension", c_void_p))
    return type(name, (ctypes.Structure,), {"_fields_": (*header, *fields)})


class _Extension(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", c_void_p))


_Version = _struct("Version", ("major", c_int), ("minor", c_int))


class _Metadata(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("version", _Version), ("traits", c_uint32))


class _Scalar(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("value", POINTER(c_uint64)))


# These return at once, so they keep the GIL.
_Function = ctypes.PYFUNCTYPE(c_void_p, c_void_p)
_Api = _struct(
    "Api",
    ("version", _Version),
    ("internal", c_void_p),
    ("create_error", _Function),
    ("unused", c_void_p * 3),
    ("get_stream", _Function),
    ("also_unused", c_void_p * 12),
    ("get_device", _Function),
)
_Error = _struct("Error", ("message", c_char_p), ("code", c_int))
_Stream = _struct("Stream", ("context", c_void_p), ("answer", c_void_p))
_Device = _struct("Device", ("context", c_void_p), ("answer", c_int))
_Buffer = _struct("Buffer", ("dtype", c_int), ("data", c_size_t))
_LIST = (("size", c_int64), ("types", c_void_p))
_Buffers = _struct("Buffers", *_LIST, ("items", POINTER(POINTER(_Buffer))))
_Attributes = _struct(
    "Attributes", *_LIST, ("names", c_void_p), ("items", POINTER(POINTER(_Scalar)))
)
_Frame = _struct(
    "Frame",
    ("api", POINTER(_Api)),
    ("context", c_void_p),
    ("stage", c_int),
    ("operands", _Buffers),
    ("results", _Buffers),
    ("attributes", _Attributes),
)


def call(key: int, operands: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
    """A custom call of `LAUNCHERS[key]`. `results` have the shapes and dtypes of its results."""
    return jax.ffi.ffi_call(TARGET, results)(*operands, key=numpy.uint64(key))


def _ask(function: Any, question: Any, frame: Any) -> Any:
    asked = question(ctypes.sizeof(question), None, frame.context)
    if function(ctypes.byref(asked)):
        raise BackendError(f"XLA did not give the call's {question.__name__.lower()}")
    return asked.answer


def _execute(frame: Any, on_gpu: bool) -> None:
    extension = frame.extension and _Extension.from_address(frame.extension)
    if extension and extension.type == _METADATA:
        metadata = _Metadata.from_address(extension.metadata)
        metadata.version = _Version(ctypes.sizeof(_Version), None, *_VERSION)
        metadata.traits = _COMMAND_BUFFER_COMPATIBLE if on_gpu else 0
        return
    if not (launchers := LAUNCHERS.get(frame.attributes.items[0][0].value[0])):
        raise BackendError(
            "this executable calls a function that was lowered in another process: "
            "trace it again in this one"
        )
    lists = (frame.operands, frame.results)
    pointers = [buffer[0].data for each in lists for buffer in each.items[: each.size]]
    if on_gpu:
        api = _APIS[on_gpu]
        stream = _ask(api.get_stream, _Stream, frame) or LEGACY_STREAM
        launchers[_ask(api.get_device, _Device, frame)](pointers, stream)
    else:
        launchers[HOST](pointers, 0)


def _serve(on_gpu: bool) -> Generator[int | None, int, None]:
    """Is sent each call frame's address, and yields None or an error's."""
    result = None
    while True:
        try:
            while True:
                frame, result = _Frame.from_address((yield result)), None
                if on_gpu not in _APIS:
                    _APIS[on_gpu] = frame.api[0]
                _execute(frame, on_gpu)
        except GeneratorExit:
            return
        except BaseException as error:
            message = f"normc: {str(error) or type(error).__name__}".encode(errors="replace")
            created = _Error(ctypes.sizeof(_Error), None, message, _UNKNOWN_ERROR)
            result = _APIS[on_gpu].create_error(ctypes.byref(created))


class _Handler(threading.local):
    """Calling it resumes this thread's `_serve`, with no Python function in between.

    A Ctrl-C is raised as soon as any Python code runs, which in a function is before its `try`.
    When an exception escapes, ctypes gives XLA an undefined result, and XLA crashes.
    """

    __call__ = property(attrgetter("send"))

    def __init__(self, on_gpu: bool) -> None:
        next(server := _serve(on_gpu))
        self.send = server.send


@atexit.register
def _finish() -> None:
    """Wait for what XLA has queued for the CPU, which would hang once Python has shut down.

    XLA runs each device's own computations in order, and likewise those that span devices.
    """
    if os.getpid() == _PROCESS and any(HOST in launchers for launchers in LAUNCHERS.values()):
        devices = jax.local_devices(backend="cpu")
        spanning = jax.NamedSharding(jax.sharding.Mesh(devices, ("all",)), jax.P())
        with jax.set_mesh(None):
            for place in (*devices, spanning):
                (-jax.device_put(numpy.float32(0), place)).block_until_ready()


_HANDLERS = {
    platform: ctypes.CFUNCTYPE(c_void_p, c_void_p)(_Handler(platform == "CUDA"))
    for platform in ("cpu", "CUDA")
}
for _platform, _pointer in _HANDLERS.items():
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_pointer), platform=_platform)
