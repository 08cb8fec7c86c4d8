"""torch tensors as operands: read directly, and allocated by torch on its current stream."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

import torch

from normc.api.calls import Call, Guard, Scan, Warm
from normc.api.operands import Operand
from normc.compiler.variant import WORKSPACE_ALIGNMENT
from normc.errors import BadType, BadValue
from normc.ir.program import Program
from normc.runtime.arrays import HOST, LEGACY_STREAM, Blueprint, Kind, View
from normc.runtime.overlap import near
from normc.torch import private
from normc.torch.modes import DEVICES, PLAIN, has_memory, is_dual, is_observed
from normc.torch.private import dispatch_modes, function_modes, is_jit_tracing

_is_grad_enabled = torch.is_grad_enabled
# Dynamo itself has no more use for it, so a later torch may drop it.
_TensorGuards: Any = getattr(private.guards, "TensorGuards", None)


class Torch(Kind):
    def describe(self, array: Any, what: str) -> tuple[tuple[int, ...], str, int]:
        refuse_jit_trace(what)
        if array.layout is not torch.strided or array.is_nested:
            kind = "nested" if array.is_nested else array.layout
            raise BadType(f"{what}: got a {kind} tensor, expected a dense one")
        if array.device.type not in DEVICES:
            raise BadValue(f"{what}: got a tensor on {array.device}, expected one on cpu or cuda")
        device = array.device.index if array.is_cuda else HOST
        return tuple(array.shape), str(array.dtype).removeprefix("torch."), device

    def view(self, array: Any, what: str) -> View:
        shape, dtype, device = self.describe(array, what)
        zeros = private.is_zero_tensor(array)  # autograd's, which get memory by being copied
        if not zeros and not has_memory(array):
            raise BadType(
                f"{what}: got a {type(array).__name__} with no memory of its own, as are meta "
                "tensors and wrappers; expected a plain tensor"
            )
        size = array.element_size()
        if not zeros and not _fits(array, _extent(array.shape, array.stride())):
            raise BadValue(
                f"{what}: got a tensor whose storage was resized to "
                f"{array.untyped_storage().nbytes()} bytes, so that some of its elements have no "
                "memory; expected one whose storage holds them all"
            )
        strides = tuple(step * size for step in array.stride())
        stream = 0 if device == HOST else private.current_stream(device)
        return View(
            shape,
            strides,
            dtype,
            size,
            device,
            array.data_ptr(),
            stream=stream or LEGACY_STREAM,
            encoded=zeros or array.is_neg(),
        )

    def empty(self, blueprint: Blueprint, like: Any, device: int) -> Any:
        shape, strides, dtype, _ = blueprint
        return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=like.device)

    def abstract_strides(self, array: Any) -> tuple[int, ...] | None:
        return array.stride() if array.is_meta else None

    def copy(self, array: Any, what: str) -> Any:
        return array.detach().clone()

    def assign(self, array: Any, copy: Any) -> None:
        array.detach().copy_(copy)

    def needs_grad(self, array: Any) -> bool:
        # `normc.torch.dispatch` also shows a call to a tracer, a transform or a wrapper.
        if (array.requires_grad and torch.is_grad_enabled()) or is_observed():
            return True
        return is_dual(array) or not has_memory(array)

    def written(self, array: Any) -> None:
        private.increment_version((array,))


TORCH = Torch()


def are_symbolic(values: Iterable[Any]) -> bool:
    """Whether a tracer has made symbols of any sizes or numbers among these."""
    numbers = (n for x in values for n in (x.shape if _is_dense(x) else [x]))
    return any(isinstance(n, torch.SymInt | torch.SymFloat) for n in numbers)


def _is_dense(x: object) -> bool:
    return isinstance(x, torch.Tensor) and not x.is_nested


@lru_cache(maxsize=1024)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements of its storage a tensor spans."""
    steps = zip(shape, strides, strict=True)
    return 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in steps)


