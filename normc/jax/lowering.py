"""A function as XLA's custom call. Its kernels are built and loaded while JAX lowers the call."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import jax

from normc.api.binding import bind_sizes
from normc.api.calls import Call
from normc.api.function import Function
from normc.compiler.problem import from_strides, shape_of
from normc.compiler.targets import TARGETS
from normc.compiler.variant import WORKSPACE_ALIGNMENT
from normc.errors import BackendError, BadValue
from normc.jax import ffi
from normc.runtime.arrays import HOST, numpy_dtype, row_major
from normc.schedules.layouts import VECTOR_BYTES


def custom_call(function: Function, arguments: Sequence[Any], platform: str) -> Sequence[Any]:
    """The outputs, on the platform "cpu" or "cuda". XLA's arrays are all row-major."""
    function, program = _for_platform(function, platform), function.program
    arrays = [x for x in arguments if not isinstance(x, float)]
    values = bind_sizes(program, [x.shape for x in arrays])
    shapes = [shape_of(node, values) for node in program.buffers]
    problem = from_strides(program, values, dict(enumerate(map(row_major, shapes))), (), {}, None)
    # To load a kernel while other GPUs wait in a collective could deadlock, so all get it now.
    gpus = jax.local_devices(backend="cuda") if platform == "cuda" else ()
    ordinals = [gpu.local_hardware_id for gpu in gpus] or [HOST]
    calls = {i: function.bind(problem._replace(ordinal=i)) for i in ordinals}

    pairs = zip(program.outputs, shapes[len(arrays) :], strict=True)
    results = [
        jax.ShapeDtypeStruct(shape, numpy_dtype(out.node.dtype.name)) for out, shape in pairs
    ]
    if workspace := max(call.workspace for call in calls.values()):
        results.append(jax.ShapeDtypeStruct((workspace + WORKSPACE_ALIGNMENT,), "uint8"))
    # The same call has the same key in each process, so JAX's compilation cache serves it.
    floats = [x for x in arguments if isinstance(x, float)]
    described = repr((function.identity, shapes, floats, workspace))
    key = int.from_bytes(hashlib.sha256(described.encode()).digest()[:7], "little")
    ffi.LAUNCHERS[key] = {i: _launcher(call, arguments) for i, call in calls.items()}
    return ffi.call(key, arrays, results)[: len(program.outputs)]


def _for_platform(function: Function, platform: str) -> Function:
    """A traced array has no device yet, so the usual targets follow XLA's choice."""
    if TARGETS[function.target].on_gpu == (platform == "cuda"):
        return function
    if function.target not in ("cpu", "cuda"):
        raise BadValue(
            f"target: got {function.target!r} in a computation that JAX runs on {platform!r}, "
            f"expected {platform!r}"
        )
    if platform not in function.derived:
        function.derived[platform] = function.retargeted(platform)
    found: Function = function.derived[platform]
    return found


def _launcher(call: Call, arguments: Sequence[Any]) -> ffi.Launcher:
    floats, run, has_workspace = call.floats_of(arguments), call.run, bool(call.workspace)

    def launch(pointers: list[int], stream: int) -> None:
        if has_workspace:
            pointers[-1] = (pointers[-1] + WORKSPACE_ALIGNMENT - 1) & -WORKSPACE_ALIGNMENT
        if any(pointer % VECTOR_BYTES for pointer in pointers):
            raise BackendError(f"XLA gave an array that is not aligned to {VECTOR_BYTES} bytes")
        run(pointers, floats, stream)

    return launch
