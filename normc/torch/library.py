"""normc's operators in torch's dispatcher, where modes and tracers can see, cache and replay them.

`normc::call` runs any compiled function of this process. Graphs that torch.compile stores on disk
outlive the process, so `dynamo.operators` defines operators that are named after their programs.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normc.api.function import Function
from normc.api.operands import read
from normc.errors import BadValue
from normc.torch.copies import to_tensor

LIBRARY = torch.library.Library("normc", "FRAGMENT")

# A handle is random, so that a graph which another process saved finds no function by accident.
_HANDLES: weakref.WeakKeyDictionary[Function, str] = weakref.WeakKeyDictionary()
_FUNCTIONS: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()


def define(schema: str, kernel: Callable[..., Any], tags: Sequence[torch.Tag] = ()) -> Any:
    """An operator that autograd passes over. This costs a third of `custom_op`'s time a call."""
    name = LIBRARY.define(schema, tags=tags)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.normc, name).default


def call(function: Function, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """As `function.run`, but through the dispatcher."""
    program = function.program
    written = [state for state, _ in program.updates]
    like = next(x for x in arguments if isinstance(x, Tensor))
    inputs: list[Tensor] = []
    states: list[Tensor] = []
    scalars: list[float] = []
    for node, x in zip(program.inputs, arguments, strict=True):
        if node.op == "scalar":
            scalars.append(x)
        elif isinstance(x, Tensor):
            read(x, node.name)  # refuses a fake tensor by its name
            (states if node in written else inputs).append(x)
        elif node in written:
            raise BadValue(
                f"{node.name}: got a {type(x).__name__} under a tracer or a mode of torch's, "
                "which could not see its update; expected a tensor"
            )
        else:
            inputs.append(to_tensor(x, node.name, like.device))
    handle = _HANDLES.setdefault(function, uuid.uuid4().hex)
    _FUNCTIONS[handle] = function
    return tuple(_CALL(handle, inputs, states, scalars))


def _kernel(
    handle: str, inputs: list[Tensor], states: list[Tensor], scalars: list[float]
) -> list[Tensor]:
    if (function := _FUNCTIONS.get(handle)) is None:
        raise BadValue(
            "normc::call: got a graph whose normc function was freed or belongs to another "
            "process; keep the function for as long as the graph that was traced from it"
        )
    program = function.program
    written = [state for state, _ in program.updates]
    arguments = [
        (scalars if node.op == "scalar" else states if node in written else inputs).pop(0)
        for node in program.inputs
    ]
    # A recorded graph may be run on tensors that require grad, and then the function records it.
    recorded = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in arguments)
    return list(function.record(arguments) if recorded else function.run(arguments))


_CALL = define(
    "call(str function, Tensor[] inputs, Tensor(a!)[] states, float[] scalars) -> Tensor[]", _kernel
)