def _fits(tensor: torch.Tensor, extent: int) -> bool:
    """A view outlives a `resize_` of its storage, which is how FSDP frees its parameters."""
    end = (tensor.storage_offset() + extent) * tensor.itemsize
    return not extent or end <= len(tensor.untyped_storage())


def refuse_jit_trace(what: str) -> None:
    if is_jit_tracing():
        raise BadValue(
            f"{what}: got a call under torch.jit.trace, which cannot record a normc function; "
            "use torch.compile, or normc.torch's norms with no mask or process group"
        )


def scan(arguments: Sequence[Any], static: Container[type]) -> Scan | None:
    """All that a warm call reads, or None unless each argument is a tensor, float or `static`."""
    if is_jit_tracing():  # sizes are tensors there
        return None
    key: list[Any] = []
    pointers, grad = [], False
    try:
        for x in arguments:
            cls = type(x)
            if cls in PLAIN:
                pointer, shape, strides = x.data_ptr(), x.shape, x.stride()
                if not _fits(x, _extent(shape, strides)) or x.is_meta:
                    return None
                pointers.append(pointer)
                alignment = pointer & 15 if pointer else None
                key += (shape, strides, x.dtype, x.device, alignment, x.is_neg())
                grad = grad or x.requires_grad
            elif cls is float:
                key.append(None)
            elif cls in static:
                key += (cls, x)
            else:
                return None
    except RuntimeError:  # it has no memory or no strides, which `view` will put into words
        return None
    if private.forward_ad._current_level >= 0:
        return None
    recorded = (grad and _is_grad_enabled()) or (bool(pointers) and is_observed())
    return tuple(key), pointers, recorded


_GUARD = """
def guard(values):
    try:
        [{values}] = values
        if (
            not ((dispatch_modes() or function_modes()) and is_observed())
            and forward_ad._current_level < 0
            and check({tensors})
            and {conditions}
        ):
            return key, [{pointers}], grad and is_grad_enabled()
    except (ValueError, RuntimeError):  # another number of values, or a tensor with no memory
        pass
"""
_GUARD_SCOPE: dict[str, Any] = {
    "dispatch_modes": dispatch_modes,
    "function_modes": function_modes,
    "is_observed": is_observed,
    "forward_ad": private.forward_ad,
    "is_grad_enabled": _is_grad_enabled,
}


def guard(example: Sequence[Any], key: object) -> Guard:
    """`scan` for what has the signature of `example`, whose tensors are aligned. It keeps none.

    It is written out as source, since loops cost a warm call much of its time.
    """
    if not _TensorGuards or is_observed():
        return lambda values: None
    tensors = {i: x for i, x in enumerate(example) if type(x) in PLAIN}
    # It compares type, dispatch keys (so layout, the negative bit and torch's C++ tracers), dtype,
    # device, requires_grad, sizes and strides in C++. It also refuses a tensor that is given twice.
    same = _TensorGuards(*tensors.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None)
    grad = any(x.requires_grad for x in tensors.values())
    scope = {**_GUARD_SCOPE, "check": same.check, "key": key, "grad": grad}
    conditions = []
    for i, x in enumerate(example):
        if i in tensors:
            scope[f"span{i}"] = _extent(x.shape, x.stride()) * x.itemsize
            end = f"x{i}.storage_offset() * {x.itemsize} + span{i}"
            conditions.append(f"(pointer{i} := x{i}.data_ptr()) and not pointer{i} & 15")
            conditions.append(f"{end} <= len(x{i}.untyped_storage())")  # as `_fits`
        elif type(x) is float:
            conditions.append(f"type(x{i}) is float")
        else:
            scope[f"class{i}"], scope[f"constant{i}"] = type(x), x
            conditions.append(f"type(x{i}) is class{i} and x{i} == constant{i}")
    source = _GUARD.format(
        values=", ".join(f"x{i}" for i in range(len(example))),
        tensors=", ".join(f"x{i}" for i in tensors),
        conditions=" and ".join(conditions) or "True",
        pointers=", ".join(f"pointer{i}" for i in tensors),
    )
    return _define("guard", source, scope)


def _allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """A function of shape, strides and dtype. Inductor's takes half the time of the public one."""

    def anywhere(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    quick = getattr(private.guards, f"_empty_strided_{device.type}", anywhere)
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return quick
    current, ordinal = private.current_device, device.index  # it allocates on the current one
    return lambda *given: quick(*given) if current() == ordinal else anywhere(*given)


def warm(program: Program, call: Call, given: Mapping[int, Operand]) -> Warm:
    """`call` for any tensors that scan as `given` do, as source with only the steps it needs."""
    device, first_output = next(iter(given.values())).array.device, len(program.arrays)
    states = [state for state, _ in program.updates]
    out = [slot for slot in given if slot >= first_output]
    places = {slot: i for i, slot in enumerate(out, len(program.inputs))}  # among the values
    scope: dict[str, Any] = {"torch": torch, "run": call.run, "floats_of": call.floats_of}
    scope["empty"] = _allocator(device)
    lines = []

    views = [operand.view for operand in given.values()]
    for a in (*map(program.arrays.index, states), *range(first_output, len(views))):
        for b, other in enumerate(views):
            if views[a].pointer != other.pointer:  # equal ones are so in every call with this key
                scope[f"near{a}_{b}"] = near(views[a], other)
                # At their present distance they are apart, as the q and k of a packed array are.
                gap = f"(gap := pointers[{a}] - pointers[{b}])"
                lines.append(f"if {gap} in near{a}_{b} and gap != known{a}_{b}: return None")
                scope[f"known{a}_{b}"] = views[a].pointer - other.pointer

    outputs = []
    for slot, (shape, strides, dtype, _) in enumerate(call.outputs, first_output):
        scope[f"shape{slot}"], scope[f"strides{slot}"] = shape, strides
        scope[dtype] = getattr(torch, dtype)
        new = f"empty(shape{slot}, strides{slot}, {dtype})"
        lines.append(f"y{slot} = values[{places[slot]}]" if slot in places else f"y{slot} = {new}")
        outputs.append(f"y{slot}")
    pointers = [f"pointers[{slot}]" for slot in range(first_output)]
    pointers += [f"{output}.data_ptr()" for output in outputs]
    if call.workspace:
        # Freeing it on return is safe: torch reuses memory only on the stream it came from.
        scope["workspace_shape"] = (call.workspace + WORKSPACE_ALIGNMENT,)
        lines.append("workspace = empty(workspace_shape, (1,), torch.uint8)")
        end = f"workspace.data_ptr() + {WORKSPACE_ALIGNMENT - 1}"
        pointers.append(f"({end}) & -{WORKSPACE_ALIGNMENT}")

    stream = "0"
    if device.type == "cuda":
        scope["current_stream"] = private.current_stream
        stream = f"current_stream({device.index})"
    lines.append(f"run([{', '.join(pointers)}], floats_of(values), {stream})")
    if written := [*map(program.inputs.index, states), *places.values()]:
        scope["increment_version"] = private.increment_version
        lines.append(f"increment_version({_tuple(f'values[{i}]' for i in written)})")
    for slot, rows in call.rows.items():
        lines.append(f"y{slot} = y{slot}[:{rows}]")
    lines.append(f"return {_tuple(outputs)}")
    return _define("warm", "\n    ".join(["def warm(values, pointers):", *lines]), scope)


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(item + ', ' for item in items)})"


def _define(name: str, source: str, scope: dict[str, Any]) -> Any:
    """The function `name` of `source`, whose globals are `scope`."""
    exec(_compiled(source), scope)
    return scope.pop(name)


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<normc's warm call>", "exec")
